"""mbarriers, and cp.async's arrival at one."""

from onnxfuse._emulator.errors import UnsupportedPtxError
from onnxfuse._emulator.native import CORE
from onnxfuse._emulator.ptx.assembler import Assembler
from onnxfuse._emulator.ptx.instructions.forms import SHARED, Emitter, Mnemonic, Opcode, expect


def _mbarrier(mnemonic: Mnemonic) -> Emitter:
    action = mnemonic.need("init", "inval", "arrive", "expect_tx", "try_wait", "test_wait")
    expects_bytes = action == "arrive" and mnemonic.take("expect_tx")
    may_be_remote = action in ("arrive", "expect_tx") and mnemonic.take("shared::cluster")
    if not may_be_remote:
        mnemonic.need(*SHARED)
    mnemonic.need("b64")
    if action.endswith("wait"):
        mnemonic.take("parity")  # Without it the operand is an arrival's result, which here is the phase.
    if action not in ("init", "inval"):
        mnemonic.take("release", "acquire", "relaxed")
        mnemonic.take("cta", "cluster")
    mode = CORE.SPACE_CLUSTER if may_be_remote else CORE.SPACE_SHARED
    flow = CORE.FLOW_WAIT if action == "try_wait" else CORE.FLOW_NEXT

    def emit(assembler: Assembler, operands: list[str]) -> None:
        def number(text: str) -> int:
            return assembler.source(text, "u32")

        match action, operands:
            case "init", [address, count]:
                handler, rest = "init", [number(count)]
            case "inval", [address]:
                handler, rest = "inval", []
            case "expect_tx", [address, nbytes]:
                handler, rest = "arrive", [number(nbytes), number("0"), assembler.scratch()]
            case "arrive", [state, address, nbytes] if expects_bytes:
                handler, rest = "arrive", [number(nbytes), number("1"), assembler.destination(state, "b64")]
            case "arrive", [state, address, *count] if len(count) <= 1 and not expects_bytes:
                handler, rest = (
                    "arrive",
                    [number("0"), number(*count or "1"), assembler.destination(state, "b64")],
                )
            case ("try_wait", [result, address, parity, _]) | (
                "try_wait" | "test_wait",
                [result, address, parity],
            ):
                handler, rest = "test", [assembler.destination(result, "pred"), number(parity)]
            case _:
                raise UnsupportedPtxError("these operands are not emulated")
        base, offset = assembler.address(address, "shared")
        assembler.emit(f"mbarrier_{handler}", base, *rest, flow=flow, mode=mode, immediate=offset)
        assembler.note_store("shared", 8)

    return emit


def arrive_after_copies(mnemonic: Mnemonic) -> Emitter:
    """cp.async.mbarrier.arrive. Without .noinc, it first adds the arrival that it then makes."""
    mnemonic.need("arrive")
    arrivals = 1 if mnemonic.take("noinc") else 0
    mnemonic.need(*SHARED)
    mnemonic.need("b64")

    def emit(assembler: Assembler, operands: list[str]) -> None:
        base, offset = assembler.address(expect(operands, 1)[0], "shared")
        assembler.emit("arrive_after_copies", base, assembler.storage.constant(arrivals), immediate=offset)

    return emit


OPCODES: dict[str, Opcode] = {"mbarrier": _mbarrier}
