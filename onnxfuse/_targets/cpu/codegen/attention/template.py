"""Generates the functors of attention.h."""

import math
from functools import partial
from typing import Any, NamedTuple

from onnx_ir import DataType

from onnxfuse._codegen.attention_weights import bind_unnormalized
from onnxfuse._codegen.function import KernelFunction
from onnxfuse._codegen.generator import Schedule
from onnxfuse._codegen.guards import SizeGuards
from onnxfuse._codegen.text import braced
from onnxfuse._ir.scalar import Apply, Constant, Read, Scalar, constant, walk
from onnxfuse._lowering.kernel_ir.kernels import AttentionKernel, extent_of
from onnxfuse._plan_ir.host_expr import HostExpr, ceil_div, host, round_up
from onnxfuse._plan_ir.launches import Launch, Text, Variant
from onnxfuse._support.locks import cached_property
from onnxfuse._symbolic.expression import Variable, divide_exactly, terms_of
from onnxfuse._targets.cpu.arch import PACK_LD, MicroTile
from onnxfuse._targets.cpu.codegen import printer
from onnxfuse._targets.cpu.codegen.attention import blocking
from onnxfuse._targets.cpu.codegen.builder import KernelBuilder, functor
from onnxfuse._targets.cpu.codegen.emitter import ExprEmitter, Frame
from onnxfuse._targets.cpu.codegen.gemm.packing import k_pack_of, pack_dense, pack_panel, pack_row
from onnxfuse._targets.cpu.codegen.gemm.template import multiplies_pairs
from onnxfuse._targets.cpu.codegen.template import Template, even_block
from onnxfuse._targets.cpu.codegen.vector_loop import VectorLoop, stride_along

_BLOCK_WORDS = 256  # of keys, which is twice as many in bfloat16
_MOST_FEW_QUERIES = 8
_MOST_UNSPLIT_KEYS = 512  # beyond which a decode step's few heads would leave threads idle
_KEY_RANGE = "Index first, Index end"
_FLOAT = DataType.FLOAT


def _number(value: float) -> str:
    return printer.number(constant(value, _FLOAT))


class AttentionKey(NamedTuple):
    block_queries: HostExpr  # the most that one task takes
    few_queries: int = 0
    splits_keys: bool = False


class AttentionTemplate(Template[AttentionKernel, AttentionKey]):
    def select(self, sizes: SizeGuards, tuned: Schedule[Any] | None = None) -> AttentionKey:
        if self._few_queries and sizes.at_most(extent_of(self.kernel.queries), self._few_queries):
            is_long = sizes.at_least(extent_of(self.kernel.keys), _MOST_UNSPLIT_KEYS + 1)
            return AttentionKey(self.tile.mr, self._few_queries, is_long)
        return AttentionKey(self._block_queries(sizes))

    @cached_property
    def _few_queries(self) -> int:
        """Those of one token, if the keys have a length of their own and lie in rows. Otherwise 0."""
        kernel, queries = self.kernel, extent_of(self.kernel.queries)
        count = max(sum(factor for _, factor in terms_of(queries)), 1)
        in_rows = all(
            isinstance(x, Read) and stride_along(self.builder(), self.frame, x, along) == 1
            for x, along in ((kernel.key, kernel.head_dim), (kernel.value, kernel.v_head_dim))
        )
        may_decode = divide_exactly(queries, extent_of(kernel.keys)) is None
        return count if in_rows and may_decode and count <= min(self.tile.mr, _MOST_FEW_QUERIES) else 0

    def _block_queries(self, sizes: SizeGuards) -> HostExpr:
        batch, queries = map(extent_of, (self.kernel.batch, self.kernel.queries))
        if self.arch.is_portable:
            return blocking.block_queries_at_run_time(
                host(batch), host(queries), self.tile.mr, self.arch.run_threads
            )
        return blocking.block_queries(
            sizes.upper_bound(batch), sizes.upper_bound(queries), self.tile.mr, self.arch.threads
        )

    def generate(self, key: AttentionKey) -> Variant:
        batch, queries, keys, head_dim, v_head_dim = (host(extent_of(axes)) for axes in self.kernel.loops)
        mr, nr, lanes = self.tile.mr, self.tile.nr, self.arch.lanes
        block_queries = even_block(queries, key.block_queries, mr)
        # Must match the scratch layout in attention.h.
        columns = round_up(v_head_dim, nr)
        block_keys = _BLOCK_WORDS * k_pack_of(self._operand_dtype(key.few_queries))
        floats = nr * PACK_LD + block_keys * (2 * mr + head_dim + lanes + columns + len(self._per_key))
        floats += block_queries * (round_up(head_dim, lanes) + columns + 2 * lanes)
        skipping = ", masked keys skipped" if self.kernel.causal_bound else ""
        function = self.function(key.few_queries, partial(self._write, few_queries=key.few_queries))
        splits = ceil_div(keys, block_keys) if key.splits_keys else 0

        def launch(schedule: str | Text, tasks: HostExpr, is_split: int = 0) -> Launch[HostExpr]:
            settings = {"block_queries": block_queries, "splits": splits, "is_split": is_split}
            return function.launch(schedule, tasks, shared_bytes=4 * floats, settings=settings)

        words = (key.few_queries or block_queries, f" queries x {block_keys} keys{skipping}")
        tasks = batch * ceil_div(queries, block_queries)
        launches = (
            [launch((*words, ", split-KV"), tasks * splits, is_split=1), launch("merges the splits", tasks)]
            if key.splits_keys
            else [launch(words, tasks)]
        )
        partials = (
            {"partials": batch * splits * queries * 4 * (columns + 2 * lanes)} if key.few_queries else {}
        )
        is_float = self._operand_dtype(key.few_queries) == _FLOAT
        return self.variant(*launches, arithmetic="float" if is_float else "half", **partials)

    @cached_property
    def tile(self) -> MicroTile:
        return self.arch.tile_for([extent_of(self.kernel.v_head_dim)], _BLOCK_WORDS)

    def _operand_dtype(self, few_queries: int) -> DataType:
        return DataType.BFLOAT16 if multiplies_pairs(self.kernel) and not few_queries else _FLOAT

    @cached_property
    def _per_key(self) -> list[Scalar]:
        """Subexpressions of the score that no query affects, such as a padding mask. Computed once."""
        kernel = self.kernel

        def is_per_key(x: Scalar) -> bool:
            return x.variables.isdisjoint(kernel.queries) and kernel.qk not in walk([x])

        found = walk([kernel.score], lambda x: x is kernel.qk or is_per_key(x))
        return [
            x
            for x in found
            if is_per_key(x)
            and isinstance(x, Apply)
            and kernel.keys[0] in x.variables
            and x.dtype in (_FLOAT, DataType.BOOL)
        ]

    def _compute_per_key(self, builder: KernelBuilder, head: Frame) -> list[str]:
        emitter = self._over_keys(builder, head).emitter()
        for number, x in enumerate(self._per_key):
            emitter.add(
                f"store_f32(to + {number} * BLOCK_KEYS + (key - first), (vf32){emitter.value(x)}, LANES);"
            )
        return emitter.lines() if self._per_key else []

    def _write(self, builder: KernelBuilder, few_queries: int) -> KernelFunction:
        kernel, bound = self.kernel, self.kernel.causal_bound
        head = self.frame.at(Variable("batch", extent_of(kernel.batch)).expr, kernel.batch)
        frame = head.at(Variable("query", extent_of(kernel.queries)).expr, kernel.queries)
        keys, key_range = builder.extent(extent_of(kernel.keys)), _KEY_RANGE
        dtype = self._operand_dtype(few_queries)
        weight_mod = self._weight_mod(builder, frame)
        constants = {
            "GEMM_TYPE": "GEMM_F32" if dtype == _FLOAT else "GEMM_PAIRS",
            "K_PACK": k_pack_of(dtype),
            "HAS_WEIGHT_MOD": int(bool(weight_mod)),
            "HEAD_DIM": extent_of(kernel.head_dim),
            "V_HEAD_DIM": extent_of(kernel.v_head_dim),
            "BLOCK_KEYS": _BLOCK_WORDS * k_pack_of(dtype),
            "FEW_QUERIES": few_queries,
            "PER_KEY": len(self._per_key),
            "SUBTRACTS_MAX": int(kernel.is_shifted),
            "MASK_THRESHOLD": _number(bound.mask_threshold if bound else 0),
        }
        emitter = ExprEmitter(builder, frame)
        visible = emitter.index(emitter.placed(bound.keys)) if bound else keys
        row = "Index batch, Index query"
        functors = [
            *(f"#define {name} {value}" for name, value in constants.items()),
            "",
            *functor(
                "void",
                "pack_query",
                f"{row}, f32* to",
                pack_row(builder, frame, kernel.query, dtype, (kernel.head_dim, "0", "HEAD_DIM")),
            ),
            *(self._row_loaders(builder, head) if few_queries else self._packers(builder, head, dtype)),
            *functor(
                "void",
                "compute_per_key",
                f"Index batch, {key_range}, f32* to",
                self._compute_per_key(builder, head),
            ),
            *functor("Index", "causal_bound", row, [*emitter.lines(), f"return {visible};"]),
            *functor(
                "vf32",
                "score_mod",
                f"{row}, {key_range}, f32* row, const f32* per_key",
                self._score_mod(builder, frame),
            ),
            *functor("void", "weight_mod", f"{row}, {key_range}, f32* row", weight_mod),
            *functor("f32", "nan_row_result", row, self._nan_row_result(builder, frame)),
            *functor("void", "epilogue", f"{row}, const f32* output", self._epilogue(builder, frame)),
        ]
        queries, block_queries = builder.extent(extent_of(kernel.queries)), builder.setting("block_queries")
        split_kv = "0, 0, 0"
        if few_queries:
            partials = builder.scratch("partials", "void")
            split_kv = f"{builder.setting('is_split')}, {builder.setting('splits')}, {partials}"
        body = [f"run_attention(call, task, {queries}, {keys}, {block_queries}, {split_kv});"]
        return builder.finish(kernel.kind, body, functors, "attention/attention")

    def _packers(self, builder: KernelBuilder, head: Frame, dtype: DataType) -> list[str]:
        kernel, block, buffers = self.kernel, (self.kernel.keys, "first", "end"), "f32* packed, f32* staging"
        keys = pack_panel(builder, head, kernel.key, dtype, (kernel.head_dim, "0", "HEAD_DIM"), block)
        columns = kernel.v_head_dim, "column", "index_min(column + NR, V_HEAD_DIM)"
        values = pack_panel(builder, head, kernel.value, dtype, block, columns)
        return [
            *functor("void", "pack_keys", f"Index batch, {_KEY_RANGE}, {buffers}", keys),
            *functor("void", "pack_values", f"Index batch, {_KEY_RANGE}, Index column, {buffers}", values),
        ]

    def _row_loaders(self, builder: KernelBuilder, head: Frame) -> list[str]:
        kernel, lines = self.kernel, []
        for name, x, along in (
            ("keys", kernel.key, kernel.head_dim),
            ("values", kernel.value, kernel.v_head_dim),
        ):
            loading = pack_dense(builder, head, x, (kernel.keys, "first", "end"), along, "to", is_stream=True)
            lines += functor("void", f"load_{name}", f"Index batch, {_KEY_RANGE}, f32* to", loading)
        return lines

    def _over_keys(
        self, builder: KernelBuilder, frame: Frame, first: str = "first", end: str = "end"
    ) -> VectorLoop:
        return VectorLoop(builder, frame, self.kernel.keys, [], "key", first, end)

    def _score_mod(self, builder: KernelBuilder, frame: Frame) -> list[str]:
        """Whole vectors have a loop of their own, which needs no mask."""
        whole = VectorLoop(builder, frame, self.kernel.keys, [], "key", "first", "tail", is_whole=True)
        return [
            "vf32 row_max = splat_f32(-INFINITE);",
            "const Index tail = end - modulo(end - first, LANES);",
            *braced("", self._scores(whole)),
            *braced("if (tail < end)", self._scores(self._over_keys(builder, frame, "tail"))),
            "return row_max;",
        ]

    def _scores(self, simd: VectorLoop) -> list[str]:
        kernel = self.kernel
        emitter, scaling = simd.emitter(), f" * {_number(kernel.scale)}" * (kernel.scale != 1)
        emitter.compute(kernel.qk, f"load_f32(row + (key - first), LANES){scaling}")
        for number, x in enumerate(self._per_key):
            loaded = f"load_f32(per_key + {number} * BLOCK_KEYS + (key - first), LANES)"
            emitter.compute(x, f"(v{printer.lane_type(x.dtype)}){loaded}")
        for x in walk([kernel.score], lambda x: x is kernel.qk):
            match x:
                # Q * K^T is already inexact, and a true division would cost more than the exponential.
                case Apply(function="div", operands=(numerator, Constant(value=divisor))):
                    if numerator is kernel.qk and 1e-30 < abs(divisor) < 1e30:
                        emitter.compute(x, f"{emitter.value(numerator)} * {_number(1 / float(divisor))}")
        scores = simd.mask_tail(emitter.value(kernel.score), "f32", "splat_f32(-INFINITE)")
        emitter.add(f"const vf32 scores = {scores};")
        emitter.add("store_f32(row + (key - first), scores, LANES);")
        emitter.add("row_max = max_f32(scores, row_max);")
        return emitter.lines()

    def _weight_mod(self, builder: KernelBuilder, frame: Frame) -> list[str]:
        emitter = self._over_keys(builder, frame).emitter()
        emitter.compute(self.kernel.probability, "load_f32(row + (key - first), LANES)")
        exponential = emitter.value(self.kernel.probability)
        bind_unnormalized(emitter, self.kernel, exponential, "splat_i32(0)")
        emitter.add(f"store_f32(row + (key - first), {emitter.value(self.kernel.weight)}, LANES);")
        return emitter.lines() if emitter.value(self.kernel.weight) != exponential else []

    def _nan_row_result(self, builder: KernelBuilder, frame: Frame) -> list[str]:
        emitter = self._over_keys(builder, frame, "0", builder.extent(extent_of(self.kernel.keys))).emitter()
        emitter.compute(self.kernel.probability, printer.literal(constant(math.nan, _FLOAT)))
        weight = emitter.value(self.kernel.weight)
        emitter.for_each_lane(lambda: f"if ({weight}[lane] != {weight}[lane]) return NOT_A_NUMBER;")
        return [*emitter.lines(), "return 0;"]

    def _epilogue(self, builder: KernelBuilder, frame: Frame) -> list[str]:
        kernel = self.kernel
        simd = VectorLoop(
            builder, frame, kernel.v_head_dim, self.accesses([], kernel.stores), "column", "0", "V_HEAD_DIM"
        )
        emitter = simd.emitter()
        emitter.compute(kernel.result, f"load_f32(output + {simd.position}, {simd.count})")
        for store in kernel.stores:
            emitter.store(store)
        return emitter.lines()
