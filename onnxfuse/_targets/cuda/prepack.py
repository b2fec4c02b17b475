"""Prepack a GEMM's constant operands for the GPU: K-major, zero-padded rows in the type of the MMA."""

from dataclasses import replace

from onnx_ir import DataType

from onnxfuse._codegen.generator import TensorLayout
from onnxfuse._codegen.prepack import Packer, StridedForm, static, strided_form, unpack_int4
from onnxfuse._codegen.weights import Weight
from onnxfuse._ir.dtypes import INT4S, QUANTIZED_TYPES, byte_size
from onnxfuse._ir.scalar import Read, Scalar, read, walk, with_reads
from onnxfuse._ir.tensor import Tensor
from onnxfuse._lowering.kernel_ir.gemm import INTERLEAVED_COLUMNS, GemmKernel
from onnxfuse._lowering.kernel_ir.kernels import Axes, extent_of, flat_index
from onnxfuse._support.precision import keeps_float32
from onnxfuse._symbolic.expression import Dim, variables_of
from onnxfuse._symbolic.indexing import dense_strides
from onnxfuse._targets.cuda.codegen.gemm.gather import SHORT_K
from onnxfuse._targets.cuda.codegen.mma.operands import leading_read
from onnxfuse._targets.cuda.weights import (
    PACKED_ROW_BYTES,
    Concatenated,
    InterleavedRows,
    PackedInt4,
    RowSums,
    Transposed,
)

_MIN_SCALE_BLOCK = 8  # a shorter k block is not a scale's, but sub-byte values that share a byte
_FEW_CHANNELS = 8  # fewer do not fill a vector of a half type


class CudaPacker(Packer):
    def pack(self, kernel: GemmKernel) -> GemmKernel:
        kernel = replace(kernel, k=self._k_order(kernel))
        kernel = replace(kernel, a=self._pack_operand(kernel, kernel.a, kernel.m, kernel.dtype))
        if not kernel.is_single and (fused := self._fuse_b(kernel)):
            return self._with_b_sums(replace(kernel, fused_b=fused))
        parts = (
            replace(
                part,
                b_operands=tuple(
                    self._pack_operand(kernel, b, part.n, kernel.b_dtype) for b in part.b_operands
                ),
            )
            for part in kernel.parts
        )
        return self._with_b_sums(replace(kernel, parts=tuple(parts)))

    def _k_order(self, kernel: GemmKernel) -> Axes:
        """A convolution's K has the channels innermost, but for a channels-first image with few of them.

        There it follows the image, so that neighbouring taps share a load.
        """
        image, k = leading_read(kernel.a), extent_of(kernel.k)
        if kernel.kind != "conv" or image is None or len(kernel.k) < 2 or not isinstance(k, int):
            return kernel.k
        layout, (*_, tap, channel) = self._layouts.get(image.tensor), kernel.k
        taps, channels = static([tap.extent, channel.extent])
        is_row_major = layout is None or layout.strides[-1] == 1
        is_channels_first = is_row_major and variables_of(image.index[-1]) & {tap, channel} == {tap}
        if is_channels_first and channels < _FEW_CHANNELS and (k <= SHORT_K or taps % 2 == 0):
            return channel, *kernel.k[:-1]
        return kernel.k

    def _pack_operand(self, kernel: GemmKernel, operand: Scalar, m_or_n: Axes, dtype: DataType) -> Scalar:
        """An operand with a prologue keeps it, and has only its quantized values and block scales packed."""

        def pack_load(load: Read) -> Scalar:
            outer = tuple(axis for axis in kernel.batch + m_or_n if axis in load.variables)
            form = self._padded_form(kernel, load, outer, dtype if load is operand else None)
            if form is None or not (
                load is operand or form.k_block > 1 or (form.k_block and load.tensor.dtype in QUANTIZED_TYPES)
            ):
                return load
            return self._packed_load(kernel, form, form.rows, outer)

        return with_reads(operand, pack_load)

    def _fuse_b(self, kernel: GemmKernel) -> Scalar | None:
        """All B operands concatenated along N, if they are the same expression over different constants."""
        operands = [
            (b, part, start + slot * INTERLEAVED_COLUMNS)
            for part, start in zip(kernel.parts, static(kernel.starts), strict=True)
            for slot, b in enumerate(part.b_operands)
        ]
        batch = tuple(axis for axis in kernel.batch if any(axis in b.variables for b, *_ in operands))
        loads = [[x for x in walk([b], _is_read) if isinstance(x, Read)] for b, *_ in operands]
        if len(set(map(len, loads))) > 1:
            return None
        fused_loads = []
        for corresponding in zip(*loads, strict=True):
            forms, members = [], []
            for load, (b, part, start) in zip(corresponding, operands, strict=True):
                form = self._padded_form(kernel, load, batch + part.n, kernel.b_dtype if load is b else None)
                if form is None:
                    return None
                forms.append(form)
                members.append(InterleavedRows(rows=form.rows, start=start, interleave=part.interleave))
            if len({(x.k_block, x.rows.dtype) for x in forms}) > 1:
                return None
            matrices, n = static([extent_of(batch), extent_of(kernel.n)])
            weight = Concatenated(members=tuple(members), batch=matrices, count=n)
            fused_loads.append(self._packed_load(kernel, forms[0], weight, batch + kernel.n))
        fused, *others = (
            with_reads(b, dict(zip(own, fused_loads, strict=True)).__getitem__)
            for own, (b, *_) in zip(loads, operands, strict=True)
        )
        is_same = all(x is fused for x in others) and fused.variables <= {*batch, *kernel.n, *kernel.k}
        return fused if is_same else None

    def _with_b_sums(self, kernel: GemmKernel) -> GemmKernel:
        """Precomputes the sums of B over K, which A's zero point multiplies."""
        b = kernel.b
        if kernel.a_zero is None or not isinstance(b, Read) or not self._is_packed(b.tensor):
            return kernel
        *shape, pitch = static(b.tensor.shape)
        weight = RowSums(values=self._weights[b.tensor], dtype=kernel.b_dtype, pitch=pitch)
        sums = self._dense(weight, DataType.INT32, tuple(shape), packed=False)
        return replace(kernel, b_sums=read(sums, b.index[:-1]))

    def _is_packed(self, tensor: Tensor) -> bool:
        return tensor in self._layouts and self._layouts[tensor].packed

    def _padded_form(
        self, kernel: GemmKernel, load: Read, outer: Axes, operand_dtype: DataType | None
    ) -> StridedForm | None:
        """The strided form, padded unless it holds scales, and rounded if it is a TF32 operand."""
        if (form := strided_form(kernel, load, outer, operand_dtype)) is None:
            return None
        pitch = form.rows.row_length
        if not _holds_scales(form):
            pitch += -pitch % (PACKED_ROW_BYTES // byte_size(form.rows.dtype))
        tf32 = operand_dtype == DataType.FLOAT and not keeps_float32(kernel.precision)
        return form._replace(rows=replace(form.rows, pitch=pitch, tf32=tf32))

    def _packed_load(self, kernel: GemmKernel, form: StridedForm, weight: Weight, outer: Axes) -> Scalar:
        """A load from `weight`, which has a row like those of `form` for each point of `outer`."""
        dtype, pitch, k = form.rows.dtype, form.rows.pitch, flat_index(kernel.k)
        shape, index = [axis.extent for axis in outer], [axis.expr for axis in outer]
        if _holds_scales(form):
            # N-major, since adjacent columns are loaded together and each needs just one of its scales.
            tensor = self._dense(Transposed(rows=weight, length=pitch), dtype, (pitch, *shape), packed=False)
            return read(tensor, (k // form.k_block if form.k_block else 0, *index))
        if dtype not in INT4S or form.k_block > 1:
            return read(self._dense(weight, dtype, (*shape, pitch), packed=True), (*index, k // form.k_block))
        tensor = self._dense(PackedInt4(weight), DataType.UINT8, (*shape, pitch // 2), packed=True)
        return unpack_int4(read(tensor, (*index, k // 2)), k % 2, dtype)

    def _dense(self, weight: Weight, dtype: DataType, shape: tuple[Dim, ...], packed: bool) -> Tensor:
        layout = TensorLayout(dtype=dtype, strides=dense_strides(shape), packed=packed)
        return self._register(weight, layout, shape)


def _holds_scales(form: StridedForm) -> bool:
    return not 0 < form.k_block < _MIN_SCALE_BLOCK


def _is_read(x: Scalar) -> bool:
    return isinstance(x, Read)
