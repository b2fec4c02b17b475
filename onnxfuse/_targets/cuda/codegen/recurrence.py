"""The recurrence template. A block runs all the steps of a few sequences, in shared memory."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from onnxfuse._codegen.expressions import Coordinates
from onnxfuse._codegen.function import KernelFunction
from onnxfuse._codegen.generator import Schedule
from onnxfuse._codegen.guards import SizeGuards
from onnxfuse._codegen.recurrent_weights import padded_columns
from onnxfuse._codegen.text import braced
from onnxfuse._ir.scalar import Read, Scalar
from onnxfuse._lowering.kernel_ir.kernels import Axes, Store, extent_of, unflatten_axes
from onnxfuse._lowering.kernel_ir.recurrence import EACH_STEP, FINAL, RecurrenceKernel, RecurrenceStage
from onnxfuse._plan_ir.host_expr import Sizes, ceil_div, host
from onnxfuse._plan_ir.launches import Variant
from onnxfuse._symbolic.expression import Variable, evaluate
from onnxfuse._targets.cuda import cost_model
from onnxfuse._targets.cuda.codegen.builder import KernelBuilder, SizeClass
from onnxfuse._targets.cuda.codegen.emitter import ExprEmitter, declare_sizes
from onnxfuse._targets.cuda.codegen.printer import TYPES
from onnxfuse._targets.cuda.codegen.template import Template

_MOST_THREADS = 1024
_SHARING_ROWS = 4  # sequences that share each load of a weight, once there are enough to fill the GPU
_L2_BYTES_PER_CYCLE = 64  # into one SM


class _Key(NamedTuple):
    size_class: SizeClass
    rows: int


class RecurrenceTemplate(Template[RecurrenceKernel, _Key]):
    def select(self, sizes: SizeGuards, tuned: Schedule[Any] | None = None) -> _Key:
        sequences = extent_of(self.kernel.directions, self.kernel.batch)
        fills_the_gpu = sizes.at_least(sequences, self.arch.multiprocessors + 1)
        return _Key(self.size_class(sizes), _SHARING_ROWS if fills_the_gpu else 1)

    def generate(self, key: _Key) -> Variant:
        directions, batch = (host(extent_of(x)) for x in (self.kernel.directions, self.kernel.batch))
        launch = self.function(key.size_class, key.rows, partial(self._write, key.rows)).launch(
            f"all steps of {key.rows} sequences in a block",
            ceil_div(batch, key.rows),
            splits=directions,
            threads=self._threads,
        )
        return Variant.of([launch])

    def compute_nanoseconds(self, sizes: Sizes) -> float:
        """Each step streams the weights through one SM."""
        kernel, rows = self.kernel, self.select(SizeGuards(sizes)).rows
        steps, directions, batch, units = (evaluate(extent_of(x), sizes) for x in kernel.loops)
        waves = ceil_div(directions * ceil_div(batch, rows), self.arch.multiprocessors)
        nbytes = sum(x.columns for x in kernel.stages) * units * kernel.states[0].dtype.itemsize
        streaming = nbytes / _L2_BYTES_PER_CYCLE / self.arch.gigahertz
        return waves * steps * (streaming + len(kernel.stages) * cost_model.MEMORY_NANOSECONDS)

    @property
    def _threads(self) -> int:
        return min(max(map(padded_columns, self.kernel.stages)), _MOST_THREADS)

    def _coordinates(self, **others: Axes) -> Coordinates:
        kernel = self.kernel
        loops = {"time": kernel.time, "direction": kernel.directions, "sequence": kernel.batch, **others}
        found: Coordinates = {}
        for name, axes in loops.items():
            found |= unflatten_axes(Variable(name, extent_of(axes)).expr, axes)
        return found

    def _write(self, rows: int, builder: KernelBuilder) -> KernelFunction:
        kernel, real = self.kernel, TYPES[self.kernel.states[0].dtype]
        step = [f"const Index time = direction < {kernel.forward} ? step : steps - 1 - step;"]
        for stage in kernel.stages:
            stores = kernel.stores_of(EACH_STEP) if stage is kernel.stages[-1] else []
            step += [
                "__syncthreads();",
                *self._multiply(builder, stage),
                "__syncthreads();",
                *self._update(builder, stage.updated, stage.products, stores),
            ]
        body = [
            *declare_sizes(builder, {"steps": extent_of(kernel.time), "batch": extent_of(kernel.batch)}),
            f"constexpr int THREADS = {self._threads}, ROWS = {rows}, UNITS = {kernel.unit_count};",
            f"__shared__ {real} states[{len(kernel.states)}][ROWS][UNITS];",
            f"__shared__ {real} products[ROWS][{max(x.columns for x in kernel.stages)}];",
            "const Index direction = blockIdx.y, first = Index(blockIdx.x) * ROWS;",
            "const int rows = at_most(batch - first, ROWS);",
            *self._update(builder, kernel.initial),
            *braced("for (Index step = 0; step < steps; ++step)", step),
        ]
        if finals := kernel.stores_of(FINAL):
            body += self._update(builder, kernel.states, stores=finals)
        return builder.finish(kernel.kind, f"{self._threads}, 1", body)

    def _multiply(self, builder: KernelBuilder, stage: RecurrenceStage) -> list[str]:
        """A thread takes a column, so that a warp's loads from a panel are adjacent."""
        emitter = ExprEmitter(builder, self._coordinates(n=stage.n, k=self.kernel.k))
        weight, each_row = emitter.value(stage.weight), "for (int row = 0; row < ROWS; ++row)"
        state = f"states[{stage.source}][row < rows ? row : 0][k]"
        terms = [
            *emitter.lines(),
            "#pragma unroll",
            f"{each_row} sums[row] = multiply_add({state}, {weight}, sums[row]);",
        ]
        column = [
            f"{TYPES[stage.weight.dtype]} sums[ROWS] = {{}};",
            "#pragma unroll 8",
            *braced("for (Index k = 0; k < UNITS; ++k)", terms),
            "#pragma unroll",
            f"{each_row} products[row][n] = sums[row];",
        ]
        return braced(f"for (Index n = threadIdx.x; n < {stage.columns}; n += THREADS)", column)

    def _update(
        self,
        builder: KernelBuilder,
        updated: Sequence[Scalar],
        products: Sequence[Read] = (),
        stores: Sequence[Store] = (),
    ) -> list[str]:
        """Gives the states their `updated` values, and does the `stores`. A thread keeps its units."""
        kernel = self.kernel
        emitter = ExprEmitter(builder, self._coordinates(unit=kernel.units))
        slots = [f"states[{number}][row][unit]" for number in range(len(updated))]
        for state, slot in zip(kernel.states, slots, strict=True) if updated is not kernel.initial else ():
            emitter.bind(state, emitter.before_lanes(slot))
        for gate, product in enumerate(products):
            emitter.bind(product, f"products[row][{gate} * UNITS + unit]")
        for state, value, slot in zip(kernel.states, updated, slots, strict=True):
            if value is not state:
                emitter.for_each_lane(f"{slot} = {emitter.value(value)};")
        if kernel.result and stores:
            emitter.bind(kernel.result, emitter.value(updated[0]))
        for store in stores:
            emitter.store(store)
        place = "const Index row = i / UNITS, unit = i % UNITS, sequence = first + row;"
        return braced("for (u32 i = threadIdx.x; i < rows * UNITS; i += THREADS)", [place, *emitter.lines()])
