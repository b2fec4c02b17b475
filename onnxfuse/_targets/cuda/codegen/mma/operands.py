"""Hooks that copy a product's operands into their tiles."""

import math
from collections.abc import Iterable, Mapping
from typing import Final

from onnx_ir import DataType

from onnxfuse._codegen.launch import TensorLayout
from onnxfuse._codegen.text import braced
from onnxfuse._ir.dtypes import CODES, FLOAT8S, HALVES
from onnxfuse._ir.scalar import Read, Scalar, unrounded, walk
from onnxfuse._ir.tensor import Tensor
from onnxfuse._lowering.kernel_ir.kernels import loaded
from onnxfuse._support.precision import PLAIN_FP32, keeps_float32
from onnxfuse._symbolic.expression import Dim, Variable, from_terms, is_nonnegative, terms_of, variables_of
from onnxfuse._targets.cuda.arch import GpuArch
from onnxfuse._targets.cuda.codegen.builder import KernelBuilder
from onnxfuse._targets.cuda.codegen.emitter import ExprEmitter
from onnxfuse._targets.cuda.codegen.mma.int4 import dequantized_nibbles
from onnxfuse._targets.cuda.codegen.printer import TYPES

SPLIT_LOOP: Final = "split_mma"


def multiplied_as(dtype: DataType, precision: str, arch: GpuArch) -> DataType:
    """A type that holds every value of `dtype`, where the target's tensor cores do not take that."""
    # float16's also keep more bits of their sums than fp8's do.
    if dtype in FLOAT8S and (keeps_float32(precision) or not arch.has_fp8):
        return DataType.FLOAT16
    return DataType.FLOAT if dtype == DataType.BFLOAT16 and arch.is_turing else dtype


def math_for(dtype: DataType, precision: str, arch: GpuArch) -> str:
    if dtype in HALVES:
        return "Half"
    if dtype in CODES:
        return "Codes"
    if dtype != DataType.FLOAT or precision == PLAIN_FP32 or arch.is_turing:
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


def is_copied(operand: Scalar, layouts: Mapping[Tensor, TensorLayout], dtype: DataType) -> bool:
    """Whether it goes from memory to its tile as it is, which needs no registers and no waiting."""
    read = loaded(operand)
    return read is not None and layouts[read.tensor].dtype == dtype


def leading_read(operand: Scalar) -> Read | None:
    """The read that an operand's vectors should line up with."""
    reads = (x for x in walk([operand], lambda x: isinstance(x, Read)) if isinstance(x, Read))
    return max(reads, key=lambda x: (len(x.variables), _weight_of(x.tensor)), default=None)


def _weight_of(tensor: Tensor) -> float:
    return tensor.size if isinstance(tensor.size, int) else math.inf


def computed_piece(
    emitter: ExprEmitter,
    operand: Scalar,
    dtype: DataType,
    limits: Iterable[Dim],
    to_tf32: bool,
    unless: str = "",
) -> list[str]:
    """Defines `piece`: the block's lanes of `operand`, or zeros where one of `limits` is negative.

    Where `unless` holds, none is.
    """
    # First, so that what the test needs is defined outside the branch.
    inside, outside = emitter.condition(limits), emitter.lines()
    operand = unrounded(operand, dtype)
    value = (
        f"narrow<{TYPES[dtype]}>({dequantized_nibbles(emitter, operand, dtype) or emitter.value(operand)})"
    )
    emitter.for_each_lane(f"piece[{emitter.lane}] = {f'to_tf32({value})' if to_tf32 else value};")
    computing = emitter.lines()[len(outside) :]
    if inside != "true":
        computing = braced(f"if ({unless and unless + ' || '}{inside})", computing)
    return [*outside, f"Pack<{TYPES[dtype]}, {emitter.width}> piece = {{}};", *computing]


def copy_piece(
    builder: KernelBuilder,
    emitter: ExprEmitter,
    operand: Scalar,
    dtype: DataType,
    limits: Iterable[Dim],
    hoisted: Hoisted | None = None,
    to_tf32: bool = False,
) -> list[str]:
    """Puts the block's lanes of `operand` at `to`, or zeros where one of `limits` is negative.

    `to_tf32` is for an operand that is computed.
    """
    if not is_copied(operand, builder.layouts, dtype):
        storing = f"shared_at<Pack<{TYPES[dtype]}, {emitter.width}>>(to) = piece;"
        return [*computed_piece(emitter, operand, dtype, limits, to_tf32), storing]
    read = loaded(operand)
    assert read is not None
    offset, guard = emitter.offset(read.tensor, read.index), list(map(emitter.placed, read.guard))
    fixed, moving = hoisted.split(offset) if hoisted else (0, offset)
    address = f"{builder.input(read.tensor)} + ({emitter.index(moving)})"
    address = address if fixed == 0 else f"advanced({address}, {emitter.index(fixed)})"

    def tests(conditions: Iterable[Dim]) -> str:
        open_ones = (x for x in conditions if not is_nonnegative(x))
        return emitter.tests(sum(hoisted.split(x)) if hoisted else x for x in open_ones)

    if read is operand:
        copy = f"copy_async<{emitter.width}>(to, {address}, {tests([*guard, *limits])});"
    else:
        fill = f"narrow<{TYPES[dtype]}>({emitter.value(operand.arguments[2])})"
        copy = f"copy_or_fill<{emitter.width}>(to, {address}, {tests(limits)}, {tests(guard)}, {fill});"
    return [*emitter.lines(), copy]
