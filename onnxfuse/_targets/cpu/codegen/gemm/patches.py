"""A convolution that packs each input pixel once for all the taps along a line, and not once for each tap.

A task's rows are then part of one line of the output. The microkernel reads each tap from the patch of the
input under them, at an offset.
"""

from collections.abc import Mapping
from dataclasses import replace

from onnx_ir import DataType

from onnxfuse._codegen.generator import TensorLayout
from onnxfuse._codegen.text import braced
from onnxfuse._ir.tensor import Tensor
from onnxfuse._lowering.kernel_ir.gemm import GemmKernel
from onnxfuse._lowering.kernel_ir.kernels import extent_of
from onnxfuse._symbolic.expression import Variable, evaluate
from onnxfuse._targets.cpu.arch import MAX_KC, CpuArch
from onnxfuse._targets.cpu.codegen.builder import KernelBuilder
from onnxfuse._targets.cpu.codegen.emitter import Frame
from onnxfuse._targets.cpu.codegen.gemm.packing import pack_dense, prefers_axes
from onnxfuse._targets.cpu.codegen.gemm.template import GemmTemplate
from onnxfuse._targets.cpu.codegen.sliding import Slide, slide_of

_MAX_SEGMENT = 256  # adjacent taps are one segment up to this length
_MAX_SPAN = 2**12  # past which a patch is mostly pixels that no row reads


class PatchTemplate(GemmTemplate):
    def __init__(
        self, kernel: GemmKernel, layouts: Mapping[Tensor, TensorLayout], arch: CpuArch, slide: Slide
    ) -> None:
        super().__init__(replace(kernel, batch=kernel.batch + kernel.m[:-1], m=kernel.m[-1:]), layouts, arch)
        self._slide = slide
        tap = kernel.k.index(slide.tap)
        self._line_axes, self._channel_axes = kernel.k[:tap], kernel.k[tap + 1 :]
        self._lines, self._channels = (
            evaluate(extent_of(x), {}) for x in (self._line_axes, self._channel_axes)
        )

    @classmethod
    def of(
        cls, kernel: GemmKernel, layouts: Mapping[Tensor, TensorLayout], arch: CpuArch
    ) -> "PatchTemplate | None":
        if kernel.kind != "conv" or kernel.acc_dtype != DataType.FLOAT or not kernel.m:
            return None
        slide = slide_of(kernel.a, kernel.m[-1], kernel.k[-2:])
        if slide is None or slide.span > _MAX_SPAN or not isinstance(extent_of(kernel.k), int):
            return None
        self = cls(kernel, layouts, arch, slide)
        # Planar channels are better transposed, a tap at a time.
        is_planar = prefers_axes(self.builder(), Frame(), kernel.a, DataType.FLOAT, kernel.m, kernel.k)
        fits = self._channels % self._k_pack == 0 and self._words <= MAX_KC
        return self if self._is_all_packed and not is_planar and fits else None

    @property
    def _words(self) -> int:
        """Of one pixel."""
        return self._channels // self._k_pack

    @property
    def _taps_per_segment(self) -> int:
        taps = self._slide.taps
        return taps if self._slide.dilation == 1 and taps * self._words <= _MAX_SEGMENT else 1

    @property
    def _kc_unit(self) -> int:
        return self._taps_per_segment * self._words

    @property
    def _lda(self) -> int:
        return 0

    @property
    def _packed_a_size(self) -> tuple[int, int]:
        pixel = self._lines * self._words
        return self._slide.stride * pixel, self._slide.span * pixel

    @property
    def _packed_lda(self) -> int:
        return self._slide.stride * self._words

    def _pack_a(self, builder: KernelBuilder, frame: Frame) -> list[str]:
        """The first KC block packs the whole patch, a line for each of the outer taps."""
        slide = self._slide
        pixel, line = (
            Variable("pixel", slide.pixels(slide.position.extent)),
            Variable("tap_line", self._lines),
        )
        frame = slide.at(frame.at(line.expr, self._line_axes), pixel.expr)
        packing = pack_dense(
            builder,
            frame,
            self.kernel.a,
            ((pixel,), "first", "end"),
            self._channel_axes,
            f"packed + tap_line * LINE_PIXELS * {self._words}",
            dtype=self._operand_dtype(self.kernel.dtype),
        )
        return [
            f"const Index first = m0 * {slide.stride}, end = (m1 - 1) * {slide.stride} + {slide.span};",
            f"#define LINE_PIXELS ({builder.setting('mc')} * {slide.stride} + {slide.span})",
            *braced(f"for (Index tap_line = 0; tap_line < {self._lines} && k0 == 0; ++tap_line)", packing),
        ]

    def _adjust_args(self, builder: KernelBuilder, frame: Frame) -> list[str]:
        slide, length = self._slide, self._kc_unit
        tap = f"(k0 / {length * self._k_pack} + segment) * {self._taps_per_segment}"
        pixel = (
            f"tap / {slide.taps} * LINE_PIXELS + tap % {slide.taps} * {slide.dilation} + {slide.first_offset}"
        )
        offsets = [f"const Index tap = {tap};", f"((Index*)scratch)[segment] = ({pixel}) * {self._words};"]
        return [
            f"args->k = {length}, args->segment_count = (k1 - k0) / {length * self._k_pack};",
            "args->segments = (Index*)scratch;",
            *braced("for (Index segment = 0; segment < args->segment_count; ++segment)", offsets),
        ]
