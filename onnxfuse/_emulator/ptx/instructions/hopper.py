"""wgmma, mbarriers and tensor copies."""

from onnxfuse._emulator.errors import UnsupportedPtxError
from onnxfuse._emulator.native import CORE
from onnxfuse._emulator.ptx.assembler import Assembler
from onnxfuse._emulator.ptx.instructions.collectives import mma_types
from onnxfuse._emulator.ptx.instructions.forms import Emitter, Mnemonic, Opcode, expect, without_operands
from onnxfuse._emulator.ptx.parser import elements, integer

_SHARED = ("shared", "shared::cta")
# Without clusters a block is a cluster of its own.
_SHARED_IN_CLUSTER = ("shared::cta", "shared::cluster")


def _warpgroup(mnemonic: Mnemonic) -> Emitter:
    action = mnemonic.need("fence", "commit_group", "wait_group", "mma_async")
    mnemonic.need("sync")
    mnemonic.need("aligned")
    if action == "mma_async":
        return _multiply(mnemonic)
    if action == "wait_group":
        return _wait_for_products
    return without_operands(f"{action.removesuffix('_group')}_products", CORE.FLOW_WHOLE_WARP)


def _wait_for_products(assembler: Assembler, operands: list[str]) -> None:
    assembler.emit("wait_products", flow=CORE.FLOW_WHOLE_WARP, immediate=integer(*expect(operands, 1)))


def _multiply(mnemonic: Mnemonic) -> Emitter:
    mma = mma_types(mnemonic)
    k = 2 * mma.k_per_register
    # Integers skip the odd multiples of 8 past 24.
    counts = [n for n in range(1, 33) if mma.acc_type == "f32" or n < 4 or n % 2 == 0]
    shapes = {f"m64n{8 * count}k{k}": count for count in counts}
    pieces = shapes[mnemonic.need(*shapes)]
    scales = 2 if mma.acc_type == "f32" else 0

    def emit(assembler: Assembler, operands: list[str]) -> None:
        is_in_registers = "".join(operands[1:2]).startswith("{")
        transposes = 2 - is_in_registers if k == 16 else 0
        results, left, right, keeps, *settings = expect(operands, 4 + scales + transposes)
        if settings[:scales] != ["1"] * scales:
            raise UnsupportedPtxError("negated operands are not emulated")
        *_, left_mode, right_mode = 0, 0, *(CORE.ACCESS_TRANSPOSED * integer(x) for x in settings[scales:])
        sums = [assembler.destination(text, mma.acc_type) for text in expect(elements(results), 4 * pieces)]
        assembler.emit("start_product", flow=CORE.FLOW_WHOLE_WARP)
        if is_in_registers:
            lefts = [assembler.source(text, "b32") for text in expect(elements(left), 4)]
        else:
            lefts = [assembler.scratch() for _ in range(4)]
            assembler.emit("fetch_left", assembler.source(left, "b64"), *lefts, mode=left_mode)
        rights = [assembler.scratch() for _ in range(2)]
        fetching = assembler.source(right, "b64"), *rights, assembler.source(keeps, "pred")
        for piece in range(pieces):
            own = sums[4 * piece : 4 * piece + 4]
            assembler.emit("fetch_right", *fetching, *own, mode=right_mode, size=piece)
            mma.emit(assembler, k, [*own, *lefts, *rights, *own])

    return emit


def _mbarrier(mnemonic: Mnemonic) -> Emitter:
    action = mnemonic.need("init", "inval", "arrive", "expect_tx", "try_wait", "test_wait")
    expects_bytes = action == "arrive" and mnemonic.take("expect_tx")
    mnemonic.need(*_SHARED)
    mnemonic.need("b64")
    if action.endswith("wait"):
        mnemonic.need("parity")
    if action not in ("init", "inval"):
        mnemonic.take("release", "acquire", "relaxed")
        mnemonic.take("cta")

    def emit(assembler: Assembler, operands: list[str]) -> None:
        def number(text: str) -> int:
            return assembler.source(text, "u32")

        match action, operands:
            case "init", [address, count]:
                handler, rest = "init", [number(count)]
            case "inval", [address]:
                handler, rest = "inval", []
            case "expect_tx", [address, nbytes]:
                handler, rest = "arrive", [number(nbytes), number("0")]
            case "arrive", ["_", address, nbytes] if expects_bytes:
                handler, rest = "arrive", [number(nbytes), number("1")]
            case "arrive", ["_", address, *count] if len(count) <= 1 and not expects_bytes:
                handler, rest = "arrive", [number("0"), number(*count or "1")]
            case "try_wait" | "test_wait", [result, address, parity]:
                handler, rest = "test", [assembler.destination(result, "pred"), number(parity)]
            case _:
                raise UnsupportedPtxError("these operands are not emulated")
        base, offset = assembler.address(address, "shared")
        assembler.emit(f"mbarrier_{handler}", base, *rest, immediate=offset)
        assembler.note_store("shared", 8)

    return emit


def copy_tensor(mnemonic: Mnemonic) -> Emitter:
    """cp.async.bulk.tensor, from global to shared memory."""
    mnemonic.need("tensor")
    rank = int(mnemonic.need("1d", "2d", "3d", "4d", "5d")[0])
    if mnemonic.need(*_SHARED_IN_CLUSTER, "global") == "global":
        raise UnsupportedPtxError("a tensor copy to global memory is not emulated")
    mnemonic.need("global")
    mnemonic.need("mbarrier::complete_tx::bytes")
    mnemonic.take("tile")

    def emit(assembler: Assembler, operands: list[str]) -> None:
        destination, source, mbarrier = expect(operands, 3)
        tensor_map, _, coordinates = source[1:-1].partition(",")
        places = (assembler.address(text, "shared") for text in (destination, mbarrier))
        assembler.emit(
            "copy_tensor",
            *(part % (1 << 32) for place in places for part in place),
            assembler.source(tensor_map, "b64"),
            *(assembler.source(text, "s32") for text in expect(elements(coordinates or "{}"), rank)),
            size=rank,
        )

    return emit


def _elect(mnemonic: Mnemonic) -> Emitter:
    mnemonic.need("sync")

    def emit(assembler: Assembler, operands: list[str]) -> None:
        results, members = expect(operands, 2)
        lane, _, is_elected = results.partition("|")
        offsets = [assembler.destination(lane, "b32"), assembler.destination(is_elected, "pred")]
        assembler.emit_for_members("elect", offsets, members)

    return emit


OPCODES: dict[str, Opcode] = {"wgmma": _warpgroup, "mbarrier": _mbarrier, "elect": _elect}
