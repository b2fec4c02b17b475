"""A product's constant operands as panels: a few columns wide, with all their terms one after another."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from onnx_ir import DataType

from onnxfuse._codegen.launch import TensorLayout
from onnxfuse._codegen.prepack import Packer
from onnxfuse._codegen.weights import Rows, Weight
from onnxfuse._ir.dtypes import BYTES, NIBBLES, byte_size
from onnxfuse._ir.scalar import Read, Scalar, bit_field, cast, constant, read, with_reads
from onnxfuse._ir.tensor import Placeholder, Tensor
from onnxfuse._lowering.kernel_ir.gemm import GemmKernel, GemmPart
from onnxfuse._lowering.kernel_ir.kernels import Axes, extent_of, position_in
from onnxfuse._symbolic.expression import evaluate
from onnxfuse._symbolic.indexing import dense_strides
from onnxfuse._targets.generate import PanelForm

_WORD_BYTES = 4
_MASKED = 2.0**-30  # of a filter's largest tap. No tap is that small by chance.


@dataclass(frozen=True)
class Panels(Weight):
    """`rows` has one row for each of the `columns` of each matrix. What is padding is zero."""

    rows: Rows
    columns: int
    width: int
    together: int  # neighbouring terms that lie side by side, or share a byte if they have 4 bits
    flips_sign: bool = False

    @property
    def shape(self) -> tuple[int, int, int, int, int]:
        matrices = math.prod(self.rows.shape) // (self.columns * self.rows.row_length)
        lines, places = (
            -(-self.rows.row_length // self.together),
            1 if self.rows.dtype in NIBBLES else self.together,
        )
        return matrices, -(-self.columns // self.width), lines, self.width, places

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * byte_size(self.rows.dtype)

    def array(self) -> np.ndarray:
        matrices, count, lines, width, _ = self.shape
        terms = self.rows.row_length
        rows = self.rows.view().reshape(matrices, self.columns, terms)
        rows = rows ^ 0x80 if self.flips_sign else rows
        if terms % self.together:
            rows = np.pad(rows, [(0, 0), (0, 0), (0, -terms % self.together)])
        panels = np.zeros((matrices, count, lines, width, self.together), rows.dtype)
        for number in range(count):
            own = rows[:, number * width : (number + 1) * width]
            panels[:, number, :, : own.shape[1]] = own.reshape(matrices, -1, lines, self.together).swapaxes(
                1, 2
            )
        return panels[..., 0] & 15 | panels[..., 1] << 4 if self.rows.dtype in NIBBLES else panels


@dataclass(frozen=True)
class WinogradPanels(Weight):
    """The 3 x 3 taps of each of a convolution's panels, as the 4 x 4 points of F(2 x 2, 3 x 3)."""

    plain: Panels

    @property
    def nbytes(self) -> int:
        return self.plain.nbytes // 9 * 16

    @property
    def would_leak(self) -> bool:
        """Whether a filter masks some of its taps. What they see would reach results through the others."""
        rows = self.plain.rows.view().view(np.float32).reshape(self.plain.columns, 9, -1)
        return bool((np.abs(rows).min(axis=1) < np.abs(rows).max(axis=1) * _MASKED).any())

    def array(self) -> np.ndarray:
        taps = self.plain.array().view(np.float32).reshape(self.plain.shape[1], 3, 3, -1)
        points = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]])
        with np.errstate(all="ignore"):
            return np.einsum("ia,jb,pabc->pijc", points, points, taps).astype(np.float32)


class PanelPacker(Packer):
    """Bytes become unsigned on the left and signed on the right, as processors multiply them."""

    def __init__(
        self,
        layouts: dict[Tensor, TensorLayout],
        weights: dict[Tensor, Weight],
        form_for: Callable[[GemmKernel], PanelForm],
    ) -> None:
        super().__init__(layouts, weights, "fp32")
        self._form_for = form_for

    def packed(self, kernel: GemmKernel) -> GemmKernel:
        kernel = replace(kernel, parts=tuple(self._packed_part(kernel, part) for part in kernel.parts))
        if kernel.dtype not in BYTES:
            return self._with_winograd(kernel) if self._form_for(kernel).also_winograd else kernel
        if kernel.dtype == DataType.INT8:
            left, zero = (_flipped(x, DataType.INT8) for x in (kernel.a, kernel.a_zero))
            kernel = replace(kernel, a=left, a_zero=zero)
        return replace(kernel, dtype=DataType.UINT8, b_quantized_dtype=DataType.INT8)

    def _with_winograd(self, kernel: GemmKernel) -> GemmKernel:
        right = kernel.b
        plain = self._weights.get(right.tensor) if isinstance(right, Read) else None
        if (
            not isinstance(plain, Panels)
            or plain.rows.dtype != DataType.FLOAT
            or plain.shape[2] != extent_of(kernel.k)
        ):
            return kernel
        if (weight := WinogradPanels(plain)).would_leak:
            return kernel
        tensor = Placeholder(DataType.FLOAT, (weight.nbytes // 4,))
        self._weights[tensor], self._layouts[tensor] = weight, TensorLayout(tensor.dtype, (1,))
        return replace(kernel, winograd_b=read(tensor, (0,)))

    def _packed_part(self, kernel: GemmKernel, part: GemmPart) -> GemmPart:
        is_unsigned = kernel.b_dtype == DataType.UINT8
        rights, zeros = [], part.zeros
        for right in part.b_operands:
            if kernel.dtype not in BYTES:
                rights.append(with_reads(right, lambda x: self._panels(kernel, x, part.n, 1) or x))
            elif isinstance(right, Read) and (words := self._panels(kernel, right, part.n, _WORD_BYTES)):
                rights.append(words)
            else:
                rights.append(_flipped(right, DataType.UINT8) if is_unsigned else right)
        if is_unsigned:
            zeros = tuple(_flipped(x, DataType.UINT8) for x in zeros or [None] * len(rights))
        return replace(part, b_operands=tuple(rights), zeros=zeros)

    def _panels(self, kernel: GemmKernel, one: Read, columns: Axes, together: int) -> Scalar | None:
        batch = tuple(axis for axis in kernel.batch if axis in one.variables)
        is_matrix = not any(one.variables.isdisjoint(axes) for axes in (columns, kernel.k))
        form = self._form(kernel, one, batch + columns, None) if is_matrix else None
        dtype, width = one.tensor.dtype, self._form_for(kernel).columns
        if form is None or not form.step or (together > 1 and (form.step > 1 or dtype not in BYTES)):
            return None
        flips_sign, is_halved = together > 1 and dtype == DataType.UINT8, dtype in NIBBLES
        weight = Panels(
            form.rows, evaluate(extent_of(columns), {}), width, 2 if is_halved else together, flips_sign
        )
        tensor = Placeholder(
            DataType.UINT8 if is_halved else DataType.INT8 if flips_sign else dtype, weight.shape
        )
        codes = form.rows.view().view(np.int8) if together > 1 and not flips_sign else None
        reduce_range = codes is not None and codes.min() >= -64 and codes.max() <= 64
        self._weights[tensor] = weight
        # Only these have the terms of one element in each line, as a tile's product needs them.
        is_ready = form.step == 1 and not is_halved
        self._layouts[tensor] = TensorLayout(
            tensor.dtype, dense_strides(tensor.shape), 0, is_ready, bool(reduce_range)
        )
        column, term = position_in(columns), position_in(kernel.k) // form.step
        line, place = term // weight.together, term % weight.together
        index = position_in(batch), column // width, line, column % width
        if not is_halved:
            return read(tensor, (*index, place))
        code = bit_field(read(tensor, (*index, 0)), place * 4, 4)
        return code if dtype == DataType.UINT4 else (cast(code, DataType.INT8) ^ 8) - 8


def _flipped(code: Scalar | None, dtype: DataType) -> Scalar:
    """In the other type of byte, and so 128 more or less. None stands for zero."""
    bits = cast(constant(0, dtype) if code is None else code, DataType.UINT8) ^ 0x80
    return bits if dtype == DataType.INT8 else cast(bits, DataType.INT8)
