"""Prepack a GEMM's constant B operands into panels: NR columns wide, and contiguous along K."""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from onnx_ir import DataType

from onnxfuse._codegen.generator import TensorLayout
from onnxfuse._codegen.prepack import Packer, StridedForm, strided_form, unpack_int4
from onnxfuse._codegen.weights import Rows, Weight
from onnxfuse._ir.dtypes import BYTES, INT4S, byte_size
from onnxfuse._ir.scalar import Read, Scalar, cast, constant, read, with_reads
from onnxfuse._ir.tensor import Tensor
from onnxfuse._lowering.gemm.block_quantized import dequantization_of
from onnxfuse._lowering.kernel_ir.gemm import GemmKernel, GemmPart
from onnxfuse._lowering.kernel_ir.kernels import Axes, extent_of, flat_index
from onnxfuse._symbolic.expression import evaluate
from onnxfuse._symbolic.indexing import dense_strides
from onnxfuse._targets.cpu.arch import CpuArch
from onnxfuse._targets.cpu.codegen.gemm import subnormals
from onnxfuse._targets.cpu.codegen.gemm.int8_blocks import suits_int8_blocks
from onnxfuse._targets.cpu.codegen.gemm.template import multiplies_pairs, tile_of
from onnxfuse._targets.cpu.codegen.gemm.winograd import outputs_for, suits_winograd
from onnxfuse._targets.cpu.exact_halves import exact_half_type

_INT8_K_PACK = 4  # the int8 microkernel takes four k values from each 32-bit word, as VNNI does
_ROWS_AT_ONCE = 64
_MASKED_TAP_RATIO = 2.0**-30  # to a filter's largest tap. No tap is that small by chance.
_FILTER_TRANSFORMS = {
    2: np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]) / 2,
    4: np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24,
}


@dataclass(frozen=True)
class Panels(Weight):
    """B as [batch, N / NR, K / k_pack, NR, k_pack], zero-padded. `rows` has a row for each column of B."""

    rows: Rows
    n: int
    nr: int
    k_pack: int  # consecutive k values that are stored together; two int4 values share a byte
    flips_sign: bool = False  # uint8 is stored as int8
    is_scaled: bool = False  # float32 is stored times subnormals.SCALE
    has_sums: bool = False  # a panel ends with its int8 columns' sums, as one more word of each

    @property
    def shape(self) -> tuple[int, int, int, int, int]:
        k = self.rows.row_length
        batch = math.prod(self.rows.shape) // (self.n * k)
        pack_elements = 1 if self.rows.dtype in INT4S else self.k_pack
        return batch, -(-self.n // self.nr), -(-k // self.k_pack) + self.has_sums, self.nr, pack_elements

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * byte_size(self.rows.dtype)

    def array(self) -> np.ndarray:
        batch, count, packs, nr, _ = self.shape
        k = self.rows.row_length
        rows = self.rows.view().reshape(batch, self.n, k)
        rows = rows ^ 0x80 if self.flips_sign else rows
        rows = rows.view(np.float32) * np.float32(subnormals.SCALE) if self.is_scaled else rows
        if k % self.k_pack:
            rows = np.pad(rows, [(0, 0), (0, 0), (0, -k % self.k_pack)])
        # NumPy is slow on a short last axis, so each pack moves as one word.
        words = (
            np.ascontiguousarray(rows).view(f"u{rows.itemsize * self.k_pack}") if self.k_pack > 1 else rows
        )
        panels = np.zeros((batch, count, packs, nr), words.dtype)
        whole, rest = divmod(self.n, nr)
        length = words.shape[2]
        panels[:, :whole, :length] = words[:, : whole * nr].reshape(batch, whole, nr, length).swapaxes(2, 3)
        panels[:, -1, :length, :rest] = words[:, whole * nr :].swapaxes(1, 2)
        panels = panels[..., None].view(rows.dtype)
        if self.has_sums:
            sums = panels.view(np.int8).sum(axis=2, dtype=np.int32).sum(axis=-1, dtype=np.int32)
            panels.view(np.int32)[:, :, -1, :, 0] = sums
        return panels[..., 0] & 15 | panels[..., 1] << 4 if self.rows.dtype in INT4S else panels


@dataclass(frozen=True)
class WinogradPanels(Weight):
    """The filter transform G g G^T of F(outputs x outputs, 3 x 3), applied to a convolution's panels."""

    direct: Panels
    outputs: int

    @property
    def nbytes(self) -> int:
        return self.direct.nbytes // 9 * (self.outputs + 2) ** 2

    @property
    def has_masked_taps(self) -> bool:
        """Whether a filter masks some taps. The transform would leak their pixels into the result."""
        rows = self.direct.rows.view().view(np.float32).reshape(self.direct.n, 9, -1)
        return bool((np.abs(rows).min(axis=1) < np.abs(rows).max(axis=1) * _MASKED_TAP_RATIO).any())

    def array(self) -> np.ndarray:
        taps = self.direct.array().view(np.float32).reshape(self.direct.shape[1], 3, 3, -1)
        transform = _FILTER_TRANSFORMS[self.outputs]
        with np.errstate(all="ignore"):
            return np.einsum("ia,jb,pabc->pijc", transform, transform, taps).astype(np.float32)


class CpuPacker(Packer):
    """Also rewrites every 8-bit GEMM to uint8 A times int8 B, which is what the instructions multiply."""

    def __init__(
        self, layouts: dict[Tensor, TensorLayout], weights: dict[Tensor, Weight], arch: CpuArch
    ) -> None:
        super().__init__(layouts, weights)
        self._arch = arch
        self._half_type: DataType | None = None

    def pack(self, kernel: GemmKernel) -> GemmKernel:
        if suits_int8_blocks(kernel) and (packed := self._with_packed_codes(kernel)):
            return packed
        self._half_type = self._exact_half_type(kernel)
        kernel = replace(
            kernel, a_block=0, parts=tuple(self._pack_part(kernel, part) for part in kernel.parts)
        )
        if kernel.dtype not in BYTES:
            return self._with_winograd(kernel) if suits_winograd(kernel) else kernel
        if kernel.dtype == DataType.INT8:
            a, zero = (_flip_sign(x, DataType.INT8) for x in (kernel.a, kernel.a_zero))
            kernel = replace(kernel, a=a, a_zero=zero)
        return replace(kernel, dtype=DataType.UINT8, b_quantized_dtype=DataType.INT8)

    def _exact_half_type(self, kernel: GemmKernel) -> DataType | None:
        if kernel.kind == "conv" or kernel.dtype != DataType.FLOAT:
            return None
        operands = ((part, b) for part in kernel.parts for b in part.b_operands)
        forms = [self._form(kernel, b, part.n) if isinstance(b, Read) else None for part, b in operands]
        return exact_half_type([x.rows for x in forms if x]) if all(forms) else None

    def _with_winograd(self, kernel: GemmKernel) -> GemmKernel:
        b = kernel.b
        direct = self._weights.get(b.tensor) if isinstance(b, Read) else None
        if (
            not isinstance(direct, Panels)
            or direct.rows.dtype != DataType.FLOAT
            or direct.shape[2] != extent_of(kernel.k)
        ):
            return kernel
        if (weight := WinogradPanels(direct, outputs_for(kernel, self._arch))).has_masked_taps:
            return kernel
        layout = TensorLayout(dtype=DataType.FLOAT, strides=(1,))
        return replace(kernel, winograd_b=read(self._register(weight, layout, (weight.nbytes // 4,)), (0,)))

    def _with_packed_codes(self, kernel: GemmKernel) -> GemmKernel | None:
        """None unless all the codes are constants."""
        found = [(part, dequantization_of(b)) for part in kernel.parts for b in part.b_operands]
        forms = {x.byte: self._form(kernel, x.byte, part.n) for part, x in found if x}
        if not all(forms.values()):
            return None

        def packed(part: GemmPart, x: Read) -> Scalar:
            if form := forms.get(x):
                return self._panel_load(kernel, x, part.n, form, _INT8_K_PACK)
            parameters = self._form(kernel, x, part.n)
            if parameters is None:
                return x
            half_type = exact_half_type([parameters.rows], least_elements=0)
            return self._panel_load(kernel, x, part.n, parameters, 1, half_type)

        parts = (
            replace(part, b_operands=tuple(with_reads(b, partial(packed, part)) for b in part.b_operands))
            for part in kernel.parts
        )
        return replace(kernel, parts=tuple(parts))

    def _pack_part(self, kernel: GemmKernel, part: GemmPart) -> GemmPart:
        is_unsigned = kernel.b_dtype == DataType.UINT8
        operands, zeros = [], part.zeros
        for b in part.b_operands:
            if multiplies_pairs(kernel) and (packed := self._paired_load(kernel, b, part.n)):
                operands.append(packed)
            elif kernel.dtype not in BYTES:
                operands.append(with_reads(b, lambda x: self._packed_load(kernel, x, part.n, 1) or x))
            elif isinstance(b, Read) and (packed := self._packed_load(kernel, b, part.n, _INT8_K_PACK)):
                operands.append(packed)
            else:
                operands.append(_flip_sign(b, DataType.UINT8) if is_unsigned else b)
        if is_unsigned:
            zeros = tuple(_flip_sign(x, DataType.UINT8) for x in zeros or [None] * len(operands))
        return replace(part, b_operands=tuple(operands), zeros=zeros)

    def _form(self, kernel: GemmKernel, load: Read, n_axes: Axes) -> StridedForm | None:
        """None if `load` is not of a constant matrix."""
        is_matrix = not any(load.variables.isdisjoint(axes) for axes in (n_axes, kernel.k))
        form = strided_form(kernel, load, _batch_of(kernel, load) + n_axes) if is_matrix else None
        return form if form and form.k_block else None

    def _packed_load(self, kernel: GemmKernel, load: Read, n_axes: Axes, k_pack: int) -> Scalar | None:
        form = self._form(kernel, load, n_axes)
        if form is None or (k_pack > 1 and (form.k_block > 1 or load.tensor.dtype not in BYTES)):
            return None
        return self._panel_load(kernel, load, n_axes, form, k_pack)

    def _paired_load(self, kernel: GemmKernel, b: Scalar, n_axes: Axes) -> Scalar | None:
        form = self._form(kernel, b, n_axes) if isinstance(b, Read) else None
        if not isinstance(b, Read) or form is None or form.k_block > 1:
            return None
        return self._panel_load(kernel, b, n_axes, form, 2, DataType.BFLOAT16)

    def _panel_load(
        self,
        kernel: GemmKernel,
        load: Read,
        n_axes: Axes,
        form: StridedForm,
        k_pack: int,
        dtype: DataType | None = None,
    ) -> Scalar:
        """`load`, redirected to panels."""
        dtype, nr = dtype or self._half_type or load.tensor.dtype, tile_of(kernel, self._arch).nr
        is_int8_gemm = k_pack > 1 and kernel.dtype in BYTES
        flips_sign, is_int4 = is_int8_gemm and dtype == DataType.UINT8, dtype in INT4S
        is_operand = any(load in part.b_operands for part in kernel.parts)
        is_whole_filter = kernel.kind == "conv" and dtype == kernel.dtype == DataType.FLOAT and is_operand
        weight = Panels(
            rows=replace(form.rows, dtype=dtype),
            n=evaluate(extent_of(n_axes), {}),
            nr=nr,
            k_pack=2 if is_int4 else k_pack,
            flips_sign=flips_sign,
            is_scaled=is_whole_filter and subnormals.needs_scaling(form.rows),
            has_sums=is_int8_gemm,
        )
        layout = TensorLayout(
            dtype=DataType.UINT8 if is_int4 else DataType.INT8 if flips_sign else dtype,
            strides=dense_strides(weight.shape),
            # The microkernel can read these in place; block scales and int4 need a prologue first.
            packed=form.k_block == 1 and not is_int4,
            reduce_range=is_int8_gemm and not flips_sign and _cannot_saturate(form.rows),
        )
        tensor = self._register(weight, layout, weight.shape)
        n, k = flat_index(n_axes), flat_index(kernel.k) // form.k_block
        index, within_pack = (
            (flat_index(_batch_of(kernel, load)), n // nr, k // weight.k_pack, n % nr),
            k % weight.k_pack,
        )
        if is_int4:
            return unpack_int4(read(tensor, (*index, 0)), within_pack, dtype)
        stored = read(tensor, (*index, within_pack))
        return stored * (1 / subnormals.SCALE) if weight.is_scaled else stored


def _cannot_saturate(rows: Rows) -> bool:
    """Whether no pair of int8 neighbours sums to over 128. Most weights show one in their first rows."""
    codes = rows.view().view(np.int8).reshape(-1, rows.row_length)
    for start in range(0, len(codes), _ROWS_AT_ONCE):
        some = codes[start : start + _ROWS_AT_ONCE]
        if np.abs(np.add(some[:, :-1:2], some[:, 1::2], dtype=np.int16)).max(initial=0) > 128:
            return False
    return True


def _batch_of(kernel: GemmKernel, load: Read) -> Axes:
    return tuple(axis for axis in kernel.batch if axis in load.variables)


def _flip_sign(value: Scalar | None, dtype: DataType) -> Scalar:
    """int8 as uint8 (plus 128), or uint8 as int8 (minus 128). None stands for zero."""
    bits = cast(constant(0, dtype) if value is None else value, DataType.UINT8) ^ 0x80
    return bits if dtype == DataType.INT8 else cast(bits, DataType.INT8)
