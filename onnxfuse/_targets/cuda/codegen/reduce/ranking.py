"""The ranking template. A block takes each row, and keeps its candidates in shared memory."""

from functools import partial
from typing import Any, NamedTuple

from onnxfuse._codegen.function import KernelFunction
from onnxfuse._codegen.generator import Schedule
from onnxfuse._codegen.guards import SizeGuards
from onnxfuse._codegen.text import braced
from onnxfuse._ir.tensor import Ranking
from onnxfuse._lowering.kernel_ir.kernels import RankingKernel, extent_of, unflatten_axes
from onnxfuse._plan_ir.host_expr import host
from onnxfuse._plan_ir.launches import Variant
from onnxfuse._symbolic.expression import Variable
from onnxfuse._targets.cuda.codegen.builder import KernelBuilder, SizeClass, functor
from onnxfuse._targets.cuda.codegen.emitter import ExprEmitter, declare_sizes
from onnxfuse._targets.cuda.codegen.printer import TYPES
from onnxfuse._targets.cuda.codegen.template import Template


class _Config(NamedTuple):
    threads: int
    loads: int  # of each thread, between two checks that the buffer has room
    capacity: int


_SHORT_ROWS = _Config(threads=32, loads=4, capacity=128)
_FEW_RANKS = _Config(threads=256, loads=4, capacity=1536)
_ANY = _Config(threads=256, loads=4, capacity=Ranking.MOST + 1536)


class RankingTemplate(Template[RankingKernel, tuple[SizeClass, _Config]]):
    def select(self, sizes: SizeGuards, tuned: Schedule[Any] | None = None) -> tuple[SizeClass, _Config]:
        if sizes.at_most(extent_of(self.kernel.columns), _SHORT_ROWS.capacity):
            return self.size_class(sizes), _SHORT_ROWS
        spare = _FEW_RANKS.capacity - _FEW_RANKS.threads * _FEW_RANKS.loads
        return self.size_class(sizes), _FEW_RANKS if sizes.at_most(
            extent_of(self.kernel.ranks), spare // 2
        ) else _ANY

    def generate(self, key: tuple[SizeClass, _Config]) -> Variant:
        size_class, config = key
        launch = self.function(size_class, config, partial(self._write, config)).launch(
            f"{config.threads} threads per row, with {config.capacity} candidates",
            host(extent_of(self.kernel.rows)),
            threads=config.threads,
        )
        return Variant.of([launch])

    def _write(self, config: _Config, builder: KernelBuilder) -> KernelFunction:
        kernel = self.kernel
        row, column, rank = (
            unflatten_axes(Variable(name, extent_of(axes)).expr, axes)
            for name, axes in zip(("row", "column", "rank"), kernel.loops, strict=True)
        )
        loading, element = ExprEmitter(builder, row | column), TYPES[kernel.value.dtype]
        key = f"{'~' * kernel.is_descending}key_of<{element}>({loading.value(kernel.value)})"
        storing = self.epilogue(ExprEmitter(builder, row | rank), kernel.result, "found")
        body = [
            *declare_sizes(builder, {"columns": extent_of(kernel.columns), "ranks": extent_of(kernel.ranks)}),
            "const Index row = blockIdx.x;",
            *functor("load_key", "Index column", [*loading.lines(), f"return {key};"]),
            f"__shared__ Ranking<KeyOf<{element}>, {', '.join(map(str, config))}> ranking;",
            "ranking.select(columns, ranks, load_key);",
            *braced(
                f"for (Index rank = threadIdx.x; rank < ranks; rank += {config.threads})",
                ["const i64 found[] = {ranking.columns[rank]};", *storing],
            ),
        ]
        builder.include("reduce/ranking")
        return builder.finish(kernel.kind, str(config.threads), body)
