"""Instructions of a warpgroup, wgmma and setmaxnreg, and elect."""

from onnxfuse._emulator.errors import UnsupportedPtxError
from onnxfuse._emulator.native import CORE
from onnxfuse._emulator.ptx.assembler import Assembler
from onnxfuse._emulator.ptx.instructions.collectives import mma_types
from onnxfuse._emulator.ptx.instructions.forms import Emitter, Mnemonic, Opcode, expect, without_operands
from onnxfuse._emulator.ptx.parser import elements, integer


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
        assembler.emit("start_product", flow=CORE.FLOW_WHOLE_WARP, mode=is_in_registers)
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


def _set_registers(mnemonic: Mnemonic) -> Emitter:
    increases = mnemonic.need("inc", "dec") == "inc"
    for modifier in ("sync", "aligned", "u32"):
        mnemonic.need(modifier)

    def emit(assembler: Assembler, operands: list[str]) -> None:
        count = integer(*expect(operands, 1))
        if count not in range(24, 257, 8):
            raise UnsupportedPtxError("a register count is a multiple of 8 from 24 to 256")
        assembler.emit("set_registers", flow=CORE.FLOW_WHOLE_WARP, mode=increases, immediate=count)

    return emit


def _elect(mnemonic: Mnemonic) -> Emitter:
    mnemonic.need("sync")

    def emit(assembler: Assembler, operands: list[str]) -> None:
        results, members = expect(operands, 2)
        lane, _, is_elected = results.partition("|")
        offsets = [assembler.destination(lane, "b32"), assembler.destination(is_elected, "pred")]
        assembler.emit_for_members("elect", offsets, members)

    return emit


OPCODES: dict[str, Opcode] = {"wgmma": _warpgroup, "setmaxnreg": _set_registers, "elect": _elect}
