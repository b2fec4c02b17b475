"""Fills the hooks of Winograd's convolution. Where it cannot be trusted, the plain product does it again."""

from collections.abc import Mapping

from onnx_ir import DataType

from onnxfuse._codegen.launch import Choice, KernelCall, Sizes, TensorLayout
from onnxfuse._ir.scalar import Read, walk
from onnxfuse._ir.tensor import Tensor
from onnxfuse._lowering.kernel_ir.gemm import GemmKernel
from onnxfuse._lowering.kernel_ir.kernels import extent_of
from onnxfuse._symbolic.expression import Variable, evaluate, substitute, variables_of
from onnxfuse._targets.cpu.arch import CpuArch
from onnxfuse._targets.cpu.codegen.builder import Function, KernelBuilder, hook
from onnxfuse._targets.cpu.codegen.emitter import ExprEmitter
from onnxfuse._targets.cpu.codegen.gemm.operands import fill_row
from onnxfuse._targets.cpu.codegen.gemm.template import GemmTemplate
from onnxfuse._targets.cpu.codegen.sweep import step_along
from onnxfuse._targets.cpu.codegen.template import ceil_div

_POINTS, _CHANNEL_UNIT = 16, 16
# With few channels the transforms outweigh the saving. With many, or few patches, the larger weights do.
_FEWEST_CHANNELS, _MOST_WEIGHTS, _FEWEST_PATCHES = 32, 2**17, 24
_MOST_PATCHES, _SHARE_OF_CACHE = 48, 0.45


def suits_winograd(kernel: GemmKernel) -> bool:
    """Whether it is a float32 convolution of 3 x 3 taps at stride 1, of a size that gains."""
    if kernel.dtype != DataType.FLOAT or kernel.batch or not kernel.is_single or len(kernel.m) < 2:
        return False
    if [axis.extent for axis in kernel.k[:-1]] != [3, 3]:
        return False
    channels, columns = kernel.k[-1].extent, extent_of(kernel.n)
    if not isinstance(channels, int) or not isinstance(columns, int) or channels % _CHANNEL_UNIT:
        return False
    scalars = list(walk([kernel.a]))
    slides = all(
        substitute(x, {place: place.expr + 1}) == substitute(x, {tap: tap.expr + 1})
        for place, tap in zip(kernel.m[-2:], kernel.k, strict=False)
        for scalar in scalars
        for x in scalar.indices
    )
    gains = min(channels, columns) >= _FEWEST_CHANNELS and channels * columns <= _MOST_WEIGHTS
    return gains and slides and not any(x.lookups for x in scalars)


class WinogradTemplate(GemmTemplate):
    def calls(self, sizes: Sizes, choice: Choice | None = None) -> list[KernelCall]:
        kernel, tile, threads = self.kernel, self.tile, self.arch.threads
        height, width = (evaluate(axis.extent, sizes) for axis in kernel.m[-2:])
        patches = evaluate(extent_of(kernel.m[:-2]), sizes) * ceil_div(height, 2) * ceil_div(width, 2)
        if patches < _FEWEST_PATCHES or min(height, width) < 4:
            return super().calls(sizes)
        channels, panels = evaluate(kernel.k[-1].extent, sizes), evaluate(self._starts[-1], sizes)
        fitting = int(self.arch.cache_bytes * _SHARE_OF_CACHE) // (4 * _POINTS * (channels + tile.panel // 2))
        most = min(max(fitting, _FEWEST_PATCHES + 1), _MOST_PATCHES)
        down = ceil_div(patches, most)
        block_patches = ceil_div(patches, ceil_div(down, threads) * threads if down >= threads else down)
        down = ceil_div(patches, block_patches)
        block_panels = ceil_div(panels, ceil_div(threads, down))
        tasks = down * ceil_div(panels, block_panels)
        # As winograd.h lays it out.
        floats = (
            _POINTS * (block_patches * (channels + tile.panel) + 2 * self.arch.lanes + channels) + channels
        )
        workspaces = self.workspaces(sizes) | {"trusted": tasks}
        first = self.function("winograd", self._write_winograd).call(
            sizes,
            f"Winograd, blocks of {block_patches} patches x {block_panels * tile.panel}",
            tasks,
            4 * floats,
            workspaces,
            block_patches=block_patches,
            block_panels=block_panels,
        )
        again = self.function("again", self._write_again)
        return [first, self.call_of(again, sizes, workspaces, earlier_tasks=tasks)]

    def _write_again(self, builder: KernelBuilder) -> Function:
        trusted, tasks = builder.workspace("trusted", "u8"), builder.setting("earlier_tasks")
        return self.write(builder, [f"if (!__builtin_memchr({trusted}, 0, {tasks})) return;"])

    def _write_winograd(self, builder: KernelBuilder) -> Function:
        kernel = self.kernel
        assert isinstance(kernel.winograd_b, Read)
        constants = {
            "CHANNELS": kernel.k[-1].extent,
            "PANELS": self._starts[-1],
            "MOST_PATCHES": _MOST_PATCHES,
        }
        place = "Index image, Index y, Index x, Index tap_y, Index tap_x"
        hooks = [
            *(f"#define {name} {value}" for name, value in constants.items()),
            *self.epilogue_hook(builder, self.frame),
            *hook("const f32*", "pixel", f"{place}, f32* to", self._pixel(builder)),
        ]
        sizes = map(builder.extent, (extent_of(kernel.m[:-2]), *(axis.extent for axis in kernel.m[-2:])))
        blocks = map(builder.setting, ("block_patches", "block_panels"))
        arguments = ", ".join([builder.input(kernel.winograd_b.tensor), *sizes, *blocks])
        body = [f"{builder.workspace('trusted', 'u8')}[task] = run_winograd(call, task, {arguments});"]
        return builder.finish(kernel.kind, body, hooks, "gemm/winograd")

    def _pixel(self, builder: KernelBuilder) -> list[str]:
        kernel, left, channels = self.kernel, self.kernel.a, self.kernel.k[-1:]
        frame = self.frame.at(Variable("image", extent_of(kernel.m[:-2])).expr, kernel.m[:-2])
        for name, axis in zip(("y", "x", "tap_y", "tap_x"), kernel.m[-2:] + kernel.k[:2], strict=True):
            frame = frame.at(Variable(name, axis.extent).expr, (axis,))
        is_in_place = (
            isinstance(left, Read)
            and self.layouts[left.tensor].dtype == DataType.FLOAT
            and variables_of(*left.guard).isdisjoint(channels)
            and step_along(builder, frame, left, channels, is_aligned=False) == 1
        )
        if not is_in_place:
            return [
                *fill_row(builder, frame, left, DataType.FLOAT, (channels, "0", "CHANNELS")),
                "return to;",
            ]
        assert isinstance(left, Read)
        emitter = ExprEmitter(builder, frame.at(0, channels))
        start = emitter.address(left)
        found = f"return {emitter.condition(map(emitter.placed, left.guard))} ? {start} : 0;"
        return [*emitter.lines(), found]


def product_template(
    kernel: GemmKernel, layouts: Mapping[Tensor, TensorLayout], arch: CpuArch
) -> GemmTemplate:
    return (WinogradTemplate if kernel.winograd_b else GemmTemplate)(kernel, layouts, arch)
