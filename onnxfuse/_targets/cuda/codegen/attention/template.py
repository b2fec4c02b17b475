"""The attention template: chooses a config, and emits the loaders, score_mod and epilogue."""

import math
from collections.abc import Mapping
from dataclasses import astuple, dataclass, replace
from typing import NamedTuple

import numpy as np
from onnx_ir import DataType

from onnxfuse._codegen.attention_weights import bind_unnormalized, weight_steps
from onnxfuse._codegen.expressions import Coordinates
from onnxfuse._codegen.function import KernelFunction
from onnxfuse._codegen.generator import Schedule, TensorLayout
from onnxfuse._codegen.guards import ExactSizes, SizeGuards
from onnxfuse._ir.dtypes import byte_size
from onnxfuse._ir.scalar import Apply, Constant, Read, Scalar, constant, walk
from onnxfuse._ir.tensor import Tensor
from onnxfuse._lowering.kernel_ir.kernels import AttentionKernel, Axes, extent_of, unflatten_axes
from onnxfuse._plan_ir import host_expr
from onnxfuse._plan_ir.host_expr import HostExpr, Sizes, ceil_div, host
from onnxfuse._plan_ir.launches import (
    GlobalScratch,
    Text,
    Variant,
)
from onnxfuse._support.locks import cached_property
from onnxfuse._support.precision import keeps_float32
from onnxfuse._symbolic.expression import Dim, Variable, evaluate
from onnxfuse._targets.cuda.arch import GpuArch
from onnxfuse._targets.cuda.arithmetic import Math, fastest_math_for, operand_dtype
from onnxfuse._targets.cuda.codegen.attention import config as attention_config
from onnxfuse._targets.cuda.codegen.attention.config import AttentionConfig, AttentionLoop, AttentionProblem
from onnxfuse._targets.cuda.codegen.builder import KernelBuilder, SizeClass, flag, functor
from onnxfuse._targets.cuda.codegen.emitter import ExprEmitter, declare_sizes, returning
from onnxfuse._targets.cuda.codegen.mma.operands import copy_vector, math_words
from onnxfuse._targets.cuda.codegen.mma.wgmma import wgmma_instruction
from onnxfuse._targets.cuda.codegen.printer import TYPES, literal
from onnxfuse._targets.cuda.codegen.template import VECTOR_BYTES, Template

_MIN_QK_SCALE, _MAX_QK_SCALE = 1e-20, 1e20
_MMA_M = 16  # every config takes a multiple of this many queries


def _padded(axes: Axes, multiple: int) -> int:
    return ceil_div(evaluate(extent_of(axes), {}), multiple) * multiple


def _literal(value: float) -> str:
    return literal(constant(value, DataType.FLOAT))


@dataclass(frozen=True)
class _Code:
    """What the generated code depends on, apart from the size class."""

    config: AttentionConfig
    warp_columns: int
    may_split: bool
    q_in_registers: bool

    @property
    def columns(self) -> int:
        return self.config.column_warps * self.warp_columns


class _Key(NamedTuple):
    size_class: SizeClass
    code: _Code
    splits: HostExpr
    shared_bytes: int
    partial_bytes: int


class AttentionTemplate(Template[AttentionKernel, _Key]):
    def __init__(
        self, kernel: AttentionKernel, layouts: Mapping[Tensor, TensorLayout], arch: GpuArch
    ) -> None:
        super().__init__(
            replace(kernel, dtype=operand_dtype(kernel.dtype, kernel.precision, arch)), layouts, arch
        )
        self._batch, self._queries, self._keys = map(extent_of, (kernel.batch, kernel.queries, kernel.keys))
        self._head_dim = _padded(kernel.head_dim, 2 * VECTOR_BYTES // byte_size(self.kernel.dtype))

    def select(self, sizes: SizeGuards, tuned: Schedule[AttentionConfig] | None = None) -> _Key:
        problem, queries = self._problem(sizes), host(self._queries)
        config = tuned.config if tuned else attention_config.choose(problem, self.arch)
        limit = attention_config.max_splits(config, config.tiles(host(self._batch), queries), self.arch)
        splits = (
            tuned.splits
            if tuned
            else attention_config.default_splits(config, limit, queries, host(self._keys))
        )
        is_split = sizes.at_least(splits, 2)
        # A KV cache that grows past the first split keeps its kernel.
        may_split = is_split or (not isinstance(self._keys, int) and sizes.at_least(limit, 2))
        code = _Code(
            config=config,
            warp_columns=problem.warp_columns(config),
            may_split=may_split,
            q_in_registers=problem.q_in_registers(config),
        )
        return _Key(
            size_class=self.size_class(sizes),
            code=code,
            splits=splits if is_split else 1,
            shared_bytes=problem.shared_bytes(config, self.arch),
            partial_bytes=problem.partial_bytes(config) if is_split else 0,
        )

    def generate(self, key: _Key) -> Variant:
        size_class, code, splits, config = key.size_class, key.code, key.splits, key.code.config
        function = self.function(size_class, code, lambda builder: self._write(builder, size_class, code))
        tiles = config.tiles(host(self._batch), host(self._queries))
        launch = function.launch(
            self._words(config, splits),
            tiles,
            splits=splits,
            threads=config.threads,
            shared_bytes=key.shared_bytes,
        )
        return Variant.of(
            [launch],
            {"partials": tiles * splits * key.partial_bytes},
            settings=(*config.settings().items(), ("splits", splits)),
            arithmetic=config.math(self.fastest_math).value,
        )

    def candidates(self, sizes: Sizes) -> list[Schedule[AttentionConfig]]:
        problem, keys, default = (
            self._problem(ExactSizes(sizes)),
            evaluate(self._keys, sizes),
            self._default(sizes),
        )

        def order(x: Schedule[AttentionConfig]) -> tuple[bool, float]:
            return x != default, attention_config.estimated_nanoseconds(problem, self.arch, keys, *x)

        return sorted(attention_config.candidates(problem, self.arch, keys), key=order)

    def compute_nanoseconds(self, sizes: Sizes) -> float:
        problem, keys = self._problem(ExactSizes(sizes)), evaluate(self._keys, sizes)
        return attention_config.estimated_nanoseconds(problem, self.arch, keys, *self._default(sizes))

    def _default(self, sizes: Sizes) -> Schedule[AttentionConfig]:
        key = self.select(SizeGuards(sizes))
        return Schedule(key.code.config, host_expr.evaluate(key.splits, sizes))

    @property
    def fastest_math(self) -> Math:
        return fastest_math_for(self.kernel.dtype, self.kernel.precision, self.arch)

    def _problem(self, sizes: SizeGuards) -> AttentionProblem:
        return AttentionProblem(
            batch=sizes.upper_bound(self._batch),
            queries=sizes.upper_bound(self._queries, _MMA_M),
            head_dim=self._head_dim,
            v_head_dim=evaluate(extent_of(self.kernel.v_head_dim), {}),
            fastest_math=self.fastest_math,
            element_bytes=byte_size(self.kernel.dtype),
            loads_per_score=self._loads_per_score,
        )

    def _words(self, config: AttentionConfig, splits: HostExpr) -> Text:
        words = [
            f"{config.queries} queries x {config.keys} keys",
            math_words(config.math(self.fastest_math), self.kernel.dtype),
        ]
        if config.loop is AttentionLoop.WGMMA:
            words.append("wgmma")
        if self.kernel.causal_bound:
            words.append("masked keys skipped")
        return ", ".join(words), *(() if splits == 1 else (", split-KV ", splits, " ways"))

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
            "dim": kernel.head_dim,
            "column": kernel.v_head_dim,
        }
        coordinates: Coordinates = {}
        for name, axes in groups.items():
            coordinates |= unflatten_axes(positions.get(name, Variable(name, extent_of(axes)).expr), axes)
        return coordinates

    def _write(self, builder: KernelBuilder, size_class: SizeClass, code: _Code) -> KernelFunction:
        kernel, config, causal_bound = self.kernel, code.config, self.kernel.causal_bound
        coordinates = self._coordinates()
        builder.include("mma/tiles", "mma/warp_mma", "attention/softmax", "attention/attention_mma")
        extents = {"queries": kernel.queries, "keys": kernel.keys, "columns": kernel.v_head_dim}
        body = declare_sizes(builder, {name: extent_of(axes) for name, axes in extents.items()})
        body += self._operands(builder, size_class, code)

        emitter = ExprEmitter(builder, coordinates)
        visible = emitter.index(emitter.placed(causal_bound.keys)) if causal_bound else "keys"
        body += functor(
            "causal_bound", "Index batch, Index query", [*emitter.lines(), f"return {visible};"], "Index"
        )
        parameters = "Index batch, Index query, Index key"
        unmasked = causal_bound.score if causal_bound else kernel.score
        body += functor(
            "score_mod",
            f"{parameters}, float qk",
            self._score_mod(ExprEmitter(builder, coordinates), kernel.score),
        )
        if causal_bound:
            body += functor(
                "unmasked_score_mod",
                f"{parameters}, float qk",
                self._score_mod(ExprEmitter(builder, coordinates), unmasked),
            )
        body += functor(
            "weight", f"{parameters}, float probability", self._weight(ExprEmitter(builder, coordinates))
        )
        emitter = ExprEmitter(builder, coordinates)
        emitter.bind(kernel.probability, _literal(math.nan))
        body += functor("weight_of_nan", parameters, returning(emitter, kernel.weight))

        columns = extent_of(kernel.v_head_dim)
        max_width = min(self.max_vector_width(kernel.outputs), 4 if code.warp_columns % 32 else 8)
        width = self.dividing_width(size_class, columns, max_width)
        emitter = ExprEmitter(builder, coordinates, Variable("column", columns), width)
        body += functor(
            "epilogue",
            f"Index batch, Index query, Index column, const Pack<float, {width}>& acc",
            self.epilogue(emitter, kernel.result, "acc"),
        )
        has_factor = any(x.function in ("mul", "div") for x in weight_steps(kernel))
        # Summing the rounded weights costs half types a conversion per score, so only fp32 precision pays it.
        sums_rounded = self.fastest_math is Math.TF32 or (
            self.fastest_math is Math.HALF and keeps_float32(self.kernel.precision)
        )
        flags = (
            code.may_split,
            kernel.is_shifted,
            has_factor and kernel.dtype == DataType.FLOAT16,
            sums_rounded,
        )
        shape = *astuple(config)[:-1], code.warp_columns, attention_config.stages(self.arch), width
        fixup = "nullptr, nullptr"
        if code.may_split:
            fixup = (
                f"{builder.scratch('partials', 'float')}, {builder.global_scratch(GlobalScratch.COUNTERS)}"
            )
        threshold = _literal(causal_bound.mask_threshold if causal_bound else 0)
        score_params = f"{_literal(self._qk_scale(unmasked))}, {flag(bool(causal_bound))}, {threshold}"
        settings = ", ".join([*map(str, shape), *map(flag, flags)])
        gemms, prelude = self._gemms(builder, code)
        builder.include("attention/attention")
        body += [
            f"using Gemms = {gemms};",
            f"Attention<Gemms, Query, Key, Value, {settings}>::run(",
            f"    queries, keys, columns, {fixup}, {{{score_params}}}, copy_query, copy_key, copy_value,",
            f"    causal_bound, {'unmasked_score_mod' if causal_bound else 'score_mod'}, score_mod,",
            "    weight, weight_of_nan, epilogue);",
        ]
        return builder.finish(kernel.kind, f"{config.threads}, 1", body, prelude)

    def _gemms(self, builder: KernelBuilder, code: _Code) -> tuple[str, list[str]]:
        """The type that implements the two GEMMs, and its declarations at file scope."""
        config, dtype = code.config, self.kernel.dtype
        shape = f"{config.warp_keys}, {code.warp_columns}"
        if config.loop is not AttentionLoop.WGMMA:
            settings = f"{config.warp_queries}, {shape}, {flag(code.q_in_registers)}"
            return f"AttentionSm80<{config.math(self.fastest_math).cuda}, Query, Key, Value, {settings}>", []
        prelude = wgmma_instruction("GemmQK", config.keys, dtype, dtype, in_registers=False, b_k_major=True)
        prelude += wgmma_instruction("GemmPV", code.columns, dtype, dtype, in_registers=True, b_k_major=False)
        builder.include("mma/wgmma", "attention/attention_wgmma")
        return f"AttentionSm90<GemmQK, GemmPV, Query, Key, Value, {shape}>", prelude

    def _operands(self, builder: KernelBuilder, size_class: SizeClass, code: _Code) -> list[str]:
        """Emits the Q, K and V loaders. Their index variables range over the padded tiles."""
        kernel, config = self.kernel, code.config
        queries, keys = extent_of(kernel.queries), extent_of(kernel.keys)
        query = Variable("query", (queries + config.queries - 1) // config.queries * config.queries).expr
        step = Variable("step", (keys + config.keys - 1) // config.keys)
        key = step.expr * config.keys + Variable("key", config.keys).expr
        dim, column = Variable("dim", self._head_dim), Variable("column", code.columns)
        coordinates = self._coordinates(query=query, key=key, dim=dim.expr, column=column.expr)
        lines = []
        for side, operand, remaining, along, axes, shape in (
            ("query", kernel.query, queries - query, dim, kernel.head_dim, (config.queries, self._head_dim)),
            ("key", kernel.key, keys - key, dim, kernel.head_dim, (config.keys, self._head_dim)),
            ("value", kernel.value, keys - key, column, kernel.v_head_dim, (code.columns, config.keys)),
        ):
            width = self.dividing_width(size_class, extent_of(axes), VECTOR_BYTES // byte_size(kernel.dtype))
            while width > 1 and not (
                isinstance(operand, Read)
                and self.probe(size_class, coordinates, along, width).is_contiguous(operand)
            ):
                width //= 2
            limits = [remaining - 1, extent_of(axes) - 1 - along.expr]
            copy = copy_vector(
                builder, ExprEmitter(builder, coordinates, along, width), operand, kernel.dtype, limits
            )
            is_value = side == "value"
            parameters = "Index query" if side == "query" else "Index step, Index key"
            lines += [
                f"using {side.title()} = Tile<{TYPES[kernel.dtype]}, {shape[0]}, {shape[1]}, "
                f"{flag(not is_value)}, {width}, false, {flag(is_value)}>;",
                *functor(f"copy_{side}", f"u32 to, Index batch, {parameters}, Index {along.name}", copy),
            ]
        return lines

    def _qk_scale(self, score: Scalar) -> float:
        """The positive constant by which `score` is a multiple of Q K^T, or 0 if there is none."""
        qk_scale = self.kernel.scale
        while score is not self.kernel.qk:
            match score:
                case Apply(
                    function="mul", operands=(score, Constant(value=value)) | (Constant(value=value), score)
                ):
                    qk_scale *= float(value)
                case Apply(function="div", operands=(score, Constant(value=value))) if value:
                    qk_scale /= float(value)
                case Apply(function="round_float16" | "round_bfloat16", operands=(score,)):
                    pass
                case _:
                    return 0
        return (
            qk_scale
            if _MIN_QK_SCALE < qk_scale < _MAX_QK_SCALE and self.fastest_math in (Math.HALF, Math.TF32)
            else 0
        )

    def _score_mod(self, emitter: ExprEmitter, score: Scalar) -> list[str]:
        product = self.kernel.qk
        if self.kernel.scale != 1:
            emitter.for_each_lane(f"qk *= {_literal(self.kernel.scale)};")
        emitter.bind(product, "qk")
        for x in walk([score], lambda x: x is product):
            match x:
                # Q K^T is already inexact, and a true division would cost more than the exponential.
                case Apply(function="div", operands=(numerator, Constant(value=divisor))) if (
                    numerator is product
                ):
                    if 1e-30 < np.abs(divisor) < 1e30:
                        emitter.bind(x, f"(qk * {_literal(1 / float(divisor))})")
        return returning(emitter, score)

    def _weight(self, emitter: ExprEmitter) -> list[str]:
        bind_unnormalized(emitter, self.kernel, "probability", "false")
        return returning(emitter, self.kernel.weight)
