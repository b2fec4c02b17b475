"""Split PTX text into functions, statements and declarations."""

import functools
import math
import re
import struct
from dataclasses import dataclass, field

from onnxfuse._emulator.errors import UnsupportedPtxError, quoted

TYPE_BITS = {
    **{f"{kind}{bits}": bits for kind in "bus" for bits in (8, 16, 32, 64)},
    **{"f16": 16, "bf16": 16, "f16x2": 32, "bf16x2": 32, "tf32": 32, "f32": 32, "f64": 64, "pred": 1},
    **{"e4m3x2": 16, "e5m2x2": 16},
}

_COMMENT_OR_DEBUG = re.compile(
    r"//[^\n]*|/\*.*?\*/|\.(?:loc|file)\s[^\n]*|\.section\s+\.debug\w+[^}]*\}", re.S
)
_TOP_LEVEL = re.compile(
    r"""\s*(?:
        \.(?P<directive>version|target|address_size)\s+(?P<setting>[^\n]*)
      | (?:\.(?:visible|weak|extern)\s+)?\.(?P<kind>entry|func)\s*(?:\((?P<results>[^)]*)\))?
        \s*(?P<name>[\w$%]+)\s*(?:\((?P<parameters>[^)]*)\))?(?P<attributes>[^{;]*)(?P<end>[{;])
      | (?P<declaration>[^;]+);
    )""",
    re.X,
)
_STATEMENT = re.compile(r"\s*([{}]|[\w$%]+\s*:(?!:)|[^;]+;)")
_DECLARATION = re.compile(
    r"""(?P<words>(?:\.\w+\s*(?:\d+\s+)?)+)(?P<name>[\w$%]+)\s*(?P<extents>(?:\[\s*\d*\s*\]\s*)*)
        (?:=(?P<values>.*))?""",
    re.X | re.S,
)
_ATTRIBUTES = (
    "maxntid",
    "reqntid",
    "minnctapersm",
    "maxnreg",
    "noreturn",
    "explicitcluster",
    "reqnctapercluster",
)
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|\([^)]*\)|[^,]+")


@dataclass(frozen=True)
class Declaration:
    """A variable or a parameter."""

    name: str
    space: str
    size: int
    alignment: int
    is_extern: bool
    initial: bytes


@dataclass
class PtxFunction:
    """Its statements are braces, labels (ending in a colon) and the rest (ending in a semicolon)."""

    name: str
    results: list[Declaration]
    parameters: list[Declaration]
    attributes: dict[str, tuple[int, ...]]
    statements: list[str]


@dataclass
class Module:
    target: str = ""
    entries: dict[str, PtxFunction] = field(default_factory=dict)
    functions: dict[str, PtxFunction] = field(default_factory=dict)
    variables: list[Declaration] = field(default_factory=list)


def parse_module(ptx: str) -> Module:
    text = _COMMENT_OR_DEBUG.sub(" ", ptx).rstrip("\0 \t\r\n")
    module = Module()
    position = 0
    while position < len(text):
        match = _TOP_LEVEL.match(text, position)
        if match is None:
            raise UnsupportedPtxError(f"{quoted(text[position:])} is not PTX")
        position = match.end()
        if match["declaration"]:
            module.variables.append(parse_declaration(match["declaration"]))
        elif match["directive"] == "target":
            module.target = match["setting"].split(",")[0].strip()
        elif match["directive"] == "address_size" and match["setting"].strip() != "64":
            raise UnsupportedPtxError("only 64-bit addresses are emulated")
        elif match["end"] == "{":
            statements, position = _parse_body(text, position)
            (module.entries if match["kind"] == "entry" else module.functions)[match["name"]] = PtxFunction(
                match["name"],
                _parse_parameters(match["results"]),
                _parse_parameters(match["parameters"]),
                _parse_attributes(match["attributes"]),
                statements,
            )
    return module


def _parse_body(text: str, position: int) -> tuple[list[str], int]:
    statements: list[str] = []
    depth = 1
    while match := _STATEMENT.match(text, position):
        statement, position = match[1], match.end()
        if statement == "{":
            depth += 1
        elif statement == "}":
            depth -= 1
            if depth == 0:
                return statements, position
        statements.append(statement)
    raise UnsupportedPtxError("the text ends inside a function")


def _parse_parameters(text: str | None) -> list[Declaration]:
    return [parse_declaration(part) for part in (text or "").split(",") if part.strip()]


def _parse_attributes(text: str) -> dict[str, tuple[int, ...]]:
    attributes = {}
    for name, numbers in re.findall(r"\.(\w+)([\d\s,]*)", text):
        if name not in _ATTRIBUTES:
            raise UnsupportedPtxError(f"the directive .{name} is not emulated")
        attributes[name] = tuple(int(number) for number in re.findall(r"\d+", numbers))
    return attributes


def parse_declaration(text: str) -> Declaration:
    match = _DECLARATION.fullmatch(text.strip())
    if match is None:
        raise UnsupportedPtxError(f"{quoted(text)} is not a declaration")
    # What follows .ptr describes the memory pointed at, and only informs the optimizer.
    words = dict(re.findall(r"\.(\w+)\s*(\d*)", match["words"].partition(".ptr")[0]))
    spaces = words.keys() & {"param", "local", "shared", "global", "const"}
    types = words.keys() & TYPE_BITS.keys() - {"pred"}
    others = words.keys() - spaces - types - {"align", "extern", "visible", "weak"}
    if len(spaces) != 1 or len(types) != 1 or others:
        raise UnsupportedPtxError(f"the declaration {quoted(text)} is not emulated")
    element = types.pop()
    width = TYPE_BITS[element] // 8
    values = re.findall(r"[^\s,{}]+", match["values"] or "")
    initial = b"".join(literal_bits(value, element).to_bytes(width, "little") for value in values)
    extents = [int(extent or len(values)) for extent in re.findall(r"\[\s*(\d*)", match["extents"])]
    size = width * math.prod(extents)
    alignment = int(words.get("align") or width)
    return Declaration(match["name"], spaces.pop(), size, alignment, "extern" in words, initial[:size])


def split_operands(text: str) -> list[str]:
    return _OPERAND.findall("".join(text.split()))


def elements(operand: str) -> list[str]:
    """The parts of a vector `{a,b}` or a list `(a,b)`; any other operand is its own only part."""
    return [part for part in operand[1:-1].split(",") if part] if operand[0] in "{(" else [operand]


def integer(text: str) -> int:
    digits = text.removesuffix("U")
    try:
        return int(digits, 8 if re.fullmatch(r"-?0\d+", digits) else 0)
    except ValueError:
        raise UnsupportedPtxError(f"{text} is not declared, or not emulated") from None


@functools.lru_cache(maxsize=4096)
def literal_bits(text: str, type_name: str) -> int:
    """The bits of a literal when it is used as `type_name`."""
    bits = TYPE_BITS[type_name]
    if exact := re.fullmatch(r"0[fF]([0-9a-fA-F]{8})|0[dD]([0-9a-fA-F]{16})", text):
        raw = bytes.fromhex(text[2:])
        if 8 * len(raw) == bits:
            return int(text[2:], 16)
        (value,) = struct.unpack(">f" if exact[1] else ">d", raw)
    elif re.fullmatch(r"-?\d+(\.\d*([eE][-+]?\d+)?|[eE][-+]?\d+)", text):
        value = float(text)
    elif type_name in ("f32", "f64"):
        value = integer(text)
    else:
        return integer(text) % (1 << bits)
    if bits < 32:
        raise UnsupportedPtxError(f"{text} is not a value of type .{type_name}")
    return int.from_bytes(struct.pack(">f" if bits == 32 else ">d", value))
