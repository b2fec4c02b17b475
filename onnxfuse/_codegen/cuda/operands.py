"""Hooks that copy a product's operands into their tiles."""

from collections.abc import Iterable

from onnx_ir import DataType

from onnxfuse._codegen.cuda.block import Block
from onnxfuse._codegen.cuda.source import Source
from onnxfuse._codegen.cuda.spelling import TYPES
from onnxfuse._ops.dtypes import HALVES
from onnxfuse._ops.scalar import Read, Scalar
from onnxfuse._symbolic.expression import Dim, Variable, from_terms, is_nonnegative, terms_of, variables_of


def math_for(dtype: DataType, precision: str) -> str:
    if dtype in HALVES:
        return "Half"
    return "Tf32" if dtype == DataType.FLOAT and precision == "tf32" else "Exact"


def math_words(math: str, dtype: DataType) -> str:
    return {
        "Half": f"{TYPES[dtype]} tensor cores",
        "Tf32": "tf32 tensor cores",
        "Exact": f"{TYPES[dtype]} arithmetic",
    }[math]


def tile_bytes(lines: int, line_bytes: int) -> int:
    """Mirrors Tile::BYTES."""
    chunks = line_bytes // 16
    return lines * 16 * (2 if chunks <= 2 else 4 if chunks <= 4 else -(-chunks // 8) * 8)


class Hoisted:
    """The parts of a copy's indices that `loop` does not change, as the array `located`."""

    def __init__(self, loop: Variable) -> None:
        self._loop = loop
        self.parts: dict[Dim, Dim] = {}

    def split(self, x: Dim) -> tuple[Dim, Dim]:
        """`x` as an element of `located`, if any part is worth keeping, and the rest."""
        fixed = from_terms(
            term
            for term in terms_of(x)
            if (used := variables_of(from_terms([term]))) and self._loop not in used
        )
        if fixed == 0:
            return 0, x
        # Both bounds of a padded axis test the same value.
        sign = -1 if -fixed in self.parts else 1
        element = self.parts.setdefault(fixed * sign, Variable(f"located[{len(self.parts)}]", 0).expr)
        return element * sign, x - fixed


def copy_piece(
    source: Source,
    block: Block,
    operand: Scalar,
    dtype: DataType,
    limits: Iterable[Dim],
    hoisted: Hoisted | None = None,
) -> list[str]:
    """Copies the block's lanes of `operand` to `to`, or zeros where one of `limits` is negative."""
    element = TYPES[dtype]
    if not isinstance(operand, Read):
        # A constant or a list of sizes. It reads no memory, so it may be evaluated anywhere.
        value, inside = block.value(operand), block.condition(limits)
        return [*block.lines(), f"shared_at<{element}>(to) = narrow<{element}>({inside} ? {value} : 0);"]
    offset = block.offset(operand.tensor, operand.index)
    conditions = [x for x in (*map(block.placed, operand.guard), *limits) if not is_nonnegative(x)]
    fixed, moving = hoisted.split(offset) if hoisted else (0, offset)
    address = f"{source.input(operand.tensor)} + ({block.index(moving)})"
    address = address if fixed == 0 else f"advanced({address}, {block.index(fixed)})"
    inside = block.tests(sum(hoisted.split(x)) if hoisted else x for x in conditions)
    return [*block.lines(), f"copy_async<{block.width}>(to, {address}, {inside});"]
