"""Fills the hooks of the attention template."""

import math
from functools import cached_property

from onnx_ir import DataType

from onnxfuse._codegen.attention_weights import bind_unnormalized
from onnxfuse._codegen.launch import Choice, KernelCall, Sizes
from onnxfuse._ir.scalar import Apply, Constant, Scalar, constant, walk
from onnxfuse._lowering.kernel_ir.kernels import AttentionKernel, extent_of
from onnxfuse._symbolic.expression import Variable, evaluate
from onnxfuse._targets.cpu.arch import PITCH, Tile
from onnxfuse._targets.cpu.codegen import printer
from onnxfuse._targets.cpu.codegen.builder import Function, KernelBuilder, hook
from onnxfuse._targets.cpu.codegen.emitter import ExprEmitter, Frame
from onnxfuse._targets.cpu.codegen.gemm.operands import fill_panel, fill_row
from onnxfuse._targets.cpu.codegen.sweep import Sweep
from onnxfuse._targets.cpu.codegen.template import Template, ceil_div

_BLOCK_KEYS, _MOST_QUERIES = 256, 768
# Each task copies all the keys and values, which takes about as long as this many queries.
_COPYING = 16
_FLOAT = DataType.FLOAT


def _number(value: float) -> str:
    return printer.number(constant(value, _FLOAT))


class AttentionTemplate(Template[AttentionKernel]):
    def calls(self, sizes: Sizes, choice: Choice | None = None) -> list[KernelCall]:
        batch, queries, _, depth, width = (evaluate(extent_of(axes), sizes) for axes in self.kernel.loops)
        tile, panel, lanes = self.tile.rows, self.tile.panel, self.arch.lanes
        threads, fewest = self.arch.threads, ceil_div(queries, _MOST_QUERIES)

        def time(share: int) -> int:
            return ceil_div(batch * ceil_div(queries, share), threads) * (min(share, queries) + _COPYING)

        share = min(
            (ceil_div(queries, count * tile) * tile for count in range(fewest, fewest + threads)), key=time
        )
        # As attention.h lays it out.
        columns = ceil_div(width, panel) * panel
        floats = panel * PITCH + _BLOCK_KEYS * (tile + depth + lanes + columns + len(self._per_key))
        floats += share * (ceil_div(depth, lanes) * lanes + columns + 2 * lanes)
        words = f"{share} queries x {_BLOCK_KEYS} keys" + ", hidden keys skipped" * bool(
            self.kernel.causal_bound
        )
        function = self.function(None, self._write)
        return [
            function.call(sizes, words, batch * ceil_div(queries, share), 4 * floats, block_queries=share)
        ]

    @cached_property
    def tile(self) -> Tile:
        return self.arch.tile_for([extent_of(self.kernel.v_head_dim)], _BLOCK_KEYS)

    @cached_property
    def _per_key(self) -> list[Scalar]:
        """Parts of the score that all queries share, as a padding mask is. They are worked out once."""
        kernel = self.kernel

        def is_shared(x: Scalar) -> bool:
            return x.variables.isdisjoint(kernel.queries) and kernel.product not in walk([x])

        found = walk([kernel.score], lambda x: x is kernel.product or is_shared(x))
        return [
            x
            for x in found
            if is_shared(x)
            and isinstance(x, Apply)
            and kernel.keys[0] in x.variables
            and x.dtype in (_FLOAT, DataType.BOOL)
        ]

    def _fill_per_key(self, builder: KernelBuilder, head: Frame) -> list[str]:
        emitter = self._over_keys(builder, head).emitter()
        for number, x in enumerate(self._per_key):
            emitter.add(
                f"store_f32(to + {number} * BLOCK_KEYS + (key - first), (vf32){emitter.value(x)}, LANES);"
            )
        return emitter.lines() if self._per_key else []

    def _write(self, builder: KernelBuilder) -> Function:
        kernel, reach = self.kernel, self.kernel.causal_bound
        head = self.frame.at(Variable("batch", extent_of(kernel.batch)).expr, kernel.batch)
        frame = head.at(Variable("query", extent_of(kernel.queries)).expr, kernel.queries)
        keys, some_keys = builder.extent(extent_of(kernel.keys)), (kernel.keys, "first", "end")
        depth, columns = (
            (kernel.head_dim, "0", "DEPTH"),
            (kernel.v_head_dim, "column", "at_most(column + PANEL, WIDTH)"),
        )
        constants = {
            "DEPTH": extent_of(kernel.head_dim),
            "WIDTH": extent_of(kernel.v_head_dim),
            "BLOCK_KEYS": _BLOCK_KEYS,
            "PER_KEY": len(self._per_key),
            "SHIFTED": int(kernel.is_shifted),
            "DROWNED": _number(reach.mask_threshold if reach else 0),
        }
        seeing = ExprEmitter(builder, frame)
        seen = seeing.index(seeing.placed(reach.keys)) if reach else keys
        row, stretch = "Index batch, Index query", "Index first, Index end"
        hooks = [
            *(f"#define {name} {value}" for name, value in constants.items()),
            "",
            *hook(
                "void", "fill_query", f"{row}, f32* to", fill_row(builder, frame, kernel.query, _FLOAT, depth)
            ),
            *hook(
                "void",
                "fill_keys",
                f"Index batch, {stretch}, f32* room, f32* spare",
                fill_panel(builder, head, kernel.key, _FLOAT, depth, some_keys),
            ),
            *hook(
                "void",
                "fill_values",
                f"Index batch, {stretch}, Index column, f32* room, f32* spare",
                fill_panel(builder, head, kernel.value, _FLOAT, some_keys, columns),
            ),
            *hook(
                "void", "fill_per_key", f"Index batch, {stretch}, f32* to", self._fill_per_key(builder, head)
            ),
            *hook("Index", "reach", row, [*seeing.lines(), f"return {seen};"]),
            *hook(
                "vf32",
                "score",
                f"{row}, {stretch}, f32* row, const f32* per_key",
                self._score(builder, frame),
            ),
            *hook("void", "weigh", f"{row}, {stretch}, f32* row", self._weigh(builder, frame)),
            *hook("f32", "result_of_nan", row, self._result_of_nan(builder, frame)),
            *hook("void", "epilogue", f"{row}, const f32* results", self._epilogue(builder, frame)),
        ]
        queries, share = builder.extent(extent_of(kernel.queries)), builder.setting("block_queries")
        body = [f"run_attention(call, task, {queries}, {keys}, {share});"]
        return builder.finish(kernel.kind, body, hooks, "attention/attention")

    def _over_keys(
        self, builder: KernelBuilder, frame: Frame, first: str = "first", end: str = "end"
    ) -> Sweep:
        return Sweep(builder, frame, self.kernel.keys, [], "key", first, end)

    def _score(self, builder: KernelBuilder, frame: Frame) -> list[str]:
        kernel, sweep = self.kernel, self._over_keys(builder, frame)
        emitter, scaling = sweep.emitter(), f" * {_number(kernel.scale)}" * (kernel.scale != 1)
        emitter.compute(kernel.product, f"load_f32(row + (key - first), LANES){scaling}")
        for number, x in enumerate(self._per_key):
            loaded = f"load_f32(per_key + {number} * BLOCK_KEYS + (key - first), LANES)"
            emitter.compute(x, f"(v{printer.lane_type(x.dtype)}){loaded}")
        for x in walk([kernel.score], lambda x: x is kernel.product):
            match x:
                # The product is already inexact, and a true division would cost more than the exponential.
                case Apply(function="div", operands=(numerator, Constant(value=divisor))):
                    if numerator is kernel.product and 1e-30 < abs(divisor) < 1e30:
                        emitter.compute(x, f"{emitter.value(numerator)} * {_number(1 / float(divisor))}")
        scores = sweep.only_live(emitter.value(kernel.score), "f32", "splat_f32(-INFINITE)")
        emitter.add(f"const vf32 scores = {scores};")
        emitter.add("store_f32(row + (key - first), scores, LANES);")
        emitter.add("top = larger(scores, top);")
        return ["vf32 top = splat_f32(-INFINITE);", *emitter.lines(), "return top;"]

    def _weigh(self, builder: KernelBuilder, frame: Frame) -> list[str]:
        emitter = self._over_keys(builder, frame).emitter()
        emitter.compute(self.kernel.probability, "load_f32(row + (key - first), LANES)")
        power = emitter.value(self.kernel.probability)
        bind_unnormalized(emitter, self.kernel, power, "splat_i32(0)")
        emitter.add(f"store_f32(row + (key - first), {emitter.value(self.kernel.weight)}, LANES);")
        return emitter.lines() if emitter.value(self.kernel.weight) != power else []

    def _result_of_nan(self, builder: KernelBuilder, frame: Frame) -> list[str]:
        emitter = self._over_keys(builder, frame, "0", builder.extent(extent_of(self.kernel.keys))).emitter()
        emitter.compute(self.kernel.probability, printer.literal(constant(math.nan, _FLOAT)))
        weight = emitter.value(self.kernel.weight)
        emitter.for_each_lane(lambda: f"if ({weight}[lane] != {weight}[lane]) return NOT_A_NUMBER;")
        return [*emitter.lines(), "return 0;"]

    def _epilogue(self, builder: KernelBuilder, frame: Frame) -> list[str]:
        kernel = self.kernel
        sweep = Sweep(
            builder, frame, kernel.v_head_dim, self.accesses([], kernel.stores), "column", "0", "WIDTH"
        )
        emitter = sweep.emitter()
        emitter.compute(kernel.result, f"load_f32(results + {sweep.position}, {sweep.count})")
        for store in kernel.stores:
            emitter.store(store)
        return emitter.lines()
