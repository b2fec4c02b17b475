"""Loads, stores, atomics, fences and asynchronous copies."""

from onnxfuse._emulator.errors import UnsupportedError
from onnxfuse._emulator.native import CORE
from onnxfuse._emulator.ptx.assembler import Assembler
from onnxfuse._emulator.ptx.instructions.forms import (
    BITS,
    FLOATS,
    INTEGERS,
    Emitter,
    Opcode,
    Spelling,
    enumerator,
    expect,
    without_operands,
)
from onnxfuse._emulator.ptx.instructions.hopper import copy_tensor
from onnxfuse._emulator.ptx.parser import TYPE_BITS, elements, integer
from onnxfuse._emulator.ptx.storage import LANES, Variable

_SHARED = ("shared", "shared::cta")
_SCOPES = ("cta", "gpu", "sys")
_PREFETCH_SIZES = ("L2::64B", "L2::128B", "L2::256B")
_EVICTIONS = ("evict_normal", "evict_unchanged", "evict_first", "evict_last")


def _space(spelling: Spelling, *others: str) -> str:
    return (spelling.take("global", *_SHARED, *others) or "generic").partition("::")[0]


def _scope_mode(scope: str | None, semantics: str | None) -> int:
    if scope == "cta":
        return CORE.ACCESS_STRONG | CORE.ACCESS_BLOCK_SCOPE
    return CORE.ACCESS_STRONG | (CORE.ACCESS_RELEASE if semantics in ("release", "acq_rel") else 0)


def _ordering_mode(spelling: Spelling) -> int:
    """A volatile load may watch an atomic. A volatile store is still data, which needs a fence."""
    is_load = spelling.name == "ld"
    semantics = spelling.take("weak", "volatile", "relaxed", "acquire" if is_load else "release")
    if semantics in (None, "weak", "volatile"):
        return CORE.ACCESS_STRONG if is_load and semantics == "volatile" else 0
    return _scope_mode(spelling.need(*_SCOPES), semantics)


def _take_cache_hints(spelling: Spelling) -> bool:
    """Hints change no result. Returns whether the instruction has an extra operand, a cache policy."""
    spelling.take(*(("ca", "cg", "cs", "lu", "cv") if spelling.name == "ld" else ("wb", "cg", "cs", "wt")))
    spelling.take(*(f"L1::{priority}" for priority in (*_EVICTIONS, "no_allocate")))
    spelling.take(*(f"L2::{priority}" for priority in _EVICTIONS))
    spelling.take(*_PREFETCH_SIZES)
    return spelling.take("L2::cache_hint") is not None


def _load_or_store(spelling: Spelling) -> Emitter:
    is_load = spelling.name == "ld"
    space = _space(spelling, "local", "param", "param::func", *(("const", "param::entry") if is_load else ()))
    type_name = spelling.need("b8", "u8", "s8", *BITS, *INTEGERS, *FLOATS)
    count = int((spelling.take("v2", "v4", "v8") or "v1")[1:])
    bits = TYPE_BITS[type_name]
    size = count * bits // 8
    if size > (32 if space == "global" else 16):
        raise UnsupportedError(f"there is no access of {size} bytes to this space")
    mode = _ordering_mode(spelling) | {8: CORE.ACCESS_BYTES, 16: CORE.ACCESS_HALVES}.get(bits, 0)
    mode |= CORE.ACCESS_SIGNED if type_name[0] == "s" else 0
    mode |= CORE.ACCESS_NONCOHERENT if is_load and space == "global" and spelling.take("nc") else 0
    has_policy = _take_cache_hints(spelling)

    def emit(assembler: Assembler, operands: list[str]) -> None:
        first, second = expect(operands, 2 + has_policy)[:2]
        address, data = (second, first) if is_load else (first, second)
        parts = expect(elements(data), count)
        resolve = assembler.destination if is_load else assembler.source
        planes = [
            resolve(part, type_name) + half for part in parts for half in ((0, LANES) if bits == 64 else (0,))
        ]
        if (
            space == "param"
            and is_load
            and (position := _kernel_parameter(assembler, address, size)) is not None
        ):
            assembler.emit("load_parameter", 0, *planes, mode=mode, size=size, immediate=position)
        else:
            real_space = "local" if space == "param" else space
            base, offset = assembler.address(address, real_space)
            full_mode = mode | enumerator("SPACE", real_space)
            assembler.emit(
                "load" if is_load else "store", base, *planes, mode=full_mode, size=size, immediate=offset
            )
        if not is_load:
            assembler.note_store(space, size)
        elif bits < 64:
            for part in parts:
                assembler.extend(part, type_name)

    return emit


def _kernel_parameter(assembler: Assembler, address: str, size: int) -> int | None:
    """Where `address` is among the kernel's parameters, or None if it is a function's."""
    name, offset = assembler.split_address(address)
    variable = assembler.scope.find(name)
    if not isinstance(variable, Variable) or not 0 <= offset <= variable.size - size:
        raise UnsupportedError(f"{address} is not within a parameter")
    return variable.address + offset if variable.space == "param" else None


def _atomic(spelling: Spelling) -> Emitter:
    returns = spelling.name == "atom"
    space = _space(spelling)
    name = spelling.need(
        "add", "inc", "dec", "min", "max", "and", "or", "xor", *(("exch", "cas") if returns else ())
    )
    type_name = spelling.need(*BITS[1:], *INTEGERS[2:])
    size = TYPE_BITS[type_name] // 8
    mode = _scope_mode(spelling.take(*_SCOPES), spelling.take("relaxed", "acquire", "release", "acq_rel"))
    mode |= enumerator("SPACE", space) | (CORE.ACCESS_SIGNED if type_name[0] == "s" else 0)
    mode |= 0 if returns else CORE.ACCESS_DISCARDED

    def emit(assembler: Assembler, operands: list[str]) -> None:
        result, address, *values = expect(
            operands if returns else ["_", *operands], 4 if name == "cas" else 3
        )
        base, offset = assembler.address(address, space)
        value, replacement = (assembler.source(text, type_name) for text in (values[0], values[-1]))
        offsets = (
            base,
            assembler.destination(result, type_name),
            value,
            replacement,
            enumerator("ATOMIC", name),
        )
        assembler.emit("atomic", *offsets, mode=mode, size=size, immediate=offset)
        assembler.note_store(space, size)

    return emit


def _fence(spelling: Spelling) -> Emitter:
    """A fence matters to the checks only if it publishes this thread's writes to other blocks."""
    if spelling.name == "fence" and spelling.take("proxy"):
        spelling.need("async")
        spelling.take("shared::cta")
        return without_operands("fence_proxy")
    if spelling.name == "membar":
        publishes = spelling.need("cta", "gl", "sys") != "cta"
    else:
        semantics = spelling.take("sc", "acq_rel", "acquire", "release")
        publishes = spelling.need(*_SCOPES) != "cta" and semantics != "acquire"
    return without_operands("fence" if publishes else "nothing")


def _copy(spelling: Spelling) -> Emitter:
    spelling.need("async")
    action = spelling.need("bulk", "ca", "cg", "commit_group", "wait_group", "wait_all")
    if action == "bulk":
        return copy_tensor(spelling)
    if action == "commit_group":
        return without_operands("commit_copies")
    if action == "wait_group":
        return _wait_for_groups
    if action == "wait_all":
        return _wait_for_all
    spelling.need(*_SHARED)
    spelling.need("global")
    spelling.take(*_PREFETCH_SIZES)
    has_policy = spelling.take("L2::cache_hint") is not None

    def emit(assembler: Assembler, operands: list[str]) -> None:
        expect(operands, 3 + has_policy, 4 + has_policy)
        destination, source, size_text, *rest = operands[: len(operands) - has_policy]
        size = integer(size_text)
        if size not in ((16,) if action == "cg" else (4, 8, 16)):
            raise UnsupportedError(f"cp.async.{action} cannot copy {size} bytes")
        shared_base, shared_offset = assembler.address(destination, "shared")
        global_base, global_offset = assembler.address(source, "global")
        source_size = assembler.source(rest[0] if rest else size_text, "u32")
        offsets = shared_base, global_base, source_size, shared_offset % (1 << 32)
        assembler.emit("copy_async", *offsets, size=size, immediate=global_offset)
        assembler.note_store("shared", size)

    return emit


def _wait_for_groups(assembler: Assembler, operands: list[str]) -> None:
    assembler.emit("wait_copies", immediate=integer(*expect(operands, 1)))


def _wait_for_all(assembler: Assembler, operands: list[str]) -> None:
    expect(operands, 0)
    assembler.emit("commit_copies")
    assembler.emit("wait_copies", immediate=0)


def _prefetch(spelling: Spelling) -> Emitter:
    """A prefetch never faults, whatever its address."""
    spelling.take("global")
    spelling.need("L1", "L2", "L2::evict_last", "L2::evict_normal")

    def emit(assembler: Assembler, operands: list[str]) -> None:
        assembler.address(expect(operands, 1)[0], "global")
        assembler.emit("nothing")

    return emit


def _create_policy(spelling: Spelling) -> Emitter:
    """A cache policy is opaque, and nothing here has a cache."""
    spelling.need("fractional")
    spelling.need(*(f"L2::{priority}" for priority in _EVICTIONS))
    spelling.take("L2::evict_first", "L2::evict_unchanged")
    spelling.need("b64")

    def emit(assembler: Assembler, operands: list[str]) -> None:
        policy = assembler.destination(expect(operands, 1, 2)[0], "b64")
        assembler.emit("mov_b64", policy, assembler.storage.constant(0, 64))

    return emit


OPCODES: dict[str, Opcode] = {
    "ld": _load_or_store,
    "st": _load_or_store,
    "atom": _atomic,
    "red": _atomic,
    "membar": _fence,
    "fence": _fence,
    "cp": _copy,
    "prefetch": _prefetch,
    "createpolicy": _create_policy,
}
