"""Emits the copies of operands from global memory to shared-memory tiles."""

import math
from collections.abc import Iterable, Mapping

from onnx_ir import DataType

from onnxfuse._codegen.generator import TensorLayout
from onnxfuse._codegen.text import braced
from onnxfuse._ir.scalar import Read, Scalar, unrounded, walk
from onnxfuse._ir.tensor import Tensor
from onnxfuse._lowering.kernel_ir.kernels import as_plain_load
from onnxfuse._symbolic.expression import Dim, Variable, from_terms, is_nonnegative, terms_of, variables_of
from onnxfuse._targets.cuda.arithmetic import Math
from onnxfuse._targets.cuda.codegen.builder import KernelBuilder
from onnxfuse._targets.cuda.codegen.emitter import ExprEmitter
from onnxfuse._targets.cuda.codegen.mma.int4 import dequantized_int4
from onnxfuse._targets.cuda.codegen.printer import TYPES


def math_words(math: Math, dtype: DataType) -> str:
    """For a kernel's description in reports."""
    return {
        Math.HALF: f"{TYPES[dtype]} tensor cores",
        Math.BYTE: f"{TYPES[dtype]} tensor cores",
        Math.TF32: "tf32 tensor cores",
        Math.SPLIT_TF32: "float split for tensor cores",
        Math.SIMT: f"{TYPES[dtype]} arithmetic",
    }[math]


def tile_bytes(lines: int, line_bytes: int) -> int:
    """Mirrors Tile::BYTES."""
    chunks = line_bytes // 16
    return lines * 16 * (2 if chunks <= 2 else 4 if chunks <= 4 else -(-chunks // 8) * 8)


class Hoisted:
    """Collects the index terms of a copy that are invariant in `loop`, as the array `located`."""

    def __init__(self, loop: Variable) -> None:
        self._loop = loop
        self.parts: dict[Dim, Dim] = {}

    def split(self, x: Dim) -> tuple[Dim, Dim]:
        """`x` as its invariant part (an element of `located`, or 0) and the rest."""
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
    """Whether the operand is a plain copy, which cp.async makes without registers or a wait."""
    read = as_plain_load(operand)
    return read is not None and layouts[read.tensor].dtype == dtype


def leading_read(operand: Scalar) -> Read | None:
    """The operand's main read, which decides the direction and the width of its vectors."""
    reads = (x for x in walk([operand], lambda x: isinstance(x, Read)) if isinstance(x, Read))
    return max(reads, key=lambda x: (len(x.variables), _size_rank(x.tensor)), default=None)


def _size_rank(tensor: Tensor) -> float:
    return tensor.size if isinstance(tensor.size, int) else math.inf


def computed_vector(
    emitter: ExprEmitter,
    operand: Scalar,
    dtype: DataType,
    limits: Iterable[Dim],
    to_tf32: bool,
    unless: str = "",
) -> list[str]:
    """Defines `vector`: the emitter's lanes of `operand`, or zeros where one of `limits` is negative.

    `unless` is a run-time condition under which the limits need no test.
    """
    # First, so that what the test needs is defined outside the branch.
    inside, outside = emitter.condition(limits), emitter.lines()
    operand = unrounded(operand, dtype)
    value = f"narrow<{TYPES[dtype]}>({dequantized_int4(emitter, operand, dtype) or emitter.value(operand)})"
    emitter.for_each_lane(f"vector[{emitter.lane}] = {f'to_tf32({value})' if to_tf32 else value};")
    computing = emitter.lines()[len(outside) :]
    if inside != "true":
        computing = braced(f"if ({unless and unless + ' || '}{inside})", computing)
    return [*outside, f"Pack<{TYPES[dtype]}, {emitter.width}> vector = {{}};", *computing]


def copy_vector(
    builder: KernelBuilder,
    emitter: ExprEmitter,
    operand: Scalar,
    dtype: DataType,
    limits: Iterable[Dim],
    hoisted: Hoisted | None = None,
    to_tf32: bool = False,
) -> list[str]:
    """Stores the emitter's lanes of `operand` at `to`, or zeros where one of `limits` is negative.

    `to_tf32` rounds an operand that is computed rather than copied.
    """
    if not is_copied(operand, builder.layouts, dtype):
        storing = f"shared_at<Pack<{TYPES[dtype]}, {emitter.width}>>(to) = vector;"
        return [*computed_vector(emitter, operand, dtype, limits, to_tf32), storing]
    read = as_plain_load(operand)
    assert read is not None
    offset, guard = emitter.offset(read.tensor, read.index), list(map(emitter.placed, read.guard))
    fixed, moving = hoisted.split(offset) if hoisted else (0, offset)
    address = f"{builder.input(read.tensor)} + ({emitter.index(moving)})"
    address = address if fixed == 0 else f"pointer_add({address}, {emitter.index(fixed)})"

    def checks(conditions: Iterable[Dim]) -> str:
        open_ones = (x for x in conditions if not is_nonnegative(x))
        return emitter.bounds_checks(sum(hoisted.split(x)) if hoisted else x for x in open_ones)

    if read is operand:
        copy = f"copy_async<{emitter.width}>(to, {address}, {checks([*guard, *limits])});"
    else:
        fill = f"narrow<{TYPES[dtype]}>({emitter.value(operand.arguments[2])})"
        copy = f"copy_or_fill<{emitter.width}>(to, {address}, {checks(limits)}, {checks(guard)}, {fill});"
    return [*emitter.lines(), copy]
