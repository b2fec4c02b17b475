"""Weight prepacking, the part that all targets share: recover a constant GEMM operand's strided form."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir
from onnx_ir import DataType

from onnxfuse._codegen.generator import TensorLayout
from onnxfuse._codegen.weights import Rows, Weight
from onnxfuse._ir.dtypes import INT4S
from onnxfuse._ir.scalar import Read, Scalar, bit_field, cast
from onnxfuse._ir.tensor import Placeholder, Tensor
from onnxfuse._lowering.kernel_ir.gemm import GemmKernel
from onnxfuse._lowering.kernel_ir.kernels import Axes, extent_of, flat_index
from onnxfuse._symbolic.expression import Atom, Dim, Quotient, evaluate, terms_of
from onnxfuse._symbolic.indexing import dense_strides, offset_of


def data_of(tensor: Tensor) -> ir.TensorProtocol | None:
    """The tensor's data, if it is a constant."""
    return tensor.data if isinstance(tensor, Placeholder) else None


def static(sizes: Sequence[Dim]) -> tuple[int, ...]:
    """`sizes` as integers. None of them may be symbolic."""
    return tuple(evaluate(size, {}) for size in sizes)


def unpack_int4(byte: Scalar, nibble: Dim, dtype: DataType) -> Scalar:
    """The low (0) or high (1) nibble of `byte`, sign-extended unless `dtype` is UINT4."""
    bits = bit_field(byte, nibble * 4, 4)
    return bits if dtype == DataType.UINT4 else (cast(bits, DataType.INT8) ^ 8) - 8


class StridedForm(NamedTuple):
    """A constant as K-major rows."""

    rows: Rows
    k_block: int  # consecutive k indices that read one element, as for a block scale; 0 if all of them do


class Packer(ABC):
    """Rewrites a GEMM to read prepacked constants, and registers those in `layouts` and `weights`."""

    def __init__(self, layouts: dict[Tensor, TensorLayout], weights: dict[Tensor, Weight]) -> None:
        self._layouts, self._weights = layouts, weights

    @abstractmethod
    def pack(self, kernel: GemmKernel) -> GemmKernel:
        """An equivalent kernel whose constant operands have the layout that its main loop reads fastest."""

    def _register(self, weight: Weight, layout: TensorLayout, shape: tuple[Dim, ...]) -> Placeholder:
        tensor = Placeholder(layout.dtype, shape)
        self._weights[tensor], self._layouts[tensor] = weight, layout
        return tensor


def strided_form(
    kernel: GemmKernel, load: Read, outer: Axes, operand_dtype: DataType | None = None
) -> StridedForm | None:
    """One unpadded row for each point of `outer`, or None if `load` is no strided view of a constant.

    `operand_dtype` is the type to convert to, and is given only if `load` is a whole operand.
    """
    data, k = data_of(load.tensor), extent_of(kernel.k)
    if data is None or load.guard or not kernel.k or not isinstance(extent_of(outer, kernel.k), int):
        return None
    factors = dict(terms_of(offset_of(load.index, dense_strides(load.tensor.shape))))
    offset = factors.pop((), 0)
    strides = [factors.pop((axis,), 0) for axis in outer + kernel.k]
    k_block, inner = 1, static([axis.extent for axis in kernel.k])
    if operand_dtype is None and not any(strides[len(outer) :]):
        k_block = next((_k_block_of(x, kernel) for x in factors), 0)
        inner = static([(k + k_block - 1) // k_block if k_block else 1])
        strides[len(outer) :] = [factors.pop(next(iter(factors))) if k_block else 0]
    if factors:
        return None
    rows = Rows(
        data=data,
        identity=id(data),
        dtype=operand_dtype if operand_dtype and load.tensor.dtype not in INT4S else load.tensor.dtype,
        shape=(*static([axis.extent for axis in outer]), *inner),
        strides=tuple(strides),
        offset=offset,
        row_length=math.prod(inner),
        pitch=math.prod(inner),
    )
    return StridedForm(rows=rows, k_block=k_block)


def _k_block_of(monomial: tuple[Atom, ...], kernel: GemmKernel) -> int:
    """n, if `monomial` is the k index divided by n. Otherwise 0."""
    match monomial:
        case (Quotient(divisor=int(block)) as quotient,) if quotient.numerator == flat_index(kernel.k):
            return block
    return 0
