"""mov, cvt, cvta and mapa."""

from onnxfuse._emulator.errors import UnsupportedPtxError
from onnxfuse._emulator.native import CORE, has_handler
from onnxfuse._emulator.ptx.assembler import GENERIC_BASES, Assembler
from onnxfuse._emulator.ptx.instructions.arithmetic import signless
from onnxfuse._emulator.ptx.instructions.forms import (
    BITS,
    FLOATS,
    INTEGERS,
    ROUNDINGS,
    Emitter,
    Mnemonic,
    Opcode,
    emit_modified,
    enumerator,
    expect,
    lanewise,
)
from onnxfuse._emulator.ptx.parser import TYPE_BITS, elements
from onnxfuse._emulator.ptx.storage import LANES

_ALL_INTEGERS = ("u8", "s8", *INTEGERS)
_ALL_FLOATS = ("f16", "bf16", *FLOATS)
_SCALARS = _ALL_INTEGERS + _ALL_FLOATS
_PAIRS = ("f16x2", "bf16x2", "e4m3x2", "e5m2x2")


def _move(mnemonic: Mnemonic) -> Emitter:
    type_name = mnemonic.need(*INTEGERS, *BITS, *FLOATS, "pred")
    plain = lanewise(f"mov_{signless(type_name)}", type_name, type_name)

    def emit(assembler: Assembler, operands: list[str]) -> None:
        if "{" not in "".join(operands):
            return plain(assembler, operands)
        results, sources = map(elements, expect(operands, 2))
        if len(results) == len(sources) == 1:
            return plain(assembler, results + sources)
        count = len(results) * len(sources)
        width = TYPE_BITS[type_name] // count if count in (2, 4) else 0
        if type_name not in BITS or width < 8 or 1 not in (len(results), len(sources)):
            raise UnsupportedPtxError("these parts do not make up the type")
        if len(results) == 1:
            parts = [assembler.source(text, f"b{width}") for text in sources]
            return _pack(assembler, assembler.destination(results[0], type_name), parts, width)
        whole = assembler.source(sources[0], type_name)
        for number, text in enumerate(results):
            plane, shift = divmod(number * width, 32)
            part = assembler.destination(text, f"b{width}")
            assembler.emit("shr_u32", part, whole + plane * LANES, assembler.storage.constant(shift))
        return None

    return emit


def _pack(assembler: Assembler, whole: int, parts: list[int], width: int) -> None:
    """Join neighbours until one value is left."""
    handler = {8: "bfi_b32", 16: "pack_halves", 32: "pack_words"}[width]
    joined = [whole] if len(parts) == 2 else [assembler.scratch(), assembler.scratch()]
    for result, low, high in zip(joined, parts[::2], parts[1::2], strict=True):
        if width == 8:
            assembler.emit(handler, result, high, low, *[assembler.storage.constant(8)] * 2)
        else:
            assembler.emit(handler, result, low, high)
    if len(joined) == 2:
        _pack(assembler, whole, joined, 2 * width)


def _convert(mnemonic: Mnemonic) -> Emitter:
    own_handler = "_".join(["cvt", *mnemonic.modifiers])
    result_type = mnemonic.need(*_SCALARS, *_PAIRS, "tf32")
    source_type = mnemonic.need(*_SCALARS, *_PAIRS)
    if has_handler(own_handler):
        mnemonic.modifiers.clear()  # The handler's name encodes them all.
        count = 2 if result_type in _PAIRS and source_type not in _PAIRS else 1
        convert = lanewise(own_handler, result_type, *[source_type] * count)
    elif result_type in _SCALARS and source_type in _SCALARS:
        convert = _general_conversion(mnemonic, result_type, source_type)
    else:
        raise UnsupportedPtxError(f"this conversion to .{result_type} is not emulated")

    def emit(assembler: Assembler, operands: list[str]) -> None:
        convert(assembler, operands)
        assembler.extend(operands[0], result_type)

    return emit


def _general_conversion(mnemonic: Mnemonic, result_type: str, source_type: str) -> Emitter:
    to_float, from_float = result_type in _ALL_FLOATS, source_type in _ALL_FLOATS
    if result_type == "bf16" and source_type in ("s64", "u64"):
        raise UnsupportedPtxError("converting 64-bit integers to .bf16 is not emulated")
    mode = CORE.SATURATE if mnemonic.take("sat") else 0
    host_rounding = 0
    if from_float and (rounding := mnemonic.take(*(f"{name}i" for name in ROUNDINGS))):
        mode |= CORE.TO_INTEGRAL | enumerator("ROUND", rounding[:2])
    elif from_float and not to_float:
        raise UnsupportedPtxError("a conversion to an integer must say how to round")
    elif to_float and (rounding := mnemonic.take(*ROUNDINGS)):
        mode |= enumerator("ROUND", rounding)
        host_rounding = mode & CORE.ROUND_BITS if result_type in FLOATS else 0
    if result_type in ("f16", "bf16") and mnemonic.take("satfinite"):
        mode |= CORE.KEEP_FINITE
    flushes = "f32" in (result_type, source_type) and mnemonic.take("ftz")
    modifiers = host_rounding | (CORE.FLUSH_RESULT if flushes and result_type == "f32" else 0)
    handler = f"cvt_{'float' if to_float else 'integer'}_{'float' if from_float else 'integer'}"
    types = [
        number
        for name in (result_type, source_type)
        for number in (enumerator("KIND", name.rstrip("0123456789")), TYPE_BITS[name])
    ]

    def emit(assembler: Assembler, operands: list[str]) -> None:
        result = assembler.destination(expect(operands, 2)[0], result_type)
        source = assembler.source(operands[1], source_type)
        if flushes and source_type == "f32":
            flushed = assembler.scratch()
            emit_modified(assembler, "mov_b32", CORE.FLUSH_RESULT, flushed, source)
            source = flushed
        emit_modified(assembler, handler, modifiers, result, source, *types, mode=mode)

    return emit


def _convert_address(mnemonic: Mnemonic) -> Emitter:
    handler = "sub_b64" if mnemonic.take("to") else "add_b64"
    base = GENERIC_BASES[mnemonic.need(*GENERIC_BASES, "shared::cta", "shared::cluster").partition("::")[0]]
    mnemonic.need("u64")

    def emit(assembler: Assembler, operands: list[str]) -> None:
        result, source = expect(operands, 2)
        offsets = assembler.destination(result, "u64"), assembler.source(source, "u64")
        assembler.emit(handler, *offsets, assembler.storage.constant(base, 64))

    return emit


def _map_to_block(mnemonic: Mnemonic) -> Emitter:
    mnemonic.take("shared::cluster")
    type_name = mnemonic.need("u32", "u64")

    def emit(assembler: Assembler, operands: list[str]) -> None:
        result, address, rank = expect(operands, 3)
        sources = assembler.source(address, type_name), assembler.source(rank, "u32")
        assembler.emit(
            "map_address", assembler.destination(result, type_name), *sources, size=TYPE_BITS[type_name] // 8
        )

    return emit


OPCODES: dict[str, Opcode] = {"mov": _move, "cvt": _convert, "cvta": _convert_address, "mapa": _map_to_block}
