"""Products that share an operand, with their prologues and epilogues, as one kernel."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from onnxfuse._ir.scalar import Read, Scalar
from onnxfuse._ir.tensor import Contraction, Map, Reduction, Tensor, View
from onnxfuse._lowering.gemm.grouped import Loops, held_or_spanning, lower_groups
from onnxfuse._lowering.gemm.quantized import on_codes
from onnxfuse._lowering.kernel_ir.gemm import MOST_COMBINED, GemmKernel, GemmPart, Groups
from onnxfuse._lowering.kernel_ir.kernels import Axes, Store, extent_of, position_in, spread, values_of
from onnxfuse._lowering.region import NotOneKernelError, Region, axes_of, place_of
from onnxfuse._symbolic.expression import Atom, Dim, is_within, substitute, variables_of
from onnxfuse._symbolic.indexing import Index, loop_index

_OWN_ELEMENT = "an epilogue sees only its own row of a product's result"


@dataclass(frozen=True)
class _Terms:
    """One product over loops of its own."""

    index: Index
    depth: Index
    left: Scalar
    right: Scalar

    @cached_property
    def rows(self) -> Axes:
        return tuple(x for x in axes_of(self.index) if x in self.left.variables - self.right.variables)

    @cached_property
    def columns(self) -> Axes:
        return tuple(x for x in axes_of(self.index) if x in self.right.variables - self.left.variables)

    @cached_property
    def batch(self) -> Axes:
        return tuple(x for x in axes_of(self.index) if x not in self.rows + self.columns)


def lower_products(
    region: Region, products: Sequence[Contraction], reductions: Sequence[Reduction]
) -> GemmKernel:
    for product in products:
        if (product.name, product.dtype) != (products[0].name, products[0].dtype):
            raise NotOneKernelError("the products differ in kind or type")
    for is_swapped in (False, True):
        lowering = _Products(region, products, is_swapped)
        if lowering.share_their_left_operand():
            return on_codes(lowering.grouped(reductions) if reductions else lowering.plain())
    raise NotOneKernelError("products share a kernel only if they share an operand")


class _Products:
    """All the products in the loops of the first. If `is_swapped`, they share their right operand."""

    def __init__(self, region: Region, products: Sequence[Contraction], is_swapped: bool) -> None:
        self._region, self._is_swapped = region, is_swapped
        self._own = {product: self._in_own_loops(product, number) for number, product in enumerate(products)}
        self._first, self._frame = products[0], self._own[products[0]]
        self._shared = frozenset(self._frame.batch + self._frame.rows)
        self._indices: dict[Contraction, Index] = {}
        self._depths: dict[Tensor, Index] = {}

    def share_their_left_operand(self) -> bool:
        frame = self._frame
        for product, own in self._own.items():
            if reads := self._region.anchor_reads([own.left, own.right]):
                before = "product" if any(x.tensor in self._own for x in reads) else "reduction"
                raise NotOneKernelError(f"a product needs whole rows of the {before} before it")
            if own is frame:
                self._indices[product], self._depths[product] = own.index, own.depth
                continue
            places: dict[Atom, Dim] = {}
            for ours, theirs in (
                (frame.batch, own.batch),
                (frame.rows, own.rows),
                (axes_of(frame.depth), axes_of(own.depth)),
            ):
                if extent_of(ours) != extent_of(theirs):
                    return False
                places |= spread(position_in(ours), theirs)
            index, depth = (tuple(substitute(x, places) for x in loops) for loops in (own.index, own.depth))
            if self._operands(product, index, depth)[0] is not frame.left:
                return False
            self._indices[product], self._depths[product] = index, depth
        return True

    def plain(self) -> GemmKernel:
        pending = dict.fromkeys(
            self._region.outputs, "an epilogue stores one value per element of its anchor"
        )
        parts: list[GemmPart] = []
        stores: list[Store] = []
        for seed, places in self._seeds():
            if found := self._part(seed, places, pending):
                stores += [replace(store, part=len(parts)) for store in found[1]]
                parts.append(found[0])
            if not pending:
                break
        for output, reason in pending.items():
            raise NotOneKernelError(reason, None if reason == _OWN_ELEMENT else output)
        return self._kernel(parts, stores)

    def grouped(self, reductions: Sequence[Reduction]) -> GemmKernel:
        region, frame = self._region, self._frame
        found = next(
            ((x, places) for x, places in self._seeds() if reductions[0].operands[0] in places), None
        )
        if found is None:
            raise NotOneKernelError("its reduction does not take each element of the product once")
        seed, places = found
        columns = self._columns(places[seed])
        groups, stores = lower_groups(region, reductions, Loops(frame.batch, frame.rows, columns), places)
        reads = region.anchor_reads(
            [region.at(seed, places[seed]), *values_of([*groups.reductions, *stores])]
        )
        results = [x for x in reads if x not in {fold.result for fold in groups.reductions}]
        if not all(x.tensor in self._own and self._right_of(x) for x in results):
            raise NotOneKernelError("an epilogue sees only its own group of a product's result")
        part = self._combining(columns, results)
        return self._kernel([part], stores, held_or_spanning(region, groups, stores, part.interleave))

    def _kernel(
        self, parts: Sequence[GemmPart], stores: Sequence[Store], groups: Groups | None = None
    ) -> GemmKernel:
        frame = self._frame
        kernel = GemmKernel(
            kind=self._first.name,
            stores=tuple(stores),
            dtype=self._first.dtype,
            batch=frame.batch,
            m=frame.rows,
            k=axes_of(frame.depth),
            a=frame.left,
            parts=tuple(parts),
            groups=groups,
        )
        if not kernel.is_single and not all(isinstance(extent_of(part.n), int) for part in parts):
            raise NotOneKernelError("products share a kernel only if their widths are constants")
        return kernel

    def _in_own_loops(self, product: Contraction, number: int) -> _Terms:
        index = loop_index(f"j{number}_" if number else "i", product.shape)
        depth = loop_index("k", product.k)
        return _Terms(index, depth, *self._operands(product, index, depth))

    def _operands(self, product: Contraction, index: Index, depth: Index) -> tuple[Scalar, Scalar]:
        left, right = (term(self._region.at, index, depth) for term in (product.a, product.b))
        return (right, left) if self._is_swapped else (left, right)

    def _seeds(self) -> Iterator[tuple[Tensor, dict[Tensor, Index]]]:
        """Each product, then each slice of its columns, with the tensors that pair off with it."""
        region = self._region
        seeds: list[tuple[Tensor, Index]] = list(self._indices.items())
        seen: set[Tensor] = set()
        for seed, index in seeds:
            yield seed, (places := region.matching({seed: index}))
            seen.update(places)
            for x in region.tensors:
                if (
                    x not in seen
                    and isinstance(x, Map)
                    and x.view == View.STRIDED
                    and x.operands[0] in places
                ):
                    sliced = self._sliced_columns(x, places[x.operands[0]], f"n{len(seeds)}_")
                    if sliced is not None and region.anchor_reads([region.at(x, sliced)]):
                        seen.add(x)
                        seeds.append((x, sliced))

    def _sliced_columns(self, view: Map, whole: Index, prefix: str) -> Index | None:
        """An index that runs over `view` once, if it keeps its operand's rows and picks among its columns."""
        (operand,) = view.operands
        if view.rank != operand.rank:
            return None
        index = list(loop_index(prefix, view.shape))
        for axis, place in enumerate(whole):
            if used := variables_of(place) & self._shared:
                if used != variables_of(place) or view.shape[axis] != operand.shape[axis]:
                    return None
                index[axis] = place
        return tuple(index)

    def _part(
        self, seed: Tensor, places: dict[Tensor, Index], pending: dict[Tensor, str]
    ) -> tuple[GemmPart, list[Store]] | None:
        """Takes from `pending` the outputs that go with `seed`, and notes why others cannot."""
        region = self._region
        fitting: dict[Store, list[Read]] = {}
        for output in pending:
            if (index := place_of(output, places)) is not None:
                store = Store(output, index, region.at(output, index))
                reads = region.anchor_reads([store.value])
                if all(self._right_of(x) is not None for x in reads):
                    fitting[store] = reads
                else:
                    pending[output] = _OWN_ELEMENT
        results = dict.fromkeys(region.anchor_reads([region.at(seed, places[seed])]))
        stores: list[Store] = []
        while joining := [
            x for x, reads in fitting.items() if not reads or not results.keys().isdisjoint(reads)
        ]:
            for store in joining:
                results.update(dict.fromkeys(fitting.pop(store)))
                stores.append(store)
                del pending[store.tensor]
        return (self._combining(self._columns(places[seed]), list(results)), stores) if stores else None

    def _columns(self, index: Index) -> Axes:
        return tuple(axis for axis in axes_of(index) if axis not in self._shared)

    def _combining(self, columns: Axes, results: Sequence[Read]) -> GemmPart:
        if len(results) > MOST_COMBINED:
            raise NotOneKernelError(f"an epilogue combines at most {MOST_COMBINED} results")
        rights = tuple(right for x in results if (right := self._right_of(x)) is not None)
        return GemmPart(columns, rights, tuple(results))

    def _right_of(self, result: Read) -> Scalar | None:
        """What the shared operand is multiplied with to give `result`, if that is how it comes about."""
        product = result.tensor
        assert isinstance(product, Contraction)
        is_own = result.index == self._indices[product]
        if not is_own and (result.lookups or not all(map(is_within, result.index, product.shape))):
            return None
        left, right = self._operands(product, result.index, self._depths[product])
        return right if left is self._frame.left and right.variables.isdisjoint(self._frame.rows) else None
