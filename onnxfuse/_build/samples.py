"""The input sizes that a build tries, in place of the runs that would teach a session."""

import contextlib
import itertools
import random
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

import onnx_ir as ir

from onnxfuse._graph.tracing.infer import declared
from onnxfuse._plan.partition import Partition
from onnxfuse._plan.program import Program
from onnxfuse._plan.signature import TensorSpec
from onnxfuse._plan_ir.host_expr import Evaluator, Sizes, postorder

_MOST_SPLIT_AXES, _MOST_GROUPS = 16, 32
_LARGEST_SIZE = 2**24  # a guard's larger constants only keep integers from wrapping
# Each power of two, with an odd neighbour and ones that only 2, 4 and 8 divide.
_SIZES = sorted({2**power + more for power in range(14) for more in (0, 1, 2, 4, 8)})

Sample = Mapping[ir.Value, TensorSpec | None]
_Axes = list[tuple[ir.Value, int]]


def spread_sizes(partition: Partition, count: int, more: Sequence[int] = ()) -> Iterator[Sizes]:
    """Each symbol varied alone, and then `count` random choices for them all."""
    hints = hints_of(partition)
    choices = {name: [*_SIZES, hint + 1, 2 * hint, 3 * hint, *more] for name, hint in hints.items()}
    yield from (hints | {name: size} for name, sizes in choices.items() for size in sizes)
    generator = random.Random(0)
    for _ in range(count if len(hints) > 1 else 0):
        # Small sizes are where most choices change.
        top = generator.choice([4, 12, len(_SIZES)])
        yield {name: generator.choice([hint, *choices[name][:top]]) for name, hint in hints.items()}


def sizes_near_guards(partition: Partition) -> list[int]:
    """A guard changes its answer around its own constants, or their multiples."""
    guards = partition.plan.guards
    operands = (x for op in postorder(guard.value for guard in guards) for x in op.operands)
    bounds = (x for guard in guards for x in (guard.low, guard.high))
    constants = {abs(x) for x in (*operands, *bounds) if isinstance(x, int)}
    sizes = {times * x + more for x in constants for times in (1, 2) for more in (-1, 0, 1)}
    return sorted(x for x in sizes if 0 < x <= _LARGEST_SIZE)


def with_zeros(partition: Partition, count: int) -> Iterator[Sizes]:
    """Each choice of `count` symbols at 0."""
    hints = hints_of(partition)
    for names in itertools.combinations(hints, count):
        for size in (None, 1, 2):
            yield {name: 0 if name in names else size or hint for name, hint in hints.items()}


def inputs_at(partition: Partition, sizes: Sizes) -> Sample | None:
    inputs = partition.plan.inputs
    with contextlib.suppress(ZeroDivisionError):
        numbers = iter(Evaluator(x for one in inputs for x in (*one.shape, *(one.elements or ())))(sizes))
        sample = {}
        for value, x in zip(partition.inputs, inputs, strict=True):
            assert x.dtype
            shape = tuple(itertools.islice(numbers, len(x.shape)))
            elements = list(itertools.islice(numbers, len(x.elements or ())))
            sample[value] = TensorSpec(x.dtype, shape, None if x.elements is None else elements.copy)
        return sample if all(size >= 0 for x in sample.values() for size in x.shape) else None
    return None


def with_other_declared_sizes(program: Program, seed: Sample) -> Iterator[Sample]:
    """Exporters also give one name to sizes that may differ, and a plan takes equal sizes for one."""
    groups = _declared_axes(program, seed)
    if sum(map(len, groups)) <= _MOST_SPLIT_AXES:
        groups += [[x] for group in groups if len(group) > 1 for x in group]
    for group in groups[:_MOST_GROUPS]:
        yield _resized(seed, ((value, axis, _shape(seed, value)[axis] + 1) for value, axis in group))


def with_unrelated_sizes(program: Program, partition: Partition, seed: Sample) -> Iterator[Sample]:
    """All declared sizes small, and then each one large. Those that the plan fixes, as a head size, stay.

    A plan hides a size that it derives from others, as a total length from a cache that grows. With a cache
    of fixed size, that total is free.
    """
    fixed = {
        (value, axis)
        for value, x in zip(partition.inputs, partition.plan.inputs, strict=True)
        for axis, dim in enumerate(x.shape)
        if isinstance(dim, int)
    }
    groups = [x for x in _declared_axes(program, seed) if fixed.isdisjoint(x)]
    if len(groups) > 1:
        yield (small := _resized(seed, ((value, axis, 2) for group in groups for value, axis in group)))
        for group in groups[:_MOST_GROUPS]:
            yield _resized(small, ((value, axis, 256) for value, axis in group))


def with_broadcasts(program: Program, partition: Partition) -> Iterator[Sample]:
    """Each declared size at 1 beside larger ones. No symbol shows these, since a plan equates such sizes."""
    if sample := inputs_at(partition, {name: max(hint, 2) for name, hint in hints_of(partition).items()}):
        for group in _declared_axes(program, sample)[:_MOST_GROUPS]:
            yield _resized(sample, ((value, axis, 1) for value, axis in group))


def hints_of(partition: Partition) -> dict[str, int]:
    hints = {str(symbol): hint for symbol, hint in partition.trace.shape_env.hints.items()}
    return {name: hints[name] for name in partition.plan.symbols}


def _declared_axes(program: Program, sample: Sample) -> list[_Axes]:
    """The symbolic axes of the model's inputs, grouped by their names."""
    axes: dict[Hashable, _Axes] = defaultdict(list)
    for value in filter(program.is_input, sample):
        if guess := declared(value):
            for axis, dim in enumerate(guess.shape[: len(_shape(sample, value))]):
                if not isinstance(dim, int):
                    axes[dim or (value, axis)].append((value, axis))
    return list(axes.values())


def _shape(sample: Sample, value: ir.Value) -> tuple[int, ...]:
    return spec.shape if (spec := sample[value]) else ()


def _resized(sample: Sample, changes: Iterable[tuple[ir.Value, int, int]]) -> Sample:
    resized = dict(sample)
    for value, axis, size in changes:
        spec = resized[value]
        assert spec
        resized[value] = TensorSpec(spec.dtype, (*spec.shape[:axis], size, *spec.shape[axis + 1 :]))
    return resized
