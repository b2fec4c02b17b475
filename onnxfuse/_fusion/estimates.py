"""Estimate what a set of nodes costs as kernels. Structurally equal sets, such as layers, are lowered once.

Estimates only steer the planner: a session lowers each region again by itself.
"""

import itertools
import math
from collections import OrderedDict
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from onnxfuse._fusion.dataflow import Dataflow
from onnxfuse._graph.passes.merge_duplicates import attribute_key
from onnxfuse._ir.scalar import Read, walk
from onnxfuse._ir.tensor import Placeholder, ShapeTensor, Tensor
from onnxfuse._lowering import cost
from onnxfuse._lowering.kernel_ir.kernels import Kernel
from onnxfuse._lowering.lower import lower_in_steps, reshaped_from
from onnxfuse._lowering.moves import moved_pieces
from onnxfuse._lowering.region import NotOneKernelError
from onnxfuse._ops.registry import op_of

_KINDS_BY_WEIGHT = ("attention", "recurrence", "conv", "gemm", "pool", "reduce")
_CACHE_SIZE = 4096
_LONGEST_LIST = 64  # of integers whose values may steer a lowering
_MOST_SCALES = 2**16
_LARGEST_SPECIAL = 3  # such as an exponent that becomes multiplications


@dataclass(frozen=True, eq=False)
class Estimate:
    """Shared by all structurally equal sets of nodes."""

    like: Kernel  # the kernel that decides their kind, over the tensors of the first such set
    launches: int
    seconds: float
    would_spill: bool
    only_concatenates: bool
    only_reshapes: bool  # its outputs are already in memory, under another shape


class Estimated(NamedTuple):
    estimate: Estimate
    multiplied: frozenset[Tensor]  # the tensors that its GEMM operands read


class _Refused(NamedTuple):
    reason: str


class Estimator:
    def __init__(self, flow: Dataflow, cost_model: cost.CostModel = cost.REFERENCE) -> None:
        self._flow, self._cost_model = flow, cost_model
        # Each entry lists the tensors that it refers to, as positions among the set's values.
        self._cache: OrderedDict[Hashable, tuple[Estimate | _Refused, list[int]]] = OrderedDict()
        self._closures: dict[ir.Node | None, set[int]] = {}  # the positions of a node and its free sources
        self._ids: dict[int, int] = {}  # by position. Structurally equal nodes share one.
        self._values: dict[int, list[ir.Value]] = {}  # by position: the inputs, then the outputs
        ids: dict[Hashable, int] = {}
        for position, node in enumerate(flow.nodes):
            if node in flow.free or (flow.is_owned(node) and not flow.is_opaque(node)):
                inputs = list(filter(None, node.inputs))
                free = [self._closures[x] for value in inputs if (x := value.producer()) in flow.free]
                self._closures[node] = {position}.union(*free)
                self._ids[position] = ids.setdefault(_node_key(flow, node), len(ids))
                self._values[position] = [*inputs, *node.outputs]

    def estimate(self, members: Collection[ir.Node]) -> Estimated:
        """Raises NotOneKernelError."""
        positions = sorted(set.union(*map(self._closures.__getitem__, members)))
        values = list(itertools.chain.from_iterable(map(self._values.__getitem__, positions)))
        places: dict[ir.Value, int] = {}
        edges = tuple(map(places.setdefault, values, itertools.count()))
        if known := self._cache.get(key := (tuple(map(self._ids.__getitem__, positions)), edges)):
            self._cache.move_to_end(key)
            found, tensors = known[0], [self._flow.trace[values[place]] for place in known[1]]
        else:
            found, tensors = self._lower_and_estimate(members)
            named = [self._flow.value_of(x) for x in tensors]
            if all(x in places for x in named):
                self._cache[key] = found, [places[x] for x in named if x]
                if len(self._cache) > _CACHE_SIZE:
                    self._cache.popitem(last=False)
        if isinstance(found, _Refused):
            raise NotOneKernelError(found.reason, next(iter(tensors), None))
        return Estimated(found, frozenset(tensors))

    def _lower_and_estimate(self, members: Collection[ir.Node]) -> tuple[Estimate | _Refused, list[Tensor]]:
        trace, boundary = self._flow.trace, self._flow.boundary(members)
        outputs = [trace[value] for value in self._flow.outputs(members)]
        try:
            kernels = lower_in_steps(outputs, boundary)
        except NotOneKernelError as problem:
            return _Refused(str(problem)), [problem.unstorable] if problem.unstorable else []
        by_kind = {kernel.kind: kernel for kernel in kernels}
        estimate = Estimate(
            like=next(by_kind[kind] for kind in (*_KINDS_BY_WEIGHT, *by_kind) if kind in by_kind),
            launches=len(kernels),
            seconds=sum(cost.seconds(kernel, trace.shape_env.hint, self._cost_model) for kernel in kernels),
            would_spill=any(map(_would_spill, kernels)),
            only_concatenates=len(kernels) == 1 and bool(moved_pieces(kernels[0], lambda _: True)),
            only_reshapes=all(reshaped_from(x, boundary) for x in outputs),
        )
        return estimate, _multiplied(kernels)


def _node_key(flow: Dataflow, node: ir.Node) -> Hashable:
    host_inputs = op_of(node).host_inputs
    return (
        node.op_identifier(),
        *[(name, attribute_key(x)) for name, x in node.attributes.data.items()],
        *[x and _operand_key(flow.trace[x], slot in host_inputs) for slot, x in enumerate(node.inputs)],
        # With a set's own edges, these tell which outputs it must store.
        tuple([(bool(x.name), x in flow.stored, len(flow.readers.get(x, ()))) for x in node.outputs]),
        node in flow.free,
    )


def _operand_key(tensor: Tensor, is_read_by_host: bool) -> Hashable:
    content: Hashable = None
    if isinstance(tensor, ShapeTensor):
        content = tensor.values
    elif isinstance(tensor, Placeholder) and tensor.data is not None:
        is_float, size = tensor.dtype.is_floating_point(), tensor.data.size
        if is_read_by_host or (not is_float and size <= _LONGEST_LIST):
            content = tensor.data.tobytes()
        elif size == 1:
            x = float(tensor.data.numpy().item())
            is_special = not math.isfinite(x) or (x.is_integer() and abs(x) <= _LARGEST_SPECIAL)
            content = repr(x) if is_special else (x > 0, abs(x) > 1, x.is_integer())
        else:
            # A scale or a zero point that is one number throughout is lowered as that number.
            elements = tensor.data.numpy().reshape(-1) if size <= _MOST_SCALES else None
            content = "weights", elements is not None and bool((elements == elements[0]).all())
    return tensor.dtype, tensor.shape, content


def _would_spill(kernel: Kernel) -> bool:
    return (
        len(kernel.scalars) > cost.MOST_SCALARS
        or len(kernel.inputs) + len(kernel.outputs) > cost.MOST_TENSORS
    )


def _multiplied(kernels: Iterable[Kernel]) -> list[Tensor]:
    operands = [x for kernel in kernels for x in kernel.operands]
    return list(dict.fromkeys(x.tensor for x in walk(operands) if isinstance(x, Read)))
