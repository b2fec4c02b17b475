"""The ranking template. A vector of a row is looked at lane by lane only if it beats what is kept so far."""

from typing import Any

from onnxfuse._codegen.function import KernelFunction
from onnxfuse._codegen.generator import Schedule
from onnxfuse._codegen.guards import SizeGuards
from onnxfuse._codegen.text import braced
from onnxfuse._lowering.kernel_ir.kernels import RankingKernel, extent_of
from onnxfuse._plan_ir.host_expr import ceil_div, host
from onnxfuse._plan_ir.launches import Variant
from onnxfuse._symbolic.expression import Variable
from onnxfuse._targets.cpu.codegen import printer
from onnxfuse._targets.cpu.codegen.builder import KernelBuilder
from onnxfuse._targets.cpu.codegen.template import Template, grain_size, task_range
from onnxfuse._targets.cpu.codegen.vector_loop import VectorLoop

_KEYS = {"f": "FLOAT_KEYS", "i": "SIGNED_KEYS", "u": "UNSIGNED_KEYS"}  # by a lane type's first letter
_ENTRY_BYTES = 16  # at most


class RankingTemplate(Template[RankingKernel, None]):
    def select(self, sizes: SizeGuards, tuned: Schedule[Any] | None = None) -> None:
        return None

    def generate(self, key: None) -> Variant:
        rows, columns, ranks = (host(extent_of(axes)) for axes in self.kernel.loops)
        grain = grain_size(rows, columns)
        launch = self._write(self.builder()).launch(
            "a heap for each row",
            ceil_div(rows, grain),
            shared_bytes=ranks * _ENTRY_BYTES,
            settings={"grain": grain},
        )
        return self.variant(launch)

    def _write(self, builder: KernelBuilder) -> KernelFunction:
        kernel, lanes = self.kernel, printer.lane_type(self.kernel.value.dtype)
        rows, columns, ranks = (builder.extent(extent_of(axes)) for axes in kernel.loops)
        frame = self.frame.at(Variable("row", extent_of(kernel.rows)).expr, kernel.rows)

        reading = VectorLoop(builder, frame, kernel.columns, [], "column", "0", columns).emitter()
        keys = f"{'~' * kernel.is_descending}{_KEYS[lanes[0]]}({reading.value(kernel.value)})"
        reading.add(f"offer(heap, {ranks}, {keys}, column, {reading.count});")

        storing = VectorLoop(builder, frame, kernel.ranks, [], "rank", "0", ranks).emitter()
        storing.compute(kernel.result, f"columns_of(heap + rank, {storing.count})")
        for store in kernel.stores:
            storing.store(store)

        row = [*reading.lines(), f"sort_heap(heap, {ranks});", *storing.lines()]
        body = [
            task_range(builder, "first_row", "end_row", "grain", rows),
            "Entry* const heap = (Entry*)call->scratch;",
            *braced("for (Index row = first_row; row < end_row; ++row)", row),
        ]
        return builder.finish(kernel.kind, body, [f"#define KEY_BITS {lanes[1:]}", ""], "ranking")
