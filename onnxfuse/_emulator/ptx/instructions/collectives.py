"""Instructions that threads run together, and those that end or pause a thread."""

from dataclasses import dataclass

from onnxfuse._emulator.native import CORE
from onnxfuse._emulator.ptx.assembler import Assembler
from onnxfuse._emulator.ptx.instructions.forms import (
    Emitter,
    Mnemonic,
    Opcode,
    enumerator,
    expect,
    lanewise,
    without_operands,
)
from onnxfuse._emulator.ptx.parser import elements

_INTEGER_BYTES, _FLOAT_BYTES = ("s8", "u8"), ("e4m3", "e5m2")
_FLOAT_BITS = {"tf32": 32, "f16": 16, "bf16": 16, "e4m3": 8, "e5m2": 8}


def _barrier(mnemonic: Mnemonic) -> Emitter:
    if mnemonic.name == "bar" and mnemonic.take("warp"):
        mnemonic.need("sync")
        return _warp_barrier
    if mnemonic.name == "barrier" and mnemonic.take("cluster"):
        return _cluster_barrier(mnemonic)
    mnemonic.take("cta")
    mode = CORE.BARRIER_ALIGNED if mnemonic.name == "bar" or mnemonic.take("aligned") else 0
    action = mnemonic.need("sync", "arrive", "red")
    mode |= CORE.BARRIER_ARRIVES if action == "arrive" else 0
    rule = mnemonic.need("and", "or", "popc") if action == "red" else None
    result_type = mnemonic.need("u32" if rule == "popc" else "pred") if rule else "pred"
    vote = {"and": CORE.VOTE_ALL, "or": CORE.VOTE_ANY}.get(rule or "", CORE.VOTE_POPC)

    def emit(assembler: Assembler, operands: list[str]) -> None:
        result, number, *threads, predicate = expect(operands if rule else ["_", *operands, "0"], 3, 4)
        sources = [assembler.source(text, "u32") for text in (number, threads[0] if threads else "0")]
        assembler.emit(None, *sources, assembler.source(predicate, "pred"), flow=CORE.FLOW_BARRIER, mode=mode)
        if rule:
            assembler.emit("barrier_result", assembler.destination(result, result_type), mode=vote)

    return emit


def _cluster_barrier(mnemonic: Mnemonic) -> Emitter:
    is_aligned = mnemonic.take("aligned")
    if mnemonic.need("arrive", "wait") == "wait":
        mnemonic.take("acquire")
        return without_operands("cluster_wait", CORE.FLOW_WAIT)
    mode = 0 if mnemonic.take("release", "relaxed") == "relaxed" else CORE.ACCESS_RELEASE

    def emit(assembler: Assembler, operands: list[str]) -> None:
        expect(operands, 0)
        if is_aligned:
            assembler.emit_for_members("cluster_arrive", [], "-1", mode)
        else:
            assembler.emit("cluster_arrive", mode=mode)

    return emit


def _warp_barrier(assembler: Assembler, operands: list[str]) -> None:
    assembler.emit_for_members("warp_barrier", [], expect(operands, 1)[0])


def _shuffle(mnemonic: Mnemonic) -> Emitter:
    mnemonic.need("sync")
    mnemonic.need("b32")
    mode = enumerator("SHUFFLE", mnemonic.need("up", "down", "bfly", "idx"))

    def emit(assembler: Assembler, operands: list[str]) -> None:
        results, *sources, members = expect(operands, 5)
        value, _, in_range = results.partition("|")
        offsets = [assembler.destination(value, "b32"), assembler.destination(in_range or "_", "pred")]
        offsets += [assembler.source(text, "b32") for text in sources]
        assembler.emit_for_members("shuffle", offsets, members, mode)

    return emit


def _vote(mnemonic: Mnemonic) -> Emitter:
    mnemonic.need("sync")
    rule = mnemonic.need("all", "any", "uni", "ballot")
    result_type = mnemonic.need("b32" if rule == "ballot" else "pred")

    def emit(assembler: Assembler, operands: list[str]) -> None:
        result, predicate, members = expect(operands, 3)
        offsets = [assembler.destination(result, result_type), assembler.source(predicate, "pred")]
        assembler.emit_for_members("vote", offsets, members, enumerator("VOTE", rule))

    return emit


def _reduce(mnemonic: Mnemonic) -> Emitter:
    mnemonic.need("sync")
    operation = enumerator("ATOMIC", mnemonic.need("add", "min", "max", "and", "or", "xor"))
    mode = CORE.ACCESS_SIGNED if mnemonic.need("u32", "s32", "b32") == "s32" else 0

    def emit(assembler: Assembler, operands: list[str]) -> None:
        result, value, members = expect(operands, 3)
        offsets = [assembler.destination(result, "b32"), assembler.source(value, "b32"), operation]
        assembler.emit_for_members("reduce_lanes", offsets, members, mode)

    return emit


def _move_matrices(mnemonic: Mnemonic) -> Emitter:
    for modifier in ("sync", "aligned", "m8n8", "b16"):
        mnemonic.need(modifier)
    count = int(mnemonic.need("x1", "x2", "x4")[1:])
    mode = CORE.ACCESS_TRANSPOSED if mnemonic.take("trans") else 0
    loads = mnemonic.name == "ldmatrix"
    handler = "load_matrices" if loads else "store_matrices"
    mnemonic.need("shared", "shared::cta")

    def emit(assembler: Assembler, operands: list[str]) -> None:
        registers, address = expect(operands, 2)[:: 1 if loads else -1]
        plane_of = assembler.destination if loads else assembler.source
        planes = [plane_of(text, "b32") for text in expect(elements(registers), count)]
        if not loads:
            assembler.note_store("shared", 16)
        base, offset = assembler.address(address, "shared")
        assembler.emit(
            handler, base, *planes, flow=CORE.FLOW_WHOLE_WARP, mode=mode, size=count, immediate=offset
        )

    return emit


@dataclass(frozen=True)
class MmaTypes:
    """The types of a tensor-core instruction."""

    acc_type: str
    variant: str
    k_per_register: int  # of each column of B, over the four lanes that share it
    formats: tuple[int, ...] = (0, 0)

    def emit(self, assembler: Assembler, k: int, planes: list[int]) -> None:
        assembler.emit(
            f"mma_m16n8k{k}_{self.variant}",
            *planes,
            flow=CORE.FLOW_WHOLE_WARP,
            mode=self.formats[0],
            immediate=self.formats[1],
        )


def mma_types(mnemonic: Mnemonic) -> MmaTypes:
    acc_type = mnemonic.need("f32", "s32")
    left = mnemonic.need(*_INTEGER_BYTES) if acc_type == "s32" else mnemonic.need(*_FLOAT_BITS)
    family = next((names for names in (_INTEGER_BYTES, _FLOAT_BYTES) if left in names), (left,))
    right, k_per_register = mnemonic.need(*family), 128 // _FLOAT_BITS.get(left, 8)
    if len(family) == 1:
        return MmaTypes(acc_type, left, k_per_register)
    variant = "fp8" if acc_type == "f32" else mnemonic.take("satfinite") or "integer"
    return MmaTypes(
        acc_type, variant, k_per_register, tuple(enumerator("BYTE", name) for name in (left, right))
    )


def _multiply_matrices(mnemonic: Mnemonic) -> Emitter:
    for modifier in ("sync", "aligned", "row", "col"):
        mnemonic.need(modifier)
    mma = mma_types(mnemonic)
    acc_type, k_per_register = mnemonic.need(mma.acc_type), mma.k_per_register
    shapes = {
        f"m16n8k{count * k_per_register}": count for count in ((2,) if mma.variant == "tf32" else (1, 2))
    }
    is_upper_half = acc_type == "s32" and mnemonic.take("m8n8k16")
    count = 1 if is_upper_half else shapes[mnemonic.need(*shapes)]
    counts = (2, 1, 1, 2) if is_upper_half else (4, 2 * count, count, 4)

    def emit(assembler: Assembler, operands: list[str]) -> None:
        results, left, right, addends = map(expect, map(elements, expect(operands, 4)), counts)
        if is_upper_half:
            results, left, addends = [*results, "_", "_"], [*left, "0"], [*addends, "0", "0"]
        planes = [assembler.destination(text, acc_type) for text in results]
        planes += [assembler.source(text, "b32") for text in (*left, *right, *addends)]
        mma.emit(assembler, count * k_per_register, planes)

    return emit


def _depend_on_grid(mnemonic: Mnemonic) -> Emitter:
    """The checks take the next launch to start at once, so it does not matter when it is let go."""
    return without_operands(
        "wait_for_grid" if mnemonic.need("wait", "launch_dependents") == "wait" else "nothing"
    )


def _sleep(mnemonic: Mnemonic) -> Emitter:
    """A sleep may last no time at all."""
    mnemonic.need("u32")

    def emit(assembler: Assembler, operands: list[str]) -> None:
        assembler.emit("nothing", assembler.source(expect(operands, 1)[0], "u32"))

    return emit


OPCODES: dict[str, Opcode] = {
    "bar": _barrier,
    "barrier": _barrier,
    "shfl": _shuffle,
    "vote": _vote,
    "redux": _reduce,
    "activemask": lambda mnemonic: lanewise("active_mask", mnemonic.need("b32")),
    "ldmatrix": _move_matrices,
    "stmatrix": _move_matrices,
    "mma": _multiply_matrices,
    "griddepcontrol": _depend_on_grid,
    "nanosleep": _sleep,
    "trap": lambda _: without_operands("trap"),
    "exit": lambda _: without_operands(None, CORE.FLOW_EXIT),
}
