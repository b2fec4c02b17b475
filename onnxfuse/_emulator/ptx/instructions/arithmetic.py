"""Arithmetic, logic and comparisons."""

from onnxfuse._emulator.native import CORE
from onnxfuse._emulator.ptx.assembler import Assembler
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
from onnxfuse._emulator.ptx.parser import TYPE_BITS

_FLUSH = CORE.FLUSH_SOURCES | CORE.FLUSH_RESULT
_SIGNED = ("s16", "s32", "s64")

_LESS, _EQUAL, _GREATER = CORE.IS_LESS, CORE.IS_EQUAL, CORE.IS_GREATER
_RELATIONS = {
    "eq": _EQUAL,
    "ne": _LESS | _GREATER,
    "lt": _LESS,
    "le": _LESS | _EQUAL,
    "gt": _GREATER,
    "ge": _GREATER | _EQUAL,
}
_UNSIGNED_RELATIONS = _RELATIONS | {
    "lo": _LESS,
    "ls": _LESS | _EQUAL,
    "hi": _GREATER,
    "hs": _GREATER | _EQUAL,
}
_FLOAT_RELATIONS = {
    **_RELATIONS,
    **{f"{name}u": relation | CORE.IS_UNORDERED for name, relation in _RELATIONS.items()},
    "num": _LESS | _EQUAL | _GREATER,
    "nan": CORE.IS_UNORDERED,
}
_FINITE = CORE.IS_ZERO | CORE.IS_SUBNORMAL | CORE.IS_NORMAL
_CLASSES = {
    "finite": _FINITE,
    "infinite": CORE.IS_INFINITE,
    "number": _FINITE | CORE.IS_INFINITE,
    "notanumber": CORE.IS_NAN,
    "normal": CORE.IS_NORMAL | CORE.IS_ZERO,  # PTX counts zero as normal.
    "subnormal": CORE.IS_SUBNORMAL,
}


def signless(type_name: str) -> str:
    """The suffix of a handler that cares only how many planes its operands have."""
    return {1: "pred", 64: "b64"}.get(TYPE_BITS[type_name], "b32")


def _flush(mnemonic: Mnemonic, type_name: str) -> int:
    return _FLUSH if type_name == "f32" and mnemonic.take("ftz") else 0


def _rounded(mnemonic: Mnemonic, name: str, type_name: str, arity: int, rounding: str) -> Emitter:
    modifiers = enumerator("ROUND", rounding) | _flush(mnemonic, type_name)
    if type_name == "f32" and name in ("add", "sub", "mul", "fma") and mnemonic.take("sat"):
        modifiers |= CORE.SATURATE
    return lanewise(f"{name}_{type_name}", *[type_name] * (1 + arity), modifiers=modifiers)


def _on_half_pairs(mnemonic: Mnemonic) -> Emitter:
    mnemonic.take("rn")
    return lanewise(f"{mnemonic.name}_f16x2", *["b32"] * 3)


def _carry_mode(mnemonic: Mnemonic) -> int:
    carries_in = mnemonic.name in ("addc", "subc", "madc")
    return (CORE.CARRY_IN if carries_in else 0) | (CORE.CARRY_OUT if mnemonic.take("cc") else 0)


def _add_or_subtract(mnemonic: Mnemonic) -> Emitter:
    name = mnemonic.name[:3]
    if mnemonic.take("f16x2"):
        return _on_half_pairs(mnemonic)
    if name == "add" and mnemonic.take("s16x2", "u16x2"):
        return lanewise("add_b16x2", *["b32"] * 3)
    if carry := _carry_mode(mnemonic):
        type_name = mnemonic.need(*INTEGERS[2:])
        mode = carry | (CORE.CARRY_SUBTRACT if name == "sub" else 0)
        return lanewise(f"carry_{signless(type_name)}", *[type_name] * 3, mode=mode)
    type_name = mnemonic.need(*INTEGERS, *FLOATS)
    if type_name in FLOATS:
        return _rounded(mnemonic, name, type_name, 2, mnemonic.take(*ROUNDINGS) or "rn")
    suffix = "sat_s32" if type_name == "s32" and mnemonic.take("sat") else signless(type_name)
    return lanewise(f"{name}_{suffix}", *[type_name] * 3)


def _integer_product(mnemonic: Mnemonic, type_name: str) -> tuple[str, str]:
    """The handler of the product, and its type."""
    part = mnemonic.need("lo", "hi") if TYPE_BITS[type_name] == 64 else mnemonic.need("lo", "hi", "wide")
    handler = f"mul_{part}_{signless(type_name) if part == 'lo' else type_name}"
    return handler, f"{type_name[0]}{2 * TYPE_BITS[type_name]}" if part == "wide" else type_name


def _multiply(mnemonic: Mnemonic) -> Emitter:
    if mnemonic.take("f16x2"):
        return _on_half_pairs(mnemonic)
    type_name = mnemonic.need(*INTEGERS, *FLOATS)
    if type_name in FLOATS:
        return _rounded(mnemonic, "mul", type_name, 2, mnemonic.take(*ROUNDINGS) or "rn")
    return lanewise(*_integer_product(mnemonic, type_name), type_name, type_name)


def _fused_multiply_add(mnemonic: Mnemonic) -> Emitter:
    return _rounded(mnemonic, "fma", mnemonic.need(*FLOATS), 3, mnemonic.need(*ROUNDINGS))


def _multiply_add(mnemonic: Mnemonic) -> Emitter:
    carry = _carry_mode(mnemonic)
    if not carry and set(FLOATS) & set(mnemonic.modifiers):
        return _fused_multiply_add(mnemonic)
    type_name = mnemonic.need(*(INTEGERS[2:] if carry else INTEGERS))
    if not carry and mnemonic.take("lo"):
        return lanewise(f"mad_lo_{signless(type_name)}", *[type_name] * 4)
    multiply, result_type = _integer_product(mnemonic, type_name)
    add = f"{'carry' if carry else 'add'}_{signless(result_type)}"

    def emit(assembler: Assembler, operands: list[str]) -> None:
        result, left, right, addend = expect(operands, 4)
        product = assembler.scratch()
        assembler.emit(
            multiply, product, assembler.source(left, type_name), assembler.source(right, type_name)
        )
        total = assembler.destination(result, result_type)
        assembler.emit(add, total, product, assembler.source(addend, result_type), mode=carry)

    return emit


def _divide(mnemonic: Mnemonic) -> Emitter:
    type_name = mnemonic.need(*INTEGERS, *FLOATS)
    if type_name in INTEGERS:
        return lanewise(f"div_{type_name}", *[type_name] * 3)
    if type_name == "f32" and (accuracy := mnemonic.take("approx", "full")):
        return _rounded(mnemonic, "div_approx" if accuracy == "approx" else "div", "f32", 2, "rn")
    return _rounded(mnemonic, "div", type_name, 2, mnemonic.need(*ROUNDINGS))


def _root_or_reciprocal(mnemonic: Mnemonic) -> Emitter:
    type_name = mnemonic.need(*FLOATS)
    rounding = mnemonic.need("approx") if mnemonic.name == "rsqrt" else mnemonic.need("approx", *ROUNDINGS)
    if (rounding, type_name) == ("approx", "f64") and mnemonic.take("ftz"):
        return lanewise(f"{mnemonic.name}_ftz_f64", "f64", "f64")
    return _rounded(mnemonic, mnemonic.name, type_name, 1, "rn" if rounding == "approx" else rounding)


def _transcendental(mnemonic: Mnemonic) -> Emitter:
    mnemonic.need("approx")
    return _rounded(mnemonic, mnemonic.name, mnemonic.need("f32"), 1, "rn")


def _change_sign(mnemonic: Mnemonic) -> Emitter:
    type_name = mnemonic.need(*_SIGNED, *FLOATS)
    suffix = signless(type_name) if mnemonic.name == "neg" and type_name in _SIGNED else type_name
    return lanewise(f"{mnemonic.name}_{suffix}", type_name, type_name, modifiers=_flush(mnemonic, type_name))


def _extreme(mnemonic: Mnemonic) -> Emitter:
    type_name = mnemonic.need(*INTEGERS, *FLOATS)
    handler = f"{mnemonic.name}_{'NaN_f32' if type_name == 'f32' and mnemonic.take('NaN') else type_name}"
    modifiers = _flush(mnemonic, type_name)

    def emit(assembler: Assembler, operands: list[str]) -> None:
        sources = [assembler.source(text, type_name) for text in expect(operands, 3, 4)[1:]]
        if len(sources) == 3:
            partial = assembler.scratch()
            emit_modified(assembler, handler, modifiers, partial, *sources[:2])
            sources = [partial, sources[2]]
        emit_modified(assembler, handler, modifiers, assembler.destination(operands[0], type_name), *sources)

    return emit


def _typed(types: tuple[str, ...], signature: str, *, is_signless: bool = False) -> Opcode:
    """An opcode whose only modifier is its type, which stands for each T in `signature`."""

    def opcode(mnemonic: Mnemonic) -> Emitter:
        type_name = mnemonic.need(*types)
        handler = f"{mnemonic.name}_{signless(type_name) if is_signless else type_name}"
        return lanewise(handler, *signature.replace("T", type_name).split())

    return opcode


def _shift_right(mnemonic: Mnemonic) -> Emitter:
    type_name = mnemonic.need(*INTEGERS, *BITS)
    return lanewise(f"shr_{type_name.replace('b', 'u')}", type_name, type_name, "u32")


def _funnel_shift(mnemonic: Mnemonic) -> Emitter:
    handler = f"shf_{mnemonic.need('l', 'r')}_{mnemonic.need('wrap', 'clamp')}_{mnemonic.need('b32')}"
    return lanewise(handler, *["b32"] * 4)


def _dot_product(mnemonic: Mnemonic) -> Emitter:
    half = [mnemonic.need("lo", "hi")] if mnemonic.name == "dp2a" else []
    types = [mnemonic.need("u32", "s32") for _ in range(2)]
    return lanewise("_".join([mnemonic.name, *half, *types]), *["b32"] * 4)


def _multiply_24_bits(mnemonic: Mnemonic) -> Emitter:
    type_name = mnemonic.need("u32", "s32")
    return lanewise(f"mul24_{mnemonic.need('lo')}_{type_name}", *[type_name] * 3)


def _find_bit(mnemonic: Mnemonic) -> Emitter:
    type_name = mnemonic.need(*INTEGERS[2:])
    find = lanewise(f"bfind_{type_name}", "u32", type_name)

    def find_shift(assembler: Assembler, operands: list[str]) -> None:
        find(assembler, operands)
        result = assembler.destination(operands[0], "u32")
        assembler.emit(
            "position_to_shift", result, result, assembler.storage.constant(TYPE_BITS[type_name] - 1)
        )

    return find_shift if mnemonic.take("shiftamt") else find


def _test_class(mnemonic: Mnemonic) -> Emitter:
    type_name = mnemonic.need(*FLOATS)
    return lanewise(f"testp_{type_name}", "pred", type_name, mode=_CLASSES[mnemonic.need(*_CLASSES)])


def _compare(mnemonic: Mnemonic) -> Emitter:
    """setp, and set, which gives a number instead of a predicate."""
    number_type = mnemonic.need("u32", "s32", "f32") if mnemonic.name == "set" else None
    type_name = mnemonic.need(*INTEGERS, *BITS, *FLOATS)
    relations = {"f": _FLOAT_RELATIONS, "u": _UNSIGNED_RELATIONS}.get(type_name[0], _RELATIONS)
    relation = relations[mnemonic.need(*relations)]
    combine = mnemonic.take("and", "or", "xor")
    modifiers = _flush(mnemonic, type_name) & CORE.FLUSH_SOURCES
    handler = f"setp_{type_name.replace('b', 'u')}"
    plain = lanewise(handler, "pred", type_name, type_name, mode=relation, modifiers=modifiers)

    def emit(assembler: Assembler, operands: list[str]) -> None:
        first, _, second = expect(operands, 4 if combine else 3)[0].partition("|")
        if not (combine or second or number_type):
            return plain(assembler, operands)
        holds, fails = assembler.scratch("pred"), assembler.scratch("pred")
        sources = [assembler.source(text, type_name) for text in operands[1:3]]
        emit_modified(assembler, handler, modifiers, holds, *sources, mode=relation)
        assembler.emit("not_pred", fails, holds)
        if combine:
            other = assembler.source(operands[3], "pred")
            for outcome in (holds, fails):
                assembler.emit(f"{combine}_pred", outcome, outcome, other)
        if number_type:
            values = map(assembler.storage.constant, (0x3F800000 if number_type == "f32" else 0xFFFFFFFF, 0))
            assembler.emit("selp_b32", assembler.destination(first, number_type), *values, holds)
            return None
        if second:
            assembler.emit("mov_pred", assembler.destination(second, "pred"), fails)
        return assembler.emit("mov_pred", assembler.destination(first, "pred"), holds)

    return emit


OPCODES: dict[str, Opcode] = {
    **dict.fromkeys(("add", "sub", "addc", "subc"), _add_or_subtract),
    "mul": _multiply,
    "mul24": _multiply_24_bits,
    **dict.fromkeys(("dp2a", "dp4a"), _dot_product),
    "sad": _typed(INTEGERS, "T T T T"),
    "mad": _multiply_add,
    "madc": _multiply_add,
    "fma": _fused_multiply_add,
    "div": _divide,
    "rem": _typed(INTEGERS, "T T T"),
    **dict.fromkeys(("sqrt", "rsqrt", "rcp"), _root_or_reciprocal),
    **dict.fromkeys(("ex2", "lg2", "sin", "cos", "tanh"), _transcendental),
    "abs": _change_sign,
    "neg": _change_sign,
    "copysign": _typed(FLOATS, "T T T"),
    "min": _extreme,
    "max": _extreme,
    **dict.fromkeys(("and", "or", "xor"), _typed((*BITS, "pred"), "T T T", is_signless=True)),
    "not": _typed((*BITS, "pred"), "T T", is_signless=True),
    "shl": _typed(BITS, "T T u32", is_signless=True),
    "shr": _shift_right,
    "shf": _funnel_shift,
    "popc": _typed(BITS[1:], "u32 T"),
    "clz": _typed(BITS[1:], "u32 T"),
    "brev": _typed(BITS[1:], "T T"),
    "bfind": _find_bit,
    "bfe": _typed(INTEGERS[2:], "T T u32 u32"),
    "bfi": _typed(BITS[1:], "T T T u32 u32"),
    "prmt": _typed(("b32",), "T T T T"),
    "lop3": _typed(("b32",), "T T T T T"),
    "selp": _typed((*INTEGERS, *BITS, *FLOATS), "T T T pred", is_signless=True),
    "setp": _compare,
    "set": _compare,
    "testp": _test_class,
}
