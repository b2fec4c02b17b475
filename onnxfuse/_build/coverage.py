"""Finds the plans and the variants that a partition needs at sizes that nobody has shown it yet.

A session plans again when sizes fail its guards. A library cannot, so the build tries sizes in its place.
A size that is never tried can cost speed or be refused. It cannot be wrong: the guards are compiled too.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfuse._build import samples
from onnxfuse._build.samples import Sample
from onnxfuse._codegen.guards import CoarseSizes
from onnxfuse._graph.edges import reads
from onnxfuse._graph.onnx_runtime import extract, open_session, run_session
from onnxfuse._graph.tracing.example_bodies import ExampleTrace
from onnxfuse._graph.tracing.probe import Prober
from onnxfuse._graph.tracing.trace import Trace
from onnxfuse._plan.partition import Partition
from onnxfuse._plan.program import Program
from onnxfuse._plan.signature import TensorSpec, TensorSpecs, example_spec
from onnxfuse._plan_ir.plan import ExecutionPlan
from onnxfuse._support.errors import InputError

# For each stage of the search.
_MOST_PLANS, _MOST_TRACES = 12, 64
_PLAN_SAMPLES, _VARIANT_SAMPLES = 64, 1000


@dataclass(frozen=True)
class Coverage:
    plans: list[Partition]
    has_gaps: bool  # sizes that the nodes can run, and that no plan accepts
    is_guessed: bool  # its inputs' ranks and sizes follow from data or from other nodes
    has_refused: bool  # some sizes, which the nodes seem to reject too


def specs_in(trace: Trace) -> TensorSpecs:
    return lambda value: example_spec(trace, value)


def cover(program: Program, own: range, examples: Sequence[ExampleTrace]) -> Coverage:
    """Plans for the nodes at the positions `own`, starting from the sizes that they have in `examples`."""
    nodes, constants = program.context.nodes[own.start : own.stop], program.context.constants
    made = {x for node in nodes for x in node.outputs}
    inputs = {x: None for node in nodes for x in reads(node) if x not in made and x not in constants}
    seeds = [{x: example_spec(example.trace, x) for x in inputs} for example in examples]
    search = _Search(program, own)

    def ordinary() -> Iterator[Sample | None]:
        yield from seeds
        yield from samples.with_other_declared_sizes(program, seeds[0])
        yield from samples.with_unrelated_sizes(program, search.plans[0], seeds[0])
        for partition in search.plans:  # which grows meanwhile
            for sizes in samples.spread_sizes(partition, _PLAN_SAMPLES, samples.sizes_near_guards(partition)):
                yield samples.inputs_at(partition, sizes)
            yield from samples.with_broadcasts(program, partition)

    search.stage(ordinary())
    search.has_gaps |= any(x.trace.shape_env.fixed_bits for x in search.plans)
    # Empty tensors come last, since each combination of them takes a plan. One empty axis is ordinary, as
    # in a decoder's first step. Two are not worth a copy of the weights.
    firsts = search.plans[: len(seeds)]
    empties = [
        [samples.inputs_at(x, y) for x in firsts for y in samples.with_zeros(x, count)] for count in (1, 2)
    ]
    before = len(search.plans)
    search.stage(empties[0])
    has_gaps = search.has_gaps
    search.stage(empties[1], most_plans=before + _MOST_PLANS - len(search.plans), probes=False)
    return Coverage(
        plans=search.plans,
        has_gaps=has_gaps,
        is_guessed=not all(map(program.is_input, inputs)) or any(x.elements for x in firsts[0].plan.inputs),
        has_refused=search.has_gaps or bool(search.refusals),
    )


def complete_plan(partition: Partition) -> ExecutionPlan:
    """The plan with the variants that sizes select, and last for each kernel one that accepts any size."""
    partition.plan_at(partition.trace.shape_env.hints)  # first, so that the stated shape has the first rule
    allowed = list(filter(partition.plan.allows, samples.spread_sizes(partition, _VARIANT_SAMPLES)))
    for specializer in partition.specializers:
        distinct = {tuple(x[name] for name in specializer.dispatch.symbols): x for x in allowed}
        for sizes in distinct.values():
            specializer.variant_at(sizes, CoarseSizes)
    return partition.complete_plan()


class _Search:
    def __init__(self, program: Program, own: range) -> None:
        self._program, self._own = program, own
        self.plans: list[Partition] = []
        # Traces that end at a node without a kernel. They do so at all the sizes that their guards allow.
        self.refusals: list[Partition] = []
        self.has_gaps = False
        self._session: Any = None

    def stage(
        self, tried: Iterable[Sample | None], most_plans: int = _MOST_PLANS, probes: bool = True
    ) -> None:
        limit = len(self.plans) + most_plans
        for sample in itertools.islice(filter(self._is_new, tried), _MOST_TRACES):
            assert sample is not None
            try:
                partition = self._program.partition(self._own.start, sample.get, self._own.stop)
            except InputError:
                if not self.plans:
                    raise
                continue
            if partition.fallback:
                self.refusals.append(partition)
                self.has_gaps = self.has_gaps or (probes and self._can_run(sample, partition))
            elif len(self.plans) < limit:
                self.plans.append(partition)
            else:
                self.has_gaps = True
                return

    def _is_new(self, sample: Sample | None) -> bool:
        return sample is not None and not any(_suits(x, sample) for x in (*self.plans, *self.refusals))

    def _can_run(self, sample: Sample, refusal: Partition) -> bool:
        """A trace ends alike at sizes that are invalid and at those that only lack a kernel."""
        assert refusal.fallback
        specs = {value: x for value, x in sample.items() if x}
        # Nothing out for nothing in, as for an empty batch, is not worth a copy of the weights.
        is_empty = [self._program.is_input(value) and 0 in x.shape for value, x in specs.items()]
        if is_empty and all(is_empty):
            return False
        # The node alone fails sooner, and usually does.
        if not Prober(self._program.model).outputs(refusal.trace, next(iter(refusal.fallback.reasons))):
            return False
        if len(specs) < len(sample) or not self.plans:
            return True
        try:
            session = self._session = self._session or self._open(specs)
            results = run_session(
                session, None, {value.name or "": _array_like(x) for value, x in specs.items()}
            )
        except InputError:
            return False
        return not any(is_empty) or all(np.size(x) for x in results)

    def _open(self, specs: Mapping[ir.Value, TensorSpec]) -> Any:
        """The partition's nodes alone, in ONNX Runtime."""
        context, types = self._program.context, {value: ir.TensorType(x.dtype) for value, x in specs.items()}
        nodes, results = context.nodes[self._own.start : self._own.stop], list(self.plans[0].graph.results)
        return open_session(
            extract(self._program.model, nodes, types, results, context.constants), optimize=False
        )


def _array_like(x: TensorSpec) -> np.ndarray:
    """Ones are valid as a count, a scale and a divisor."""
    return np.full(x.shape, np.reshape(x.elements(), x.shape) if x.elements else 1, x.dtype.numpy())


def _suits(partition: Partition, sample: Sample) -> bool:
    specs = []
    for value, expected in zip(partition.inputs, partition.plan.inputs, strict=True):
        x = sample.get(value)
        elements = tuple(x.elements()) if x and x.elements and expected.elements is not None else None
        specs.append(x and (x.dtype, x.shape, elements))
    return partition.plan.sizes_for(specs) is not None
