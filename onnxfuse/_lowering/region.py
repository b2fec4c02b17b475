"""A region's primitive tensors, and the queries that the lowerings share."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence

from onnxfuse._ir.scalar import Read, Scalar, walk
from onnxfuse._ir.tensor import Contraction, Map, Placeholder, Reader, ShapeTensor, Tensor, View
from onnxfuse._lowering.kernel_ir.kernels import Axes, Store
from onnxfuse._symbolic.expression import Variable, lone_atom
from onnxfuse._symbolic.indexing import Index

# Elements are inlined recursively, and each view may nest their indices one level deeper.
_LONGEST_CHAIN = 80


class NotOneKernelError(Exception):
    """The region does not lower to one kernel. The message says why.

    `unstorable` is an output without which it might have. `barrier` lists tensors that a first kernel
    can store, for a second to go on from.
    """

    def __init__(self, reason: str, unstorable: Tensor | None = None, barrier: Sequence[Tensor] = ()) -> None:
        super().__init__(reason)
        self.unstorable, self.barrier = unstorable, barrier


def axes_of(index: Index) -> Axes:
    return tuple(atom for atom in map(lone_atom, index) if isinstance(atom, Variable))


class Region:
    """Everything between `outputs` and the tensors that `boundary` says are in memory."""

    def __init__(self, outputs: Sequence[Tensor], boundary: Callable[[Tensor], bool]) -> None:
        self.outputs = outputs
        self.at = Reader(boundary)
        self.tensors = self._in_order(outputs, boundary)
        self.anchors = [tensor for tensor in self.tensors if not isinstance(tensor, Map)]
        chain: dict[Tensor, int] = {}
        for tensor in self.tensors:
            chain[tensor] = 1 + max((chain.get(operand, 0) for operand in tensor.operands), default=0)
            if chain[tensor] > _LONGEST_CHAIN:
                raise NotOneKernelError(f"a kernel chains at most {_LONGEST_CHAIN} steps")

    @staticmethod
    def _in_order(outputs: Sequence[Tensor], boundary: Callable[[Tensor], bool]) -> dict[Tensor, None]:
        done: dict[Tensor, None] = {}
        pending = [(tensor, False) for tensor in reversed(outputs)]
        while pending:
            tensor, expanded = pending.pop()
            if expanded:
                done[tensor] = None
            elif (
                tensor not in done
                and not isinstance(tensor, Placeholder | ShapeTensor)
                and not boundary(tensor)
            ):
                pending += [(tensor, True), *((operand, False) for operand in reversed(tensor.operands))]
        return done

    def matching(self, roots: Mapping[Tensor, Index]) -> dict[Tensor, Index]:
        """The index of each tensor whose elements map one to one to those of a root."""
        ups: dict[Tensor, list[tuple[Tensor, Callable[[Index], Index]]]] = defaultdict(list)
        for tensor in self.tensors:
            for link in tensor.links if isinstance(tensor, Map) else ():
                ups[link.operand].append((tensor, link.up))
        found = dict(roots)
        # Consumers first: where two mappings exist, theirs is the one that reads the root in place.
        ahead, behind = deque(roots), deque[Tensor]()
        while ahead or behind:
            if ahead:
                behind.append(tensor := ahead.popleft())
                steps = ups[tensor]
            else:
                tensor = behind.popleft()
                links = tensor.links if isinstance(tensor, Map) and tensor in self.tensors else ()
                steps = [(link.operand, link.down) for link in links]
            for neighbour, step in steps:
                if neighbour not in found:
                    found[neighbour] = step(found[tensor])
                    ahead.append(neighbour)
        return found

    def stores(self, places: Mapping[Tensor, Index], reason: str) -> tuple[Store, ...]:
        """A store for each output, at its index in `places` or that of a tensor of the same shape."""
        stores = []
        for output in self.outputs:
            index = place_of(output, places)
            if index is None:
                raise NotOneKernelError(reason, output)
            stores.append(Store(output, index, self.at(output, index)))
        return tuple(stores)

    def anchor_reads(self, scalars: Iterable[Scalar]) -> list[Read]:
        return [x for x in walk(scalars) if isinstance(x, Read) and x.tensor in self.tensors]

    def require_only(self, allowed: Iterable[Read], scalars: Iterable[Scalar], reason: str) -> None:
        if not set(self.anchor_reads(scalars)) <= set(allowed):
            raise NotOneKernelError(reason)

    def epilogue(self, result: Read) -> tuple[Store, ...]:
        """The stores of an anchor's kernel, each of which may use one element of its result."""
        places = self.matching({result.tensor: result.index})
        stores = self.stores(places, "an epilogue stores one value per element of its anchor")
        values = (store.value for store in stores)
        self.require_only([result], values, "an epilogue sees only its own element of the anchor's result")
        return stores

    def following(self, sources: Iterable[Tensor]) -> set[Tensor]:
        """`sources`, and all that depends on one of them."""
        found = set(sources)
        for tensor in self.tensors:
            if not found.isdisjoint(tensor.operands):
                found.add(tensor)
        return found

    def behind_views(self, tensor: Tensor) -> Tensor:
        while tensor in self.tensors and isinstance(tensor, Map) and tensor.view != View.NONE:
            (tensor,) = tensor.operands
        return tensor

    @property
    def contractions(self) -> list[Contraction]:
        return [anchor for anchor in self.anchors if isinstance(anchor, Contraction)]


def place_of(tensor: Tensor, places: Mapping[Tensor, Index]) -> Index | None:
    if tensor in places:
        return places[tensor]
    return next((index for other, index in places.items() if other.shape == tensor.shape), None)
