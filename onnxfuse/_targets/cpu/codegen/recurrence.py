"""The recurrence template. A task runs all the steps of a few sequences in one direction."""

from collections.abc import Iterator, Sequence
from typing import Any

from onnx_ir import DataType

from onnxfuse._codegen.function import KernelFunction
from onnxfuse._codegen.generator import Schedule
from onnxfuse._codegen.guards import SizeGuards
from onnxfuse._codegen.recurrent_weights import PANEL_WIDTH, padded_columns
from onnxfuse._codegen.text import braced
from onnxfuse._ir.dtypes import byte_size
from onnxfuse._ir.scalar import Read, Scalar
from onnxfuse._lowering.kernel_ir.kernels import Store, extent_of
from onnxfuse._lowering.kernel_ir.recurrence import EACH_STEP, FINAL, RecurrenceKernel, RecurrenceStage
from onnxfuse._plan_ir.host_expr import ceil_div, host, minimum, round_up
from onnxfuse._plan_ir.launches import Variant
from onnxfuse._symbolic.expression import Variable
from onnxfuse._targets.cpu.codegen import printer
from onnxfuse._targets.cpu.codegen.builder import KernelBuilder
from onnxfuse._targets.cpu.codegen.emitter import Frame
from onnxfuse._targets.cpu.codegen.template import Template
from onnxfuse._targets.cpu.codegen.vector_loop import VectorLoop

_MOST_ROWS = 36  # of a task, whose states and products should stay in the cache beside the weights


class RecurrenceTemplate(Template[RecurrenceKernel, None]):
    """A thread's scratch memory holds the panels of any weight that is not prepacked, and then the rows."""

    def select(self, sizes: SizeGuards, tuned: Schedule[Any] | None = None) -> None:
        return None

    def generate(self, key: None) -> Variant:
        kernel = self.kernel
        directions, batch = (host(extent_of(x)) for x in (kernel.directions, kernel.batch))
        rows = minimum(ceil_div(batch, ceil_div(self.arch.run_threads, directions)), _MOST_ROWS)
        panels = sum(self._panel_elements(x) for x in kernel.stages if not self._is_packed(x))
        elements = panels + rows * (self._state_ld + self._product_ld)
        launch = self._write(self.builder()).launch(
            ("all steps of ", rows, " sequences in a task"),
            directions * ceil_div(batch, rows),
            shared_bytes=elements * byte_size(kernel.states[0].dtype),
            settings={"grain": rows},
        )
        return self.variant(launch)

    @property
    def _padded_units(self) -> int:
        return round_up(self.kernel.unit_count, self.arch.lanes)

    @property
    def _state_ld(self) -> int:
        return len(self.kernel.states) * self._padded_units

    @property
    def _product_ld(self) -> int:
        # One more vector maps the rows to different cache sets.
        return max(map(padded_columns, self.kernel.stages)) + self.arch.lanes

    def _panel_elements(self, stage: RecurrenceStage) -> int:
        return padded_columns(stage) * self.kernel.unit_count

    def _is_packed(self, stage: RecurrenceStage) -> bool:
        return isinstance(stage.weight, Read) and self.layouts[stage.weight.tensor].packed

    @property
    def _frame(self) -> Frame:
        kernel, frame = self.kernel, self.frame
        for name, axes in (
            ("time", kernel.time),
            ("direction", kernel.directions),
            ("sequence", kernel.batch),
        ):
            frame = frame.at(Variable(name, extent_of(axes)).expr, axes)
        return frame

    def _write(self, builder: KernelBuilder) -> KernelFunction:
        kernel = self.kernel
        steps, directions, batch = (builder.extent(extent_of(axes)) for axes in kernel.loops[:3])
        step = [f"const Index time = direction < {kernel.forward} ? step : {steps} - 1 - step;"]
        for number, stage in enumerate(kernel.stages):
            source, count = stage.source * self._padded_units, padded_columns(stage) // PANEL_WIDTH
            stores = kernel.stores_of(EACH_STEP) if stage is kernel.stages[-1] else []
            step += [
                f"multiply_states(states + {source}, rows, panels{number}, {count}, step & 1, products);",
                *self._update(builder, stage.updated, stage.products, stores),
            ]
        body = [
            f"const Index direction = task % {directions};",
            f"const Index first = task / {directions} * {builder.setting('grain')};",
            f"const Index rows = index_min(grain, {batch} - first);",
            "Real* scratch = (Real*)call->scratch;",
            *(line for number, x in enumerate(kernel.stages) for line in self._panels(builder, x, number)),
            "Real *const states = scratch, *const products = states + rows * STATE_LD;",
            *self._update(builder, kernel.initial),
            *braced(f"for (Index step = 0; step < {steps}; ++step)", step),
        ]
        if finals := kernel.stores_of(FINAL):
            body += self._update(builder, kernel.states, stores=finals)
        return builder.finish(kernel.kind, body, self._definitions(), "recurrence")

    def _definitions(self) -> list[str]:
        dtype = self.kernel.states[0].dtype
        real = printer.lane_type(dtype)
        macros = {
            "PANEL_WIDTH": PANEL_WIDTH,
            "UNITS": self.kernel.unit_count,
            "STATE_LD": self._state_ld,
            "PRODUCT_LD": self._product_ld,
            "HAS_ROWS": int(bool(self.kernel.batch)),
            "Real": real,
            "Reals": f"v{real}",
            **{f"{name}_reals": f"{name}_{real}" for name in ("load", "store", "splat")},
            "multiply_add_reals(a, b, sum)": "multiply_add(a, b, sum)"
            if dtype == DataType.FLOAT
            else "(a * b + sum)",
        }
        return [*(f"#define {name} {text}" for name, text in macros.items()), ""]

    def _panels(self, builder: KernelBuilder, stage: RecurrenceStage, number: int) -> Iterator[str]:
        kernel, size = self.kernel, self._panel_elements(stage)
        if isinstance(stage.weight, Read) and self._is_packed(stage):
            packed = builder.input(stage.weight.tensor)
            yield f"const Real* const panels{number} = {packed} + direction * {size};"
            return
        frame = self._frame.at(Variable("n", stage.columns).expr, stage.n)
        simd = VectorLoop(builder, frame, kernel.k, [], "k", "0", "UNITS")
        emitter = simd.emitter()
        weight = emitter.value(stage.weight)
        place = "(n / PANEL_WIDTH * UNITS + k + lane) * PANEL_WIDTH + n % PANEL_WIDTH"
        emitter.for_each_lane(lambda: f"panels{number}[{place}] = {weight}[lane];")
        yield f"Real* const panels{number} = __builtin_memset(scratch, 0, {size} * sizeof(Real));"
        yield f"scratch += {size};"
        yield from braced(f"for (Index n = 0; n < {stage.columns}; ++n)", emitter.lines())

    def _update(
        self,
        builder: KernelBuilder,
        updated: Sequence[Scalar],
        products: Sequence[Read] = (),
        stores: Sequence[Store] = (),
    ) -> list[str]:
        """Gives each row's states their `updated` values, and then does the `stores`."""
        kernel = self.kernel
        emitter = VectorLoop(builder, self._frame, kernel.units, [], "unit", "0", "UNITS").emitter()
        slots = [f"states + row * STATE_LD + {x * self._padded_units} + unit" for x in range(len(updated))]
        for state, slot in zip(kernel.states, slots, strict=True) if updated is not kernel.initial else ():
            emitter.compute(state, f"load_reals({slot}, LANES)")
        for gate, product in enumerate(products):
            slot = f"products + row * PRODUCT_LD + {gate * kernel.unit_count} + unit"
            emitter.compute(product, f"load_reals({slot}, {emitter.count})")
        for state, value, slot in zip(kernel.states, updated, slots, strict=True):
            if value is not state:
                emitter.add(f"store_reals({slot}, {emitter.value(value)}, LANES);")
        if kernel.result and stores:
            emitter.compute(kernel.result, emitter.value(updated[0]))
        for store in stores:
            emitter.store(store)
        return braced("for (Index row = 0, sequence = first; row < rows; ++row, ++sequence)", emitter.lines())
