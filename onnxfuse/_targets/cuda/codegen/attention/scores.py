"""Emits the model's arithmetic between attention's two GEMMs: the functors of AttentionParams."""

import math
from collections.abc import Iterable

import numpy as np
from onnx_ir import DataType

from onnxfuse._codegen.attention_weights import bind_unnormalized
from onnxfuse._codegen.expressions import Coordinates
from onnxfuse._codegen.text import braced
from onnxfuse._ir.scalar import Apply, Constant, Read, Scalar, constant, walk
from onnxfuse._lowering.kernel_ir.kernels import AttentionKernel, extent_of
from onnxfuse._support.locks import cached_property
from onnxfuse._symbolic.expression import Variable
from onnxfuse._targets.cuda.arithmetic import Math
from onnxfuse._targets.cuda.codegen.builder import KernelBuilder, flag, functor
from onnxfuse._targets.cuda.codegen.emitter import ExprEmitter, returning
from onnxfuse._targets.cuda.codegen.printer import literal

_MIN_QK_SCALE, _MAX_QK_SCALE = 1e-20, 1e20
_PARAMETERS = "Index batch, Index query, Index key"
_AHEAD = "const Prefetched& ahead"
_PREFETCHED_TYPES = (DataType.FLOAT, DataType.BOOL)  # which a float holds exactly


def _literal(value: float) -> str:
    return literal(constant(value, DataType.FLOAT))


class Scores:
    """`coordinates` are in terms of the variables `batch`, `query` and `key`."""

    def __init__(self, kernel: AttentionKernel, coordinates: Coordinates, fastest_math: Math) -> None:
        self._kernel, self._coordinates, self._fastest_math = kernel, coordinates, fastest_math
        self._unmasked = kernel.causal_bound.score if kernel.causal_bound else kernel.score

    @cached_property
    def loads(self) -> float:
        """Per score. A load that all queries share counts half."""
        return self._loads(self._kernel.score, self._kernel.weight)

    @cached_property
    def loads_beside_key_terms(self) -> float:
        """Those that are left if key terms are computed ahead."""
        scalars = self._kernel.score, self._kernel.weight
        return self._loads(*scalars, known=map(self._key_term, scalars))

    @cached_property
    def has_key_terms(self) -> bool:
        return any(
            self._key_term(x) is not None for x in (self._kernel.score, self._unmasked, self._kernel.weight)
        )

    @property
    def arguments(self) -> str:
        """Those of AttentionParams, from `qk_scale` to `weight_of_nan`."""
        bound = self._kernel.causal_bound
        constants = (
            _literal(self._qk_scale),
            flag(bool(bound)),
            _literal(bound.mask_threshold if bound else 0),
        )
        unmasked = "unmasked_score_mod" if bound else "score_mod"
        return f"{', '.join(constants)}, causal_bound, {unmasked}, score_mod, weight, weight_of_nan"

    def functors(self, builder: KernelBuilder, prefetches: bool) -> list[str]:
        """With `prefetches`, they take what `prefetch_functors` fetch from a Prefetched."""
        kernel, bound = self._kernel, self._kernel.causal_bound

        def emitter_for(scalar: Scalar, term: str) -> ExprEmitter:
            emitter = ExprEmitter(builder, self._coordinates)
            for field, x in ((term, self._key_term(scalar)), ("bias", self._bias)):
                if prefetches and x is not None:
                    emitter.bind(x, f"(ahead.{field} != 0)" if x.dtype == DataType.BOOL else f"ahead.{field}")
            return emitter

        emitter = ExprEmitter(builder, self._coordinates)
        visible = emitter.index(emitter.placed(bound.keys)) if bound else "keys"
        lines = functor(
            "causal_bound", "Index batch, Index query", [*emitter.lines(), f"return {visible};"], "Index"
        )
        for name, score in [("score_mod", kernel.score), ("unmasked_score_mod", self._unmasked)][
            : 2 if bound else 1
        ]:
            body = self._score_mod(emitter_for(score, "score_term"), score)
            lines += functor(name, f"{_PARAMETERS}, float qk, {_AHEAD}", body)
        emitter = emitter_for(kernel.weight, "weight_term")
        bind_unnormalized(emitter, kernel, "probability", "false")
        lines += functor(
            "weight", f"{_PARAMETERS}, float probability, {_AHEAD}", returning(emitter, kernel.weight)
        )
        emitter = emitter_for(kernel.weight, "weight_term")
        emitter.bind(kernel.probability, _literal(math.nan))
        return lines + functor("weight_of_nan", f"{_PARAMETERS}, {_AHEAD}", returning(emitter, kernel.weight))

    def prefetch_functors(self, builder: KernelBuilder) -> list[str]:
        """Defines `key_terms`, `bias` and `bias_pair` for SpecializedAttention."""

        def key_terms(score: Scalar) -> list[str]:
            emitter = ExprEmitter(builder, self._coordinates)
            terms = (self._key_term(x) for x in (score, self._kernel.weight))
            values = ", ".join("0" if x is None else f"float({emitter.value(x)})" for x in terms)
            return [*emitter.lines(), f"return {{{values}}};"]

        body = key_terms(self._kernel.score)
        if self._key_term(self._unmasked) is not self._key_term(self._kernel.score):
            body = [*braced("if (is_unmasked)", key_terms(self._unmasked)), *body]
        lines = functor("key_terms", "Index batch, Index key, bool is_unmasked", body, "Pack<float, 2>")
        for name, width in (("bias", 1), ("bias_pair", 2)):
            emitter = ExprEmitter(
                builder, self._coordinates, Variable("key", extent_of(self._kernel.keys)), width
            )
            if self._bias is not None:
                emitter.for_each_lane(f"values[{emitter.lane}] = {emitter.value(self._bias)};")
            body = [f"Pack<float, {width}> values = {{}};", *emitter.lines(), "return values;"]
            lines += functor(name, _PARAMETERS, body)
        return lines

    def _reads_by_key(self, *scalars: Scalar, known: Iterable[Scalar | None] = ()) -> list[Read]:
        given = {*self._kernel.supplied, *known}
        reads = (x for x in walk(scalars, given.__contains__) if isinstance(x, Read) and x not in given)
        return [x for x in reads if self._kernel.keys[0] in x.variables]

    def _loads(self, *scalars: Scalar, known: Iterable[Scalar | None] = ()) -> float:
        reads = self._reads_by_key(*scalars, known=known)
        return sum(0.5 if x.variables.isdisjoint(self._kernel.queries) else 1 for x in reads)

    def _key_term(self, scalar: Scalar) -> Scalar | None:
        """The part of `scalar` that all queries share and that has the most loads."""
        kernel = self._kernel

        def is_shared(x: Scalar) -> bool:
            may_be = x.dtype in _PREFETCHED_TYPES and x.variables.isdisjoint(kernel.queries)
            return may_be and set(kernel.supplied).isdisjoint(walk([x]))

        parts = filter(is_shared, walk([scalar], lambda x: x in kernel.supplied or is_shared(x)))
        return max(filter(self._loads, parts), key=self._loads, default=None)

    @cached_property
    def _bias(self) -> Read | None:
        """A load that every score has, and that the queries do not share."""
        kernel = self._kernel
        common = (x for x in self._reads_by_key(kernel.score) if x in walk([self._unmasked]))
        own = (x for x in common if not x.variables.isdisjoint(kernel.queries))
        return next((x for x in own if x.dtype in _PREFETCHED_TYPES), None)

    @property
    def _qk_scale(self) -> float:
        """The positive constant by which an unmasked score is a multiple of Q K^T, or 0 if there is none."""
        score, qk_scale = self._unmasked, self._kernel.scale
        while score is not self._kernel.qk:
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
            if _MIN_QK_SCALE < qk_scale < _MAX_QK_SCALE and self._fastest_math in (Math.HALF, Math.TF32)
            else 0
        )

    def _score_mod(self, emitter: ExprEmitter, score: Scalar) -> list[str]:
        product = self._kernel.qk
        if self._kernel.scale != 1:
            emitter.for_each_lane(f"qk *= {_literal(self._kernel.scale)};")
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
