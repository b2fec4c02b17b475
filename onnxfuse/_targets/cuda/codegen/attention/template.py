"""The attention template: chooses a config, and assembles its kernel."""

from collections.abc import Mapping
from dataclasses import astuple, dataclass, replace
from typing import NamedTuple

from onnx_ir import DataType

from onnxfuse._codegen.attention_weights import weight_steps
from onnxfuse._codegen.function import KernelFunction
from onnxfuse._codegen.generator import Schedule, TensorLayout
from onnxfuse._codegen.guards import ExactSizes, SizeGuards
from onnxfuse._ir.dtypes import byte_size
from onnxfuse._ir.tensor import Tensor
from onnxfuse._lowering.kernel_ir.kernels import AttentionKernel, Axes, extent_of
from onnxfuse._plan_ir import host_expr
from onnxfuse._plan_ir.host_expr import HostExpr, Sizes, ceil_div, host, minimum
from onnxfuse._plan_ir.launches import GlobalScratch, Text, Variant
from onnxfuse._support.precision import keeps_float32
from onnxfuse._symbolic.expression import Variable, evaluate
from onnxfuse._targets.cuda.arch import Family, GpuArch
from onnxfuse._targets.cuda.arithmetic import Math, fastest_math_for, operand_dtype
from onnxfuse._targets.cuda.codegen.attention import config as attention_config
from onnxfuse._targets.cuda.codegen.attention.cost import estimated_nanoseconds
from onnxfuse._targets.cuda.codegen.attention.operands import Operand, coordinates_of
from onnxfuse._targets.cuda.codegen.attention.problem import AttentionConfig, AttentionProblem
from onnxfuse._targets.cuda.codegen.attention.scores import Scores
from onnxfuse._targets.cuda.codegen.builder import KernelBuilder, SizeClass, flag, functor
from onnxfuse._targets.cuda.codegen.emitter import ExprEmitter, declare_sizes
from onnxfuse._targets.cuda.codegen.mma.operands import math_words
from onnxfuse._targets.cuda.codegen.mma.wgmma import wgmma_instruction
from onnxfuse._targets.cuda.codegen.printer import TYPES
from onnxfuse._targets.cuda.codegen.template import VECTOR_BYTES, Template

_MMA_M = 16  # every config takes a multiple of this many queries
_SECTION_BYTES = 32 << 20  # of K and V that should stay in L2 together; Hopper's has 50 MB


def _padded(axes: Axes, multiple: int) -> int:
    return ceil_div(evaluate(extent_of(axes), {}), multiple) * multiple


@dataclass(frozen=True)
class _Code:
    """What the generated code depends on, apart from the size class."""

    config: AttentionConfig
    warp_columns: int
    may_split: bool
    q_in_registers: bool
    stages: tuple[int, int]  # of Q, and of K and V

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
        self._scores = Scores(self.kernel, coordinates_of(self.kernel), self.fastest_math)
        self._operands_by_class: dict[SizeClass, tuple[Operand, Operand, Operand]] = {}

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
            stages=problem.stages(config, self.arch),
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
            minimum(tiles, self.arch.multiprocessors) if config.is_specialized else tiles,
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
            return x != default, estimated_nanoseconds(problem, self.arch, keys, *x)

        return sorted(attention_config.candidates(problem, self.arch, keys), key=order)

    def compute_nanoseconds(self, sizes: Sizes) -> float:
        problem, keys = self._problem(ExactSizes(sizes)), evaluate(self._keys, sizes)
        return estimated_nanoseconds(problem, self.arch, keys, *self._default(sizes))

    def _default(self, sizes: Sizes) -> Schedule[AttentionConfig]:
        key = self.select(SizeGuards(sizes))
        return Schedule(key.code.config, host_expr.evaluate(key.splits, sizes))

    @property
    def fastest_math(self) -> Math:
        return fastest_math_for(self.kernel.dtype, self.kernel.precision, self.arch)

    def _problem(self, sizes: SizeGuards) -> AttentionProblem:
        query, key, value = self._operands(self.size_class(sizes))
        may_specialize = self.arch.allows(Family.SPECIALIZED_ATTENTION) and self.fastest_math is Math.HALF
        return AttentionProblem(
            batch=sizes.upper_bound(self._batch),
            queries=sizes.upper_bound(self._queries, _MMA_M),
            head_dim=self._head_dim,
            v_head_dim=evaluate(extent_of(self.kernel.v_head_dim), {}),
            fastest_math=self.fastest_math,
            element_bytes=byte_size(self.kernel.dtype),
            loads_per_score=self._scores.loads,
            loads_beside_key_terms=self._scores.loads_beside_key_terms,
            is_masked=self._scores.has_key_terms or bool(self.kernel.causal_bound),
            loads_asynchronously=may_specialize
            and query.is_copied
            and bool(key.tensor_map and value.tensor_map),
        )

    def _words(self, config: AttentionConfig, splits: HostExpr) -> Text:
        words = [
            f"{config.queries} queries x {config.keys} keys",
            math_words(config.math(self.fastest_math), self.kernel.dtype),
        ]
        if config.loop.is_wgmma:
            words.append("warp-specialized wgmma" if config.is_specialized else "wgmma")
        if self.kernel.causal_bound:
            words.append("masked keys skipped")
        return ", ".join(words), *(() if splits == 1 else (", split-KV ", splits, " ways"))

    def _operands(self, size_class: SizeClass) -> tuple[Operand, Operand, Operand]:
        if size_class not in self._operands_by_class:
            self._operands_by_class[size_class] = (
                Operand(self, size_class, "query"),
                Operand(self, size_class, "key"),
                Operand(self, size_class, "value"),
            )
        return self._operands_by_class[size_class]

    def _write(self, builder: KernelBuilder, size_class: SizeClass, code: _Code) -> KernelFunction:
        config, dtype = code.config, self.kernel.dtype
        builder.include(
            "mma/tiles",
            "mma/warp_mma",
            "attention/softmax",
            "attention/attention_mma",
            "attention/online_softmax",
        )
        columns = extent_of(self.kernel.v_head_dim)
        body = declare_sizes(builder, {"queries": self._queries, "keys": self._keys, "columns": columns})
        shapes = (config.queries, self._head_dim), (config.keys, self._head_dim), (config.keys, code.columns)
        for operand, shape in zip(self._operands(size_class), shapes, strict=True):
            body += (operand.producer_loader if config.is_specialized else operand.copy)(builder, *shape)
        body += self._scores.functors(builder, prefetches=config.is_specialized)
        body += self._softmax(builder, size_class, code)
        body += [
            "const AttentionParams params = {",
            f"    queries, keys, columns, {self._scores.arguments}, epilogue}};",
        ]
        prelude = []
        if config.loop.is_wgmma:
            builder.include("mma/wgmma")
            prelude += wgmma_instruction(
                "GemmQK",
                config.keys,
                dtype,
                dtype,
                in_registers=config.is_specialized and code.q_in_registers,
                b_k_major=True,
            )
            prelude += wgmma_instruction(
                "GemmPV", code.columns, dtype, dtype, in_registers=True, b_k_major=False
            )
        body += self._run_specialized(builder, code) if config.is_specialized else self._run(builder, code)
        bounds = f"{config.threads}, 1"
        return builder.finish(self.kernel.kind, bounds, body, prelude, places_wait=config.is_specialized)

    def _softmax(self, builder: KernelBuilder, size_class: SizeClass, code: _Code) -> list[str]:
        """Defines `epilogue` and the type `Softmax`."""
        kernel, config = self.kernel, code.config
        columns = extent_of(kernel.v_head_dim)
        max_width = min(self.max_vector_width(kernel.outputs), 4 if code.warp_columns % 32 else 8)
        width = self.dividing_width(size_class, columns, max_width)
        emitter = ExprEmitter(builder, coordinates_of(kernel), Variable("column", columns), width)
        epilogue = functor(
            "epilogue",
            f"Index batch, Index query, Index column, const Pack<float, {width}>& acc",
            self.epilogue(emitter, kernel.result, "acc"),
        )
        has_factor = any(x.function in ("mul", "div") for x in weight_steps(kernel))
        # Summing the rounded weights costs half types a conversion per score, so only fp32 precision pays it.
        sums_rounded = self.fastest_math is Math.TF32 or (
            self.fastest_math is Math.HALF and keeps_float32(self.kernel.precision)
        )
        flags = kernel.is_shifted, has_factor and kernel.dtype == DataType.FLOAT16, sums_rounded
        group_threads = 32 * config.query_warps * config.column_warps
        partial = f"{config.warp_queries // _MMA_M}, {code.warp_columns}, {group_threads}, {config.key_warps}"
        settings = f"{TYPES[kernel.dtype]}, {config.warp_keys}, {width}, {', '.join(map(flag, flags))}"
        return [*epilogue, f"using Softmax = OnlineSoftmax<PartialSoftmax<{partial}>, {settings}>;"]

    def _run(self, builder: KernelBuilder, code: _Code) -> list[str]:
        config = code.config
        shape = f"{config.warp_keys}, {code.warp_columns}"
        if config.loop.is_wgmma:
            builder.include("attention/attention_wgmma")
            gemms = f"AttentionSm90<GemmQK, GemmPV, Query, Key, Value, {shape}>"
        else:
            settings = f"{config.warp_queries}, {shape}, {flag(code.q_in_registers)}"
            gemms = f"AttentionSm80<{config.math(self.fastest_math).cuda}, Query, Key, Value, {settings}>"
        builder.include("attention/attention")
        fixup = "nullptr, nullptr"
        if code.may_split:
            fixup = (
                f"{builder.scratch('partials', 'float')}, {builder.global_scratch(GlobalScratch.COUNTERS)}"
            )
        settings = ", ".join(
            map(str, [*astuple(config)[:-1], code.warp_columns, code.stages[1], flag(code.may_split)])
        )
        return [
            f"using Gemms = {gemms};",
            f"Attention<Gemms, Softmax, Query, Key, Value, {settings}>::run(",
            f"    params, {fixup}, copy_query, copy_key, copy_value);",
        ]

    def _run_specialized(self, builder: KernelBuilder, code: _Code) -> list[str]:
        builder.include("mma/pipeline", "attention/specialized")
        counter = builder.global_scratch(GlobalScratch.COUNTERS) if self.kernel.causal_bound else "nullptr"
        settings = ", ".join(
            [
                *map(str, (*code.stages, _SECTION_BYTES)),
                flag(code.q_in_registers),
                flag(self._scores.has_key_terms),
            ]
        )
        return [
            *declare_sizes(builder, {"batches": self._batch}),
            *self._scores.prefetch_functors(builder),
            f"SpecializedAttention<GemmQK, GemmPV, Softmax, Query, Key, Value, {settings}>::run(",
            f"    params, batches, {counter}, load_query, load_key, load_value, key_terms, bias, bias_pair);",
        ]
