"""The accumulation template: one launch copies the input, and a second applies the updates in their order.

Atomics would add in no fixed order. So each warp owns some of the slots, and looks through all the indices
for those. Its lanes take elements that share an index.
"""

from typing import Any

from onnxfuse._codegen.function import KernelFunction
from onnxfuse._codegen.generator import Schedule
from onnxfuse._codegen.guards import SizeGuards
from onnxfuse._codegen.text import braced
from onnxfuse._lowering.kernel_ir.kernels import AccumulationKernel, Axes, extent_of, unflatten_axes
from onnxfuse._plan_ir.host_expr import ceil_div, host, minimum
from onnxfuse._plan_ir.launches import Variant
from onnxfuse._symbolic.expression import Variable, variables_of
from onnxfuse._targets.cuda.codegen.builder import KernelBuilder, SizeClass, functor
from onnxfuse._targets.cuda.codegen.elementwise.pointwise import MapTemplate
from onnxfuse._targets.cuda.codegen.emitter import ExprEmitter, declare_sizes
from onnxfuse._targets.cuda.codegen.printer import TYPES, application
from onnxfuse._targets.cuda.codegen.template import Template

_WARP, _WARPS, _BLOCKS_PER_SM = 32, 4, 4


class AccumulationTemplate(Template[AccumulationKernel, SizeClass]):
    def select(self, sizes: SizeGuards, tuned: Schedule[Any] | None = None) -> SizeClass:
        return self.size_class(sizes)

    def generate(self, key: SizeClass) -> Variant:
        kernel, copy = self.kernel, MapTemplate(self.kernel.copy, self.layouts, self.arch)
        copy.operands = self.operands
        rows, columns = (host(extent_of(axes)) for axes in self._rows_and_columns)
        blocks = rows * ceil_div(columns, _WARP)
        splits = minimum(
            ceil_div(_BLOCKS_PER_SM * self.arch.multiprocessors, blocks),
            ceil_div(minimum(host(kernel.slots), host(extent_of(kernel.writers))), _WARPS),
        )
        launch = self.function(key, None, self._write).launch(
            "the updates in order", blocks, splits=splits, threads=_WARP * _WARPS
        )
        return Variant.of([*copy.generate(key).launches, launch])

    @property
    def _rows_and_columns(self) -> tuple[Axes, Axes]:
        """The axes other than the writers: those with indices of their own, and those that share them."""
        axes, indexed = self.kernel.before + self.kernel.after, variables_of(self.kernel.slot)
        return tuple(x for x in axes if x in indexed), tuple(x for x in axes if x not in indexed)

    def _write(self, builder: KernelBuilder) -> KernelFunction:
        kernel, update, (rows, columns) = self.kernel, self.kernel.update, self._rows_and_columns
        coordinates = {
            axis: place
            for name, axes in (("row", rows), ("writer", kernel.writers), ("column", columns))
            for axis, place in unflatten_axes(Variable(name, extent_of(axes)).expr, axes).items()
        }
        testing, updating = ExprEmitter(builder, coordinates), ExprEmitter(builder, coordinates)
        is_own = f"return modulo({testing.index(testing.placed(kernel.slot))}, owners) == owner;"
        offset, value = (
            updating.index(updating.offset(update.tensor, update.index)),
            updating.value(update.value),
        )
        dtype = update.tensor.dtype
        updating.for_each_lane(f"{TYPES[dtype]}& slot = {builder.output(update.tensor)}[{offset}];")
        updating.for_each_lane(f"slot = {application(kernel.combine, dtype, ['slot', value])};")
        body = [
            *declare_sizes(builder, {"writers": extent_of(kernel.writers), "columns": extent_of(columns)}),
            f"const Index chunks = ceil_quotient(columns, {_WARP}), row = quotient(blockIdx.x, chunks);",
            f"const Index column = modulo(blockIdx.x, chunks) * {_WARP} + threadIdx.x % {_WARP};",
            f"const Index owners = gridDim.y * {_WARPS};",
            f"const Index owner = blockIdx.y * {_WARPS} + threadIdx.x / {_WARP};",
            *functor("is_own", "Index writer", [*testing.lines(), is_own]),
            *functor("update", "Index writer", braced("if (column < columns)", updating.lines())),
            "for_own_writers(writers, is_own, update);",
        ]
        builder.include("elementwise/accumulation")
        return builder.finish(kernel.kind, str(_WARP * _WARPS), body)
