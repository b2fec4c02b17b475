"""Give a product's constant operands the form that its main loop reads fastest."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import onnx_ir as ir
from onnx_ir import DataType

from onnxfuse._codegen.launch import PACKED_ROW_BYTES, TensorLayout
from onnxfuse._codegen.weights import (
    Concatenated,
    InterleavedRows,
    PackedInt4,
    Rows,
    RowSums,
    Transposed,
    Weight,
)
from onnxfuse._ir.dtypes import CODES, NIBBLES, byte_size
from onnxfuse._ir.scalar import Read, Scalar, bit_field, cast, read, walk, with_reads
from onnxfuse._ir.tensor import Placeholder, Tensor
from onnxfuse._lowering.kernel_ir.gemm import INTERLEAVED_COLUMNS, GemmKernel
from onnxfuse._lowering.kernel_ir.kernels import Axes, extent_of, position_in
from onnxfuse._support.precision import keeps_float32
from onnxfuse._symbolic.expression import Atom, Dim, Quotient, evaluate, terms_of
from onnxfuse._symbolic.indexing import dense_strides, offset_of

_LEAST_BLOCK = 8  # of terms that share a scale; fewer are codes that share a byte


def data_of(tensor: Tensor) -> ir.TensorProtocol | None:
    return tensor.data if isinstance(tensor, Placeholder) else None


def static(sizes: Sequence[Dim]) -> tuple[int, ...]:
    return tuple(evaluate(size, {}) for size in sizes)


class _Form(NamedTuple):
    rows: Rows
    step: int  # neighbouring terms that share an element; 0 if all do


class Packer:
    """Enters each tensor that it makes in `storage` and `weights`."""

    def __init__(
        self, layouts: dict[Tensor, TensorLayout], weights: dict[Tensor, Weight], precision: str
    ) -> None:
        self._layouts, self._weights, self._precision = layouts, weights, precision

    def packed(self, kernel: GemmKernel) -> GemmKernel:
        kernel = replace(kernel, a=self._alone(kernel, kernel.a, kernel.m, kernel.dtype))
        if not kernel.is_single and (joined := self._joined(kernel)):
            return self._with_sums(replace(kernel, fused_b=joined))
        parts = (
            replace(
                part,
                b_operands=tuple(self._alone(kernel, x, part.n, kernel.b_dtype) for x in part.b_operands),
            )
            for part in kernel.parts
        )
        return self._with_sums(replace(kernel, parts=tuple(parts)))

    def _alone(self, kernel: GemmKernel, operand: Scalar, own: Axes, dtype: DataType) -> Scalar:
        """A computed operand keeps its arithmetic, and has only its codes and their scales packed."""

        def packed_read(one: Read) -> Scalar:
            outer = tuple(axis for axis in kernel.batch + own if axis in one.variables)
            form = self._form(kernel, one, outer, dtype if one is operand else None)
            if form is None or not (
                one is operand or form.step > 1 or (form.step and one.tensor.dtype in CODES)
            ):
                return one
            return self._read(kernel, form, form.rows, outer)

        return with_reads(operand, packed_read)

    def _joined(self, kernel: GemmKernel) -> Scalar | None:
        """The right operands as one, if they are the same arithmetic on constants."""
        places = [
            (right, part, start + turn * INTERLEAVED_COLUMNS)
            for part, start in zip(kernel.parts, static(kernel.starts), strict=True)
            for turn, right in enumerate(part.b_operands)
        ]
        batch = tuple(axis for axis in kernel.batch if any(axis in right.variables for right, *_ in places))
        reads = [[x for x in walk([right], _is_read) if isinstance(x, Read)] for right, *_ in places]
        if len(set(map(len, reads))) > 1:
            return None
        joined = []
        for alike in zip(*reads, strict=True):
            forms, siblings = [], []
            for one, (right, part, start) in zip(alike, places, strict=True):
                form = self._form(kernel, one, batch + part.n, kernel.b_dtype if one is right else None)
                if form is None:
                    return None
                forms.append(form)
                siblings.append(InterleavedRows(form.rows, start, part.interleave))
            if len({(x.step, x.rows.dtype) for x in forms}) > 1:
                return None
            weight = Concatenated(tuple(siblings), *static([extent_of(batch), extent_of(kernel.n)]))
            joined.append(self._read(kernel, forms[0], weight, batch + kernel.n))
        whole, *others = (
            with_reads(right, dict(zip(own, joined, strict=True)).__getitem__)
            for own, (right, *_) in zip(reads, places, strict=True)
        )
        is_one = all(x is whole for x in others) and whole.variables <= {
            *batch,
            *kernel.n,
            *kernel.k,
        }
        return whole if is_one else None

    def _with_sums(self, kernel: GemmKernel) -> GemmKernel:
        right = kernel.b
        if kernel.a_zero is None or not isinstance(right, Read) or not self._is_packed(right.tensor):
            return kernel
        *shape, pitch = static(right.tensor.shape)
        sums = Placeholder(DataType.INT32, tuple(shape))
        self._weights[sums] = RowSums(self._weights[right.tensor], kernel.b_dtype, pitch)
        self._layouts[sums] = TensorLayout(sums.dtype, dense_strides(sums.shape))
        return replace(kernel, b_sums=read(sums, right.index[:-1]))

    def _is_packed(self, tensor: Tensor) -> bool:
        return tensor in self._layouts and self._layouts[tensor].packed

    def _form(
        self, kernel: GemmKernel, one: Read, outer: Axes, multiplied_as: DataType | None
    ) -> _Form | None:
        """A constant as rows, whatever views it was read through. `multiplied_as` is for a whole operand."""
        data, depth = data_of(one.tensor), extent_of(kernel.k)
        if data is None or one.guard or not kernel.k or not isinstance(extent_of(outer, kernel.k), int):
            return None
        factors = dict(terms_of(offset_of(one.index, dense_strides(one.tensor.shape))))
        start, dtype = factors.pop((), 0), one.tensor.dtype if one.tensor.dtype in NIBBLES else multiplied_as
        strides = [factors.pop((axis,), 0) for axis in outer + kernel.k]
        step, inner = 1, static([axis.extent for axis in kernel.k])
        if multiplied_as is None and not any(strides[len(outer) :]):
            step = next((_step_of(x, kernel) for x in factors), 0)
            inner = static([(depth + step - 1) // step if step else 1])
            strides[len(outer) :] = [factors.pop(next(iter(factors))) if step else 0]
        if factors:
            return None
        dtype, terms = dtype or one.tensor.dtype, math.prod(inner)
        pitch = terms + -terms % (PACKED_ROW_BYTES // byte_size(dtype)) if 0 < step < _LEAST_BLOCK else terms
        tf32 = multiplied_as == DataType.FLOAT and not keeps_float32(self._precision)
        shape = *static([axis.extent for axis in outer]), *inner
        return _Form(Rows(data, id(data), dtype, shape, tuple(strides), start, terms, pitch, tf32), step)

    def _read(self, kernel: GemmKernel, form: _Form, weight: Weight, outer: Axes) -> Scalar:
        """`weight` has a row like those of `form` for each place of `outer`."""
        dtype, pitch, term = form.rows.dtype, form.rows.pitch, position_in(kernel.k)
        shape, index = [axis.extent for axis in outer], [axis.expr for axis in outer]
        if not 0 < form.step < _LEAST_BLOCK:
            # Neighbouring columns are read together, and each wants just one of its scales.
            tensor = self._entered(Transposed(weight, pitch), dtype, (pitch, *shape), is_padded=False)
            return read(tensor, (term // form.step if form.step else 0, *index))
        if dtype not in NIBBLES or form.step > 1:
            return read(
                self._entered(weight, dtype, (*shape, pitch), is_padded=True), (*index, term // form.step)
            )
        tensor = self._entered(PackedInt4(weight), DataType.UINT8, (*shape, pitch // 2), is_padded=True)
        code = bit_field(read(tensor, (*index, term // 2)), term % 2 * 4, 4)
        return code if dtype == DataType.UINT4 else (cast(code, DataType.INT8) ^ 8) - 8

    def _entered(
        self, weight: Weight, dtype: DataType, shape: tuple[Dim, ...], is_padded: bool
    ) -> Placeholder:
        tensor = Placeholder(dtype, shape)
        self._weights[tensor] = weight
        self._layouts[tensor] = TensorLayout(dtype, dense_strides(shape), packed=is_padded)
        return tensor


def _is_read(x: Scalar) -> bool:
    return isinstance(x, Read)


def _step_of(monomial: tuple[Atom, ...], kernel: GemmKernel) -> int:
    """n, if `monomial` is the position in the depth divided by n. Otherwise 0."""
    match monomial:
        case (Quotient(divisor=int(step)) as quotient,) if quotient.numerator == position_in(kernel.k):
            return step
    return 0
