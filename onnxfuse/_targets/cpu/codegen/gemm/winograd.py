"""Generates the functors of winograd.h. A second launch redoes the convolution directly if a task failed."""

import math
from typing import Any

from onnx_ir import DataType

from onnxfuse._codegen.function import KernelFunction
from onnxfuse._codegen.generator import Schedule
from onnxfuse._codegen.guards import SizeGuards
from onnxfuse._ir.scalar import Read, walk
from onnxfuse._lowering.kernel_ir.gemm import GemmKernel
from onnxfuse._lowering.kernel_ir.kernels import extent_of
from onnxfuse._plan_ir.host_expr import HostExpr, ceil_div, host, maximum, minimum, round_up
from onnxfuse._plan_ir.launches import Variant
from onnxfuse._support.locks import cached_property
from onnxfuse._symbolic.expression import Variable, evaluate, substitute, variables_of
from onnxfuse._targets.cpu.arch import CpuArch
from onnxfuse._targets.cpu.codegen.builder import KernelBuilder, functor
from onnxfuse._targets.cpu.codegen.emitter import ExprEmitter
from onnxfuse._targets.cpu.codegen.gemm.packing import pack_row
from onnxfuse._targets.cpu.codegen.gemm.template import GemmKey, GemmTemplate
from onnxfuse._targets.cpu.codegen.vector_loop import stride_along
from onnxfuse._targets.cpu.cost_model import cost_model_of

_CHANNEL_UNIT = 16
# With few channels the transforms outweigh the saving. With many, or with few tiles, the larger weights do.
_MIN_CHANNELS, _MIN_FILTERS, _MAX_WEIGHTS = 32, 17, 2**17
_MIN_TILES = {2: 24, 4: 12}  # by the outputs along a tile's side
_MAX_TILES, _L2_PERCENT = 48, 45
_TRANSFORM_INSTRUCTIONS = 16  # for each point of each channel and filter, loads and stores included


def suits_winograd(kernel: GemmKernel) -> bool:
    """Whether `kernel` is a float32 3 x 3 convolution at stride 1, of a size at which Winograd is faster."""
    if kernel.dtype != DataType.FLOAT or kernel.batch or not kernel.is_single or len(kernel.m) < 2:
        return False
    if [axis.extent for axis in kernel.k[:-1]] != [3, 3]:
        return False
    channels, filters = kernel.k[-1].extent, extent_of(kernel.n)
    if not isinstance(channels, int) or not isinstance(filters, int) or channels % _CHANNEL_UNIT:
        return False
    scalars = list(walk([kernel.a]))
    is_unit_stride = all(
        substitute(x, {position: position.expr + 1}) == substitute(x, {tap: tap.expr + 1})
        for position, tap in zip(kernel.m[-2:], kernel.k, strict=False)
        for scalar in scalars
        for x in scalar.indices
    )
    is_profitable = channels >= _MIN_CHANNELS and _MIN_FILTERS <= filters <= _MAX_WEIGHTS // channels
    return is_profitable and is_unit_stride and not any(x.lookups for x in scalars)


def outputs_for(kernel: GemmKernel, arch: CpuArch) -> int:
    """Along a tile's side. Four round about ten times as much as two, which only tf32 allows."""
    if kernel.precision != "tf32":
        return 2
    height, width = (axis.extent for axis in kernel.m[-2:])
    if not isinstance(height, int) or not isinstance(width, int):
        return 4
    images, model = extent_of(kernel.m[:-2]), cost_model_of(arch)
    channels, filters = evaluate(kernel.k[-1].extent, {}), evaluate(extent_of(kernel.n), {})

    def nanoseconds(outputs: int) -> float:
        tiles = (
            (images if isinstance(images, int) else 1) * ceil_div(height, outputs) * ceil_div(width, outputs)
        )
        multiplying = 2 * tiles * channels * filters / model.gemm_flops_per_ns
        fetching = 4 * channels * filters / model.memory_bytes_per_ns
        transforming = _TRANSFORM_INSTRUCTIONS * tiles * (channels + filters) / model.instructions_per_ns
        is_used = tiles >= _MIN_TILES[outputs]
        return (outputs + 2) ** 2 * (max(multiplying, fetching) + transforming) if is_used else math.inf

    return min((2, 4), key=nanoseconds)


class WinogradTemplate(GemmTemplate):
    @cached_property
    def _outputs(self) -> int:
        return outputs_for(self.kernel, self.arch)

    def select(self, sizes: SizeGuards, tuned: Schedule[Any] | None = None) -> GemmKey:
        is_large = all(sizes.at_least(axis.extent, 4) for axis in self.kernel.m[-2:])
        return (
            super()
            .select(sizes)
            ._replace(winograd=is_large and sizes.at_least(self._tiles, _MIN_TILES[self._outputs]))
        )

    def generate(self, key: GemmKey) -> Variant:
        if not key.winograd:
            return super().generate(key)
        tiles, nr, threads = self._tiles, self.tile.nr, self.arch.run_threads
        channels, panels = evaluate(self.kernel.k[-1].extent, {}), host(self._starts[-1])
        outputs, points = self._outputs, (self._outputs + 2) ** 2
        fitting = self.arch.cache_share(_L2_PERCENT) // (4 * points * (channels + nr // 2))
        m_blocks = ceil_div(tiles, minimum(maximum(fitting, _MIN_TILES[2] + 1), _MAX_TILES))
        # Once every thread has a block, all get equally many.
        m_blocks = minimum(round_up(m_blocks, threads), m_blocks + m_blocks // threads * threads)
        block_tiles = ceil_div(tiles, m_blocks)
        m_blocks = ceil_div(tiles, block_tiles)
        nc_panels = ceil_div(panels, ceil_div(threads, m_blocks))
        tasks = m_blocks * ceil_div(panels, nc_panels)
        # Must match the scratch layout in winograd.h.
        floats = points * (block_tiles * (channels + nr) + 2 * self.arch.lanes + channels) + channels
        first = self.function("winograd", self._write_winograd).launch(
            ("Winograd, blocks of ", block_tiles, " tiles x ", nc_panels * nr),
            tasks,
            shared_bytes=4 * floats,
            settings={"block_tiles": block_tiles, "nc_panels": nc_panels},
        )
        return self.with_second_try(first, key.blocking, f"Winograd {outputs}x{outputs}")

    @property
    def _tiles(self) -> HostExpr:
        height, width = (ceil_div(host(axis.extent), self._outputs) for axis in self.kernel.m[-2:])
        return host(extent_of(self.kernel.m[:-2])) * height * width

    def _write_winograd(self, builder: KernelBuilder) -> KernelFunction:
        kernel = self.kernel
        assert isinstance(kernel.winograd_b, Read)
        constants = {
            "CHANNELS": kernel.k[-1].extent,
            "OUTPUTS": self._outputs,
            "PANELS": self._starts[-1],
            "MAX_TILES": _MAX_TILES,
        }
        position = "Index image, Index y, Index x, Index tap_y, Index tap_x"
        functors = [
            *(f"#define {name} {value}" for name, value in constants.items()),
            *self.epilogue_functor(builder, self.frame),
            *functor("const f32*", "load_pixel", f"{position}, f32* to", self._load_pixel(builder)),
        ]
        sizes = map(builder.extent, (extent_of(kernel.m[:-2]), *(axis.extent for axis in kernel.m[-2:])))
        blocks = map(builder.setting, ("block_tiles", "nc_panels"))
        arguments = ", ".join([builder.input(kernel.winograd_b.tensor), *sizes, *blocks])
        body = [f"{self._verdict(builder)} = run_winograd(call, task, {arguments});"]
        return builder.finish(kernel.kind, body, functors, "gemm/winograd")

    def _load_pixel(self, builder: KernelBuilder) -> list[str]:
        kernel, a, channels = self.kernel, self.kernel.a, self.kernel.k[-1:]
        frame = self.frame.at(Variable("image", extent_of(kernel.m[:-2])).expr, kernel.m[:-2])
        for name, axis in zip(("y", "x", "tap_y", "tap_x"), kernel.m[-2:] + kernel.k[:2], strict=True):
            frame = frame.at(Variable(name, axis.extent).expr, (axis,))
        is_in_place = (
            isinstance(a, Read)
            and self.layouts[a.tensor].dtype == DataType.FLOAT
            and variables_of(*a.guard).isdisjoint(channels)
            and stride_along(builder, frame, a, channels, is_aligned=False) == 1
        )
        if not is_in_place:
            return [
                *pack_row(builder, frame, a, DataType.FLOAT, (channels, "0", "CHANNELS")),
                "return to;",
            ]
        assert isinstance(a, Read)
        emitter = ExprEmitter(builder, frame.at(0, channels))
        start = emitter.address(a)
        found = f"return {emitter.condition(map(emitter.placed, a.guard))} ? {start} : 0;"
        return [*emitter.lines(), found]
