"""Chooses a schedule for the attention template and fills its hooks."""

import math
from collections.abc import Mapping
from dataclasses import astuple, dataclass, replace
from functools import cached_property

import numpy as np
from onnx_ir import DataType

from onnxfuse._codegen.attention_weights import bind_unnormalized, weight_steps
from onnxfuse._codegen.expressions import Coordinates
from onnxfuse._codegen.launch import Choice, GlobalScratch, KernelCall, Sizes, TensorLayout
from onnxfuse._ir.dtypes import byte_size
from onnxfuse._ir.scalar import Apply, Constant, Read, Scalar, constant, walk
from onnxfuse._ir.tensor import Tensor
from onnxfuse._lowering.kernel_ir.kernels import AttentionKernel, Axes, extent_of, spread
from onnxfuse._support.precision import keeps_float32
from onnxfuse._symbolic.expression import Dim, Variable, evaluate
from onnxfuse._targets.cuda.arch import GpuArch
from onnxfuse._targets.cuda.codegen.attention import config as attention_schedule
from onnxfuse._targets.cuda.codegen.attention.config import Problem, Schedule
from onnxfuse._targets.cuda.codegen.builder import Function, KernelBuilder, SizeClass, flag, hook
from onnxfuse._targets.cuda.codegen.emitter import ExprEmitter, declare_sizes, returning
from onnxfuse._targets.cuda.codegen.mma.operands import (
    copy_piece,
    math_for,
    math_in_loop,
    math_words,
    multiplied_as,
)
from onnxfuse._targets.cuda.codegen.mma.wgmma import instruction_lines
from onnxfuse._targets.cuda.codegen.printer import TYPES, literal
from onnxfuse._targets.cuda.codegen.template import VECTOR_BYTES, Template, ceil_div

_LEAST_SLOPE, _MOST_SLOPE = 1e-20, 1e20


def _padded(axes: Axes, multiple: int) -> int:
    return ceil_div(evaluate(extent_of(axes), {}), multiple) * multiple


def _literal(value: float) -> str:
    return literal(constant(value, DataType.FLOAT))


@dataclass(frozen=True)
class _Variant:
    """All that the code depends on, beside the size class."""

    schedule: Schedule
    warp_columns: int
    may_split: bool
    holds_queries: bool

    @property
    def columns(self) -> int:
        return self.schedule.column_warps * self.warp_columns


class AttentionTemplate(Template[AttentionKernel]):
    def __init__(
        self, kernel: AttentionKernel, layouts: Mapping[Tensor, TensorLayout], arch: GpuArch, precision: str
    ) -> None:
        super().__init__(
            replace(kernel, dtype=multiplied_as(kernel.dtype, precision, arch)), layouts, arch, precision
        )
        self._extents = [
            extent_of(axes) for axes in (kernel.batch, kernel.queries, kernel.keys, kernel.v_head_dim)
        ]
        self._depth = _padded(kernel.head_dim, 2 * VECTOR_BYTES // byte_size(self.kernel.dtype))

    def calls(self, sizes: Sizes, choice: Choice | None = None) -> list[KernelCall]:
        size_class, arch, (problem, keys) = self.size_class(sizes), self.arch, self._problem(sizes)
        schedule, splits = choice = choice or attention_schedule.choose(problem, arch, keys)
        # A cache that grows past the first split keeps its kernel.
        may_grow = not isinstance(self._extents[2], int)
        may_split = (attention_schedule.most_splits(problem, schedule, arch) if may_grow else splits) > 1
        variant = _Variant(
            schedule, problem.warp_columns(schedule), may_split, problem.holds_queries(schedule)
        )
        function = self.function(
            size_class, variant, lambda builder: self._write(builder, size_class, variant)
        )
        tiles, shared_bytes = problem.tiles(schedule), problem.shared_bytes(schedule, arch)
        partials = {"partials": tiles * splits * problem.partial_bytes(schedule) if splits > 1 else 0}
        words = self._words(schedule, splits)
        return [
            function.call(sizes, words, (tiles, splits, 1), schedule.threads, shared_bytes, partials, choice)
        ]

    def candidates(self, sizes: Sizes) -> list[Choice]:
        problem, keys = self._problem(sizes)
        default = attention_schedule.choose(problem, self.arch, keys)

        def order(choice: Choice) -> tuple[bool, float]:
            return choice != default, attention_schedule.estimated_nanoseconds(
                problem, self.arch, keys, *choice
            )

        return sorted(attention_schedule.candidates(problem, self.arch, keys), key=order)

    def working_nanoseconds(self, sizes: Sizes) -> float:
        problem, keys = self._problem(sizes)
        choice = attention_schedule.choose(problem, self.arch, keys)
        return attention_schedule.estimated_nanoseconds(problem, self.arch, keys, *choice)

    @property
    def math(self) -> str:
        return math_for(self.kernel.dtype, self.precision, self.arch)

    def math_at(self, sizes: Sizes) -> str:
        problem, keys = self._problem(sizes)
        return math_in_loop(self.math, attention_schedule.choose(problem, self.arch, keys).schedule.loop)

    def _problem(self, sizes: Sizes) -> tuple[Problem, int]:
        batch, queries, keys, width = (evaluate(x, sizes) for x in self._extents)
        element_bytes = byte_size(self.kernel.dtype)
        return Problem(
            batch, queries, self._depth, width, self.math, element_bytes, self._loads_per_score
        ), keys

    def _words(self, schedule: Schedule, splits: int) -> str:
        words = [
            f"{schedule.queries} queries x {schedule.keys} keys",
            math_words(math_in_loop(self.math, schedule.loop), self.kernel.dtype),
        ]
        words += ["wgmma"] * (schedule.loop == "wgmma") + ["hidden keys skipped"] * bool(
            self.kernel.causal_bound
        )
        return ", ".join(words + [f"keys split {splits} ways"] * (splits > 1))

    @cached_property
    def _loads_per_score(self) -> float:
        kernel = self.kernel
        reads = [x for x in self.reads_in([kernel.score, kernel.weight]) if kernel.keys[0] in x.variables]
        return sum(0.5 if x.variables.isdisjoint(kernel.queries) else 1 for x in reads)

    def _coordinates(self, **positions: Dim) -> Coordinates:
        kernel = self.kernel
        groups = {
            "batch": kernel.batch,
            "query": kernel.queries,
            "key": kernel.keys,
            "term": kernel.head_dim,
            "column": kernel.v_head_dim,
        }
        coordinates: Coordinates = {}
        for name, axes in groups.items():
            coordinates |= spread(positions.get(name, Variable(name, extent_of(axes)).expr), axes)
        return coordinates

    def _write(self, builder: KernelBuilder, size_class: SizeClass, variant: _Variant) -> Function:
        kernel, schedule, reach, coordinates = (
            self.kernel,
            variant.schedule,
            self.kernel.causal_bound,
            self._coordinates(),
        )
        extents = {"queries": kernel.queries, "keys": kernel.keys, "columns": kernel.v_head_dim}
        body = declare_sizes(builder, {name: extent_of(axes) for name, axes in extents.items()})
        body += self._operands(builder, size_class, variant)

        emitter = ExprEmitter(builder, coordinates)
        seen = emitter.index(emitter.placed(reach.keys)) if reach else "keys"
        body += hook("reach", "Index batch, Index query", [*emitter.lines(), f"return {seen};"], "Index")
        place, plain = "Index batch, Index query, Index key", reach.score if reach else kernel.score
        body += hook(
            "score", f"{place}, float product", self._score(ExprEmitter(builder, coordinates), kernel.score)
        )
        if reach:
            body += hook(
                "plain_score",
                f"{place}, float product",
                self._score(ExprEmitter(builder, coordinates), plain),
            )
        body += hook("weight", f"{place}, float probability", self._weight(ExprEmitter(builder, coordinates)))
        emitter = ExprEmitter(builder, coordinates)
        emitter.bind(kernel.probability, _literal(math.nan))
        body += hook("weight_of_nan", place, returning(emitter, kernel.weight))

        columns = extent_of(kernel.v_head_dim)
        widest = min(self.widest(kernel.outputs), 4 if variant.warp_columns % 32 else 8)
        width = self.dividing_width(size_class, columns, widest)
        emitter = ExprEmitter(builder, coordinates, Variable("column", columns), width)
        body += hook(
            "epilogue",
            f"Index batch, Index query, Index column, const Pack<float, {width}>& sums",
            self.epilogue(emitter, kernel.result, "sums"),
        )
        has_factor = any(x.function in ("mul", "div") for x in weight_steps(kernel))
        # For halves that costs a conversion for each score, so it is kept for the most exact precision.
        sums_rounded = self.math == "Tf32" or (self.math == "Half" and keeps_float32(self.precision))
        flags = (
            variant.may_split,
            kernel.is_shifted,
            has_factor and kernel.dtype == DataType.FLOAT16,
            sums_rounded,
        )
        shape = *astuple(schedule)[:-1], variant.warp_columns, attention_schedule.stages(self.arch), width
        joining = "nullptr, nullptr"
        if variant.may_split:
            joining = f"{builder.workspace('partials', 'float')}, {builder.shared(GlobalScratch.COUNTERS)}"
        scoring = f"{_literal(self._slope(plain))}, {flag(bool(reach))}, {_literal(reach.mask_threshold if reach else 0)}"
        settings = ", ".join([*map(str, shape), *map(flag, flags)])
        products, headers, prelude = self._products(variant)
        body += [
            f"using Products = {products};",
            f"Attention<Products, Query, Key, Value, {settings}>::run(",
            f"    queries, keys, columns, {joining}, {{{scoring}}}, copy_query, copy_key, copy_value,",
            f"    reach, {'plain_score' if reach else 'score'}, score, weight, weight_of_nan, epilogue);",
        ]
        headers = [
            "mma/tiles",
            "mma/warp_mma",
            "attention/softmax",
            "attention/attention_mma",
            *headers,
            "attention/attention",
        ]
        return builder.finish(kernel.kind, headers, f"{schedule.threads}, 1", body, prelude)

    def _products(self, variant: _Variant) -> tuple[str, list[str], list[str]]:
        """The type that multiplies, its headers, and what it needs declared."""
        schedule, dtype = variant.schedule, self.kernel.dtype
        shape = f"{schedule.warp_keys}, {variant.warp_columns}"
        if schedule.loop != "wgmma":
            settings = f"{schedule.warp_queries}, {shape}, {flag(variant.holds_queries)}"
            arithmetic = math_in_loop(self.math, schedule.loop)
            return f"WarpAttention<Math::{arithmetic}, Query, Key, Value, {settings}>", [], []
        prelude = instruction_lines(
            "Scores", schedule.keys, dtype, dtype, in_registers=False, right_along_depth=True
        )
        prelude += instruction_lines(
            "Mixes", variant.columns, dtype, dtype, in_registers=True, right_along_depth=False
        )
        return (
            f"GroupAttention<Scores, Mixes, Query, Key, Value, {shape}>",
            ["mma/wgmma", "attention/attention_wgmma"],
            prelude,
        )

    def _operands(self, builder: KernelBuilder, size_class: SizeClass, variant: _Variant) -> list[str]:
        """The variables of the copies run on to the end of their tiles."""
        kernel, schedule = self.kernel, variant.schedule
        queries, keys = extent_of(kernel.queries), extent_of(kernel.keys)
        query = Variable(
            "query", (queries + schedule.queries - 1) // schedule.queries * schedule.queries
        ).expr
        step = Variable("step", (keys + schedule.keys - 1) // schedule.keys)
        key = step.expr * schedule.keys + Variable("key", schedule.keys).expr
        term, column = Variable("term", self._depth), Variable("column", variant.columns)
        coordinates = self._coordinates(query=query, key=key, term=term.expr, column=column.expr)
        lines = []
        for side, operand, left, along, axes, shape in (
            ("query", kernel.query, queries - query, term, kernel.head_dim, (schedule.queries, self._depth)),
            ("key", kernel.key, keys - key, term, kernel.head_dim, (schedule.keys, self._depth)),
            ("value", kernel.value, keys - key, column, kernel.v_head_dim, (variant.columns, schedule.keys)),
        ):
            width = self.dividing_width(size_class, extent_of(axes), VECTOR_BYTES // byte_size(kernel.dtype))
            while width > 1 and not (
                isinstance(operand, Read)
                and self.probe(size_class, coordinates, along, width).is_contiguous(operand)
            ):
                width //= 2
            limits = [left - 1, extent_of(axes) - 1 - along.expr]
            copy = copy_piece(
                builder, ExprEmitter(builder, coordinates, along, width), operand, kernel.dtype, limits
            )
            is_value, place = side == "value", "Index query" if side == "query" else "Index step, Index key"
            lines += [
                f"using {side.title()} = Tile<{TYPES[kernel.dtype]}, {shape[0]}, {shape[1]}, "
                f"{flag(not is_value)}, {width}, false, {flag(is_value)}>;",
                *hook(f"copy_{side}", f"u32 to, Index batch, {place}, Index {along.name}", copy),
            ]
        return lines

    def _slope(self, score: Scalar) -> float:
        """The positive factor that makes the tensor cores' product into `score`, or 0 if there is none."""
        slope = self.kernel.scale
        while score is not self.kernel.product:
            match score:
                case Apply(
                    function="mul", operands=(score, Constant(value=value)) | (Constant(value=value), score)
                ):
                    slope *= float(value)
                case Apply(function="div", operands=(score, Constant(value=value))) if value:
                    slope /= float(value)
                case Apply(function="round_float16" | "round_bfloat16", operands=(score,)):
                    pass
                case _:
                    return 0
        return slope if _LEAST_SLOPE < slope < _MOST_SLOPE and self.math in ("Half", "Tf32") else 0

    def _score(self, emitter: ExprEmitter, score: Scalar) -> list[str]:
        product = self.kernel.product
        if self.kernel.scale != 1:
            emitter.for_each_lane(f"product *= {_literal(self.kernel.scale)};")
        emitter.bind(product, "product")
        for x in walk([score], lambda x: x is product):
            match x:
                # The product is already inexact, and a true division would cost more than the exponential.
                case Apply(function="div", operands=(numerator, Constant(value=divisor))) if (
                    numerator is product
                ):
                    if 1e-30 < np.abs(divisor) < 1e30:
                        emitter.bind(x, f"(product * {_literal(1 / float(divisor))})")
        return returning(emitter, score)

    def _weight(self, emitter: ExprEmitter) -> list[str]:
        bind_unnormalized(emitter, self.kernel, "probability", "false")
        return returning(emitter, self.kernel.weight)
