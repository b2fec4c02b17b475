"""Loads, stores, atomics, fences and asynchronous copies."""

from onnxfuse._emulator.errors import UnsupportedPtxError
from onnxfuse._emulator.native import CORE
from onnxfuse._emulator.ptx.assembler import GENERIC_BASES, Assembler
from onnxfuse._emulator.ptx.instructions.bulk import bulk_copy
from onnxfuse._emulator.ptx.instructions.forms import (
    BITS,
    FLOATS,
    INTEGERS,
    SHARED,
    Emitter,
    Mnemonic,
    Opcode,
    enumerator,
    expect,
    without_operands,
)
from onnxfuse._emulator.ptx.instructions.mbarriers import arrive_after_copies
from onnxfuse._emulator.ptx.parser import TYPE_BITS, elements, integer
from onnxfuse._emulator.ptx.storage import LANES, PlacedVariable

_SCOPES = ("cta", "gpu", "sys")
_PREFETCH_SIZES = ("L2::64B", "L2::128B", "L2::256B")
_EVICTIONS = ("evict_normal", "evict_unchanged", "evict_first", "evict_last")


def _space(mnemonic: Mnemonic, *others: str) -> str:
    if mnemonic.take("shared::cluster"):
        return "cluster"
    return (mnemonic.take("global", *SHARED, *others) or "generic").partition("::")[0]


def _scope_mode(scope: str | None, semantics: str | None) -> int:
    if scope == "cta":
        return CORE.ACCESS_STRONG | CORE.ACCESS_BLOCK_SCOPE
    return CORE.ACCESS_STRONG | (CORE.ACCESS_RELEASE if semantics in ("release", "acq_rel") else 0)


def _ordering_mode(mnemonic: Mnemonic) -> int:
    """A volatile load may watch an atomic. A volatile store is still data, which needs a fence."""
    is_load = mnemonic.name == "ld"
    semantics = mnemonic.take("weak", "volatile", "relaxed", "acquire" if is_load else "release")
    if semantics in (None, "weak", "volatile"):
        return CORE.ACCESS_STRONG if is_load and semantics == "volatile" else 0
    return _scope_mode(mnemonic.need(*_SCOPES), semantics)


def _take_cache_hints(mnemonic: Mnemonic) -> bool:
    """Hints change no result. Returns whether the instruction has an extra operand, a cache policy."""
    mnemonic.take(*(("ca", "cg", "cs", "lu", "cv") if mnemonic.name == "ld" else ("wb", "cg", "cs", "wt")))
    mnemonic.take(*(f"L1::{priority}" for priority in (*_EVICTIONS, "no_allocate")))
    mnemonic.take(*(f"L2::{priority}" for priority in _EVICTIONS))
    mnemonic.take(*_PREFETCH_SIZES)
    return mnemonic.take("L2::cache_hint") is not None


def _load_or_store(mnemonic: Mnemonic) -> Emitter:
    is_load = mnemonic.name == "ld"
    space = _space(mnemonic, "local", "param", "param::func", *(("const", "param::entry") if is_load else ()))
    type_name = mnemonic.need("b8", "u8", "s8", *BITS, *INTEGERS, *FLOATS)
    count = int((mnemonic.take("v2", "v4", "v8") or "v1")[1:])
    bits = TYPE_BITS[type_name]
    size = count * bits // 8
    if size > (32 if space == "global" else 16):
        raise UnsupportedPtxError(f"there is no access of {size} bytes to this space")
    mode = _ordering_mode(mnemonic) | {8: CORE.ACCESS_BYTES, 16: CORE.ACCESS_HALVES}.get(bits, 0)
    mode |= CORE.ACCESS_SIGNED if type_name[0] == "s" else 0
    mode |= CORE.ACCESS_NONCOHERENT if is_load and space == "global" and mnemonic.take("nc") else 0
    has_policy = _take_cache_hints(mnemonic)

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
    if not isinstance(variable, PlacedVariable) or not 0 <= offset <= variable.size - size:
        raise UnsupportedPtxError(f"{address} is not within a parameter")
    return variable.address + offset if variable.space == "param" else None


def _atomic(mnemonic: Mnemonic) -> Emitter:
    returns = mnemonic.name == "atom"
    space = _space(mnemonic)
    name = mnemonic.need(
        "add", "inc", "dec", "min", "max", "and", "or", "xor", *(("exch", "cas") if returns else ())
    )
    type_name = mnemonic.need(*BITS[1:], *INTEGERS[2:])
    size = TYPE_BITS[type_name] // 8
    mode = _scope_mode(mnemonic.take(*_SCOPES), mnemonic.take("relaxed", "acquire", "release", "acq_rel"))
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


def _fence(mnemonic: Mnemonic) -> Emitter:
    """A fence matters to the checks only if it publishes this thread's writes to other blocks."""
    if mnemonic.name == "fence" and mnemonic.take("proxy"):
        mnemonic.need("async")
        is_global = mnemonic.take(*SHARED, "shared::cluster", "global") == "global"
        return without_operands("nothing" if is_global else "fence_proxy")
    if mnemonic.name == "fence" and mnemonic.take("mbarrier_init"):
        mnemonic.need("release")
        mnemonic.need("cluster")
        return without_operands("publish_mbarriers")
    if mnemonic.name == "membar":
        scope = mnemonic.need("cta", "gl", "sys")
    else:
        scope = mnemonic.need(*_SCOPES, "cluster")
        if mnemonic.take("sc", "acq_rel", "acquire", "release") == "acquire":
            return without_operands("nothing")
    return without_operands({"cta": "nothing", "cluster": "publish_mbarriers"}.get(scope, "fence"))


def _copy(mnemonic: Mnemonic) -> Emitter:
    mnemonic.need("async")
    action = mnemonic.need("bulk", "mbarrier", "ca", "cg", "commit_group", "wait_group", "wait_all")
    if action == "bulk":
        return bulk_copy(mnemonic)
    if action == "mbarrier":
        return arrive_after_copies(mnemonic)
    if action == "commit_group":
        return without_operands("commit_copies")
    if action == "wait_group":
        return _wait_for_groups
    if action == "wait_all":
        return _wait_for_all
    mnemonic.need(*SHARED)
    mnemonic.need("global")
    mnemonic.take(*_PREFETCH_SIZES)
    has_policy = mnemonic.take("L2::cache_hint") is not None

    def emit(assembler: Assembler, operands: list[str]) -> None:
        expect(operands, 3 + has_policy, 4 + has_policy)
        destination, source, size_text, *rest = operands[: len(operands) - has_policy]
        size = integer(size_text)
        if size not in ((16,) if action == "cg" else (4, 8, 16)):
            raise UnsupportedPtxError(f"cp.async.{action} cannot copy {size} bytes")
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


def _prefetch(mnemonic: Mnemonic) -> Emitter:
    """A prefetch never faults, whatever its address."""
    if mnemonic.take("tensormap"):
        return _prefetch_tensor_map(mnemonic)
    mnemonic.take("global")
    mnemonic.need("L1", "L2", "L2::evict_last", "L2::evict_normal")

    def emit(assembler: Assembler, operands: list[str]) -> None:
        assembler.address(expect(operands, 1)[0], "global")
        assembler.emit("nothing")

    return emit


def _prefetch_tensor_map(mnemonic: Mnemonic) -> Emitter:
    space = mnemonic.take("param") or "generic"

    def emit(assembler: Assembler, operands: list[str]) -> None:
        base, offset = assembler.address(expect(operands, 1)[0], space)
        assembler.emit("prefetch_tensor_map", base, immediate=offset + GENERIC_BASES.get(space, 0))

    return emit


def _create_policy(mnemonic: Mnemonic) -> Emitter:
    """A cache policy is opaque, and nothing here has a cache."""
    mnemonic.need("fractional")
    mnemonic.need(*(f"L2::{priority}" for priority in _EVICTIONS))
    mnemonic.take("L2::evict_first", "L2::evict_unchanged")
    mnemonic.need("b64")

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
