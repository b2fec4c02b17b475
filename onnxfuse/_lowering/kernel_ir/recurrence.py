"""The kernel that runs all the steps of a recurrence."""

from dataclasses import dataclass

from onnxfuse._ir.scalar import Read, Scalar
from onnxfuse._lowering.kernel_ir.kernels import Axes, Kernel, Work, extent_of, values_of
from onnxfuse._symbolic.expression import Dim, evaluate

EACH_STEP, FINAL = 0, 1  # `Store.part`


@dataclass(frozen=True)
class RecurrenceStage:
    """products[n] = sum over k of states[source][k] * weight[n, k], with n over the gates and their units."""

    source: int
    n: Axes
    weight: Scalar
    products: tuple[Read, ...]  # of each gate
    updated: tuple[Scalar, ...]  # each state afterwards

    @property
    def columns(self) -> int:
        return evaluate(extent_of(self.n), {})


@dataclass(frozen=True)
class RecurrenceKernel(Kernel):
    """The first `forward` of the `directions` count `time` up, and the others count it down."""

    time: Axes
    directions: Axes
    batch: Axes
    units: Axes
    k: Axes
    forward: int
    states: tuple[Read, ...]  # their current values
    initial: tuple[Scalar, ...]
    stages: tuple[RecurrenceStage, ...]
    result: Read | None  # the first state after a step, if that is stored

    @property
    def unit_count(self) -> int:
        return evaluate(extent_of(self.units), {})

    @property
    def loops(self) -> list[Axes]:
        return [self.time, self.directions, self.batch, self.units]

    @property
    def work(self) -> list[Work]:
        state = self.directions + self.batch + self.units
        return [
            Work(state, self.initial + values_of(self.stores_of(FINAL))),
            *(Work(self.directions + x.n + self.k, (x.weight,)) for x in self.stages),
            *(Work(self.time + state, x.updated) for x in self.stages),
            Work(self.time + state, values_of(self.stores_of(EACH_STEP))),
        ]

    @property
    def supplied(self) -> tuple[Scalar, ...]:
        products = (x for stage in self.stages for x in stage.products)
        return (*self.states, *products, *filter(None, [self.result]))

    @property
    def gemm_flops(self) -> Dim:
        columns = sum(stage.columns for stage in self.stages)
        return 2 * extent_of(self.time, self.directions, self.batch, self.k) * columns
