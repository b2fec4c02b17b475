"""Builds one kernel's dispatch: a rule for each new range of sizes, and a variant for each new key."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from onnxfuse._codegen.generator import Generator, Schedule
from onnxfuse._codegen.guards import AnySizes, CoarseSizes, ExactSizes, SizeGuards
from onnxfuse._lowering.kernel_ir.kernels import extent_of
from onnxfuse._plan.tuning import Place, Tuning
from onnxfuse._plan_ir.host_expr import Sizes
from onnxfuse._plan_ir.launches import Dispatch, Variant
from onnxfuse._symbolic.expression import evaluate

_MOST_RULES = 512  # past that the older half goes, and is made again if its sizes return


class Specializer:
    """The variant for given sizes never depends on which sizes came before. `function` is the fused op's."""

    def __init__(self, generator: Generator[Any, Any], function: str | None, tuning: Tuning) -> None:
        self.generator, self.function, self._tuning = generator, function, tuning
        kernel = generator.kernel
        self.dispatch = Dispatch(kernel.kind, kernel.precision, tuple(map(str, generator.symbols)))
        self._variants: dict[Hashable, Variant] = {}

    def variant_at(self, sizes: Sizes, guards_at: type[SizeGuards] = SizeGuards) -> Variant:
        """Adds a rule to `dispatch` if none covers `sizes`. A build's guards never drop one."""
        if (variant := self.dispatch.select(sizes)) is None:
            guards = guards_at(sizes)
            tuned = self._tuning.schedule(self.function, self.generator, guards)
            variant = self._variant(self.generator.select(guards, tuned))
            dispatch = self.dispatch
            if len(dispatch.rules) >= _MOST_RULES and guards_at is not CoarseSizes:
                dispatch = replace(dispatch, rules=dispatch.rules[_MOST_RULES // 2 :])
            self.dispatch = dispatch.with_rule(guards.conditions, variant)
        return variant

    def sketch(self) -> "Specializer":
        """One to try sizes on. It has the rules so far and shares the variants, but adds no rule here."""
        other = Specializer(self.generator, self.function, Tuning())
        other.dispatch, other._variants = self.dispatch, self._variants
        return other

    def completed(self) -> Dispatch:
        """`dispatch`, with a last rule that accepts any size."""
        if self.dispatch.rules and not self.dispatch.rules[-1].conditions:
            return self.dispatch
        return self.dispatch.with_rule((), self._variant(self.generator.select(AnySizes())))

    def forced(self, sizes: Sizes, schedule: Schedule[Any]) -> Dispatch:
        """A dispatch that runs one of the generator's candidates at `sizes`."""
        guards = ExactSizes(sizes)
        variant = self._variant(self.generator.select(guards, schedule))
        return replace(self.dispatch, variants=(), rules=()).with_rule(guards.conditions, variant)

    def place(self, sizes: Sizes) -> Place:
        kernel = self.generator.kernel
        extents = tuple(evaluate(extent_of(axes), sizes) for axes in kernel.loops)
        return Place(self.function or "", kernel.kind, extents)

    def _variant(self, key: Hashable) -> Variant:
        if key not in self._variants:
            self._variants[key] = self.generator.generate(key)
        return self._variants[key]
