"""Hooks that copy a product's operands into their tiles."""

import math
from collections.abc import Iterable, Mapping
from typing import Final

from onnx_ir import DataType

from onnxfuse._codegen.launch import Storage
from onnxfuse._codegen.text import braced
from onnxfuse._ir.dtypes import CODES, FLOAT8S, HALVES
from onnxfuse._ir.scalar import Read, Scalar, unrounded, walk
from onnxfuse._ir.tensor import Tensor
from onnxfuse._lowering.kernel_ir.kernels import loaded
from onnxfuse._support.precision import PLAIN_FP32, keeps_float32
from onnxfuse._symbolic.expression import Dim, Variable, from_terms, is_nonnegative, terms_of, variables_of
from onnxfuse._targets.cuda.arch import Target
from onnxfuse._targets.cuda.codegen.builder import Source
from onnxfuse._targets.cuda.codegen.emitter import Block
from onnxfuse._targets.cuda.codegen.mma.int4 import dequantized_nibbles
from onnxfuse._targets.cuda.codegen.printer import TYPES

SPLIT_LOOP: Final = "split_mma"


def multiplied_as(dtype: DataType, precision: str, target: Target) -> DataType:
    """A type that holds every value of `dtype`, where the target's tensor cores do not take that."""
    # float16's also keep more bits of their sums than fp8's do.
    if dtype in FLOAT8S and (keeps_float32(precision) or not target.has_fp8):
        return DataType.FLOAT16
    return DataType.FLOAT if dtype == DataType.BFLOAT16 and target.is_turing else dtype


def math_for(dtype: DataType, precision: str, target: Target) -> str:
    if dtype in HALVES:
        return "Half"
    if dtype in CODES:
        return "Codes"
    if dtype != DataType.FLOAT or precision == PLAIN_FP32 or target.is_turing:
        return "Exact"
    return "Split" if precision == "fp32" else "Tf32"


def math_in_loop(math: str, loop: str) -> str:
    """Operands that may be split are so only in that loop. The others multiply them as they are."""
    return "Exact" if math == "Split" and loop != SPLIT_LOOP else math


def math_words(math: str, dtype: DataType) -> str:
    return {
        "Half": f"{TYPES[dtype]} tensor cores",
        "Codes": f"{TYPES[dtype]} tensor cores",
        "Tf32": "tf32 tensor cores",
        "Split": "float split for tensor cores",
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


def is_copied(operand: Scalar, storage: Mapping[Tensor, Storage], dtype: DataType) -> bool:
    """Whether it goes from memory to its tile as it is, which needs no registers and no waiting."""
    read = loaded(operand)
    return read is not None and storage[read.tensor].dtype == dtype


def leading_read(operand: Scalar) -> Read | None:
    """The read that an operand's vectors should line up with."""
    reads = (x for x in walk([operand], lambda x: isinstance(x, Read)) if isinstance(x, Read))
    return max(reads, key=lambda x: (len(x.variables), _weight_of(x.tensor)), default=None)


def _weight_of(tensor: Tensor) -> float:
    return tensor.size if isinstance(tensor.size, int) else math.inf


def computed_piece(
    block: Block, operand: Scalar, dtype: DataType, limits: Iterable[Dim], to_tf32: bool, unless: str = ""
) -> list[str]:
    """Defines `piece`: the block's lanes of `operand`, or zeros where one of `limits` is negative.

    Where `unless` holds, none is.
    """
    # First, so that what the test needs is defined outside the branch.
    inside, outside = block.condition(limits), block.lines()
    operand = unrounded(operand, dtype)
    value = f"narrow<{TYPES[dtype]}>({dequantized_nibbles(block, operand, dtype) or block.value(operand)})"
    block.for_each_lane(f"piece[{block.lane}] = {f'to_tf32({value})' if to_tf32 else value};")
    computing = block.lines()[len(outside) :]
    if inside != "true":
        computing = braced(f"if ({unless and unless + ' || '}{inside})", computing)
    return [*outside, f"Pack<{TYPES[dtype]}, {block.width}> piece = {{}};", *computing]


def copy_piece(
    source: Source,
    block: Block,
    operand: Scalar,
    dtype: DataType,
    limits: Iterable[Dim],
    hoisted: Hoisted | None = None,
    to_tf32: bool = False,
) -> list[str]:
    """Puts the block's lanes of `operand` at `to`, or zeros where one of `limits` is negative.

    `to_tf32` is for an operand that is computed.
    """
    if not is_copied(operand, source.storage, dtype):
        storing = f"shared_at<Pack<{TYPES[dtype]}, {block.width}>>(to) = piece;"
        return [*computed_piece(block, operand, dtype, limits, to_tf32), storing]
    read = loaded(operand)
    assert read is not None
    offset, guard = block.offset(read.tensor, read.index), list(map(block.placed, read.guard))
    fixed, moving = hoisted.split(offset) if hoisted else (0, offset)
    address = f"{source.input(read.tensor)} + ({block.index(moving)})"
    address = address if fixed == 0 else f"advanced({address}, {block.index(fixed)})"

    def tests(conditions: Iterable[Dim]) -> str:
        open_ones = (x for x in conditions if not is_nonnegative(x))
        return block.tests(sum(hoisted.split(x)) if hoisted else x for x in open_ones)

    if read is operand:
        copy = f"copy_async<{block.width}>(to, {address}, {tests([*guard, *limits])});"
    else:
        fill = f"narrow<{TYPES[dtype]}>({block.value(operand.arguments[2])})"
        copy = f"copy_or_fill<{block.width}>(to, {address}, {tests(limits)}, {tests(guard)}, {fill});"
    return [*block.lines(), copy]
