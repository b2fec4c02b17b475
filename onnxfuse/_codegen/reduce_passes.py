"""Plans the passes that a reduction kernel makes over a row, and the values that they share."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from onnxfuse._ir.scalar import Scalar, walk
from onnxfuse._lowering.kernel_ir.kernels import ReduceOp, Store


@dataclass(frozen=True)
class Accumulation:
    """One reduction within a pass."""

    reduction: ReduceOp
    number: int  # the reduction's position in its kernel
    value: Scalar

    @property
    def is_welford(self) -> bool:
        return self.value is not self.reduction.value


@dataclass
class Pass:
    accumulations: list[Accumulation] = field(default_factory=list)
    stores: list[Store] = field(default_factory=list)
    totals: list[Accumulation] = field(default_factory=list)  # reductions that continue over all rows

    @property
    def roots(self) -> list[Scalar]:
        return [*(x.value for x in self.accumulations + self.totals), *(store.value for store in self.stores)]


def plan_passes(
    reductions: Sequence[ReduceOp], stores: Sequence[Store], one_pass_variance: bool
) -> list[Pass]:
    """Puts each reduction and elementwise store in the first pass that has the results it needs."""
    passes: list[Pass] = []
    usable_from: dict[Scalar, int] = {}

    def pass_for(root: Scalar) -> int:
        number = max(usable_from.get(x, 0) for x in walk([root], usable_from.__contains__))
        passes.extend(Pass() for _ in range(number + 1 - len(passes)))
        return number

    for position, reduction in enumerate(reductions):
        value = reduction.variance_of if one_pass_variance and reduction.variance_of else reduction.value
        number = pass_for(value)
        passes[number].accumulations.append(Accumulation(reduction=reduction, number=position, value=value))
        usable_from[reduction.result] = number + 1
    for store in stores:
        number = pass_for(store.value)
        passes[number].stores.append(store)
    return passes


def reused_values(
    passes: Sequence[Pass], supplied: Collection[Scalar], varies: Callable[[Scalar], bool]
) -> dict[Scalar, int]:
    """The values that a later pass reuses, each with the pass that first computes it."""
    computed: dict[Scalar, int] = {}
    reused: dict[Scalar, int] = {}
    for number, pass_ in enumerate(passes):
        for scalar in list(walk(pass_.roots, lambda x: x in supplied or x in computed)):
            if scalar in computed:
                reused[scalar] = computed[scalar]
            elif varies(scalar):
                computed[scalar] = number
    return reused
