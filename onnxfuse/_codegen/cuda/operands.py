"""Hooks that copy a product's operands into their tiles."""

from collections.abc import Iterable

from onnx_ir import DataType

from onnxfuse._codegen.cuda.block import Block
from onnxfuse._codegen.cuda.source import Source
from onnxfuse._codegen.cuda.spelling import TYPES
from onnxfuse._ops.dtypes import HALVES, byte_size
from onnxfuse._ops.scalar import Read, Scalar
from onnxfuse._symbolic.expression import Dim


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


def tile_bytes(lines: int, length: int, dtype: DataType) -> int:
    """Mirrors Tile::BYTES."""
    chunks = length * byte_size(dtype) // 16
    return lines * 16 * (2 if chunks <= 2 else 4 if chunks <= 4 else -(-chunks // 8) * 8)


def copy_piece(
    source: Source, block: Block, operand: Scalar, dtype: DataType, limits: Iterable[Dim]
) -> list[str]:
    """Copies the block's lanes of `operand` to `to`, or zeros where one of `limits` is negative."""
    if isinstance(operand, Read) and block.width * byte_size(dtype) >= 4:
        offset = block.index(block.offset(operand.tensor, operand.index))
        inside = block.condition([*map(block.placed, operand.guard), *limits])
        copy = f"copy_async<{block.width}>(to, {source.input(operand.tensor)} + ({offset}), {inside});"
        return [*block.lines(), copy]
    # Too narrow for an asynchronous copy, or not in memory at all: through a register.
    element = TYPES[dtype]
    inside = Block(source, {})
    test = inside.condition(limits)
    value = block.value(operand)
    return [
        *inside.lines(),
        f"{element} element = {{}};",
        f"if ({test}) {{",
        *(f"  {line}" for line in block.lines()),
        f"  element = narrow<{element}>({value});",
        "}",
        f"shared_at<{element}>(to) = element;",
    ]
