"""Lower GEMMs that share an operand, with their prologues and epilogues, to one kernel."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from onnxfuse._ir.scalar import Apply, Read, Scalar, walk
from onnxfuse._ir.tensor import Contraction, Map, Reduction, Tensor, View
from onnxfuse._lowering.gemm.grouped import ResultLoops, lower_groups, with_tile_fit
from onnxfuse._lowering.gemm.quantized import with_quantized_operands
from onnxfuse._lowering.kernel_ir.gemm import MOST_COMBINED, GemmKernel, GemmPart, Groups
from onnxfuse._lowering.kernel_ir.kernels import Axes, Store, extent_of, flat_index, unflatten_axes, values_of
from onnxfuse._lowering.region import NotOneKernelError, Region, axes_of, place_of
from onnxfuse._support.locks import cached_property
from onnxfuse._symbolic.expression import Atom, Dim, is_within, substitute, variables_of
from onnxfuse._symbolic.indexing import Index, loop_index

_OWN_ELEMENT = "an epilogue sees only its own row of a GEMM's result"


@dataclass(frozen=True)
class _GemmLoops:
    """One contraction's own loops, sorted into batch, M and N by the operands that use them."""

    index: Index
    k: Index
    a: Scalar
    b: Scalar

    @cached_property
    def m(self) -> Axes:
        return tuple(x for x in axes_of(self.index) if x in self.a.variables - self.b.variables)

    @cached_property
    def n(self) -> Axes:
        return tuple(x for x in axes_of(self.index) if x in self.b.variables - self.a.variables)

    @cached_property
    def batch(self) -> Axes:
        return tuple(x for x in axes_of(self.index) if x not in self.m + self.n)


def lower_gemms(region: Region, gemms: Sequence[Contraction], reductions: Sequence[Reduction]) -> GemmKernel:
    for gemm in gemms:
        if (gemm.name, gemm.dtype) != (gemms[0].name, gemms[0].dtype):
            raise NotOneKernelError("the GEMMs differ in kind or type")
    for is_swapped in (False, True):
        lowering = _GemmLowering(region, gemms, is_swapped)
        if lowering.share_a():
            return with_quantized_operands(lowering.grouped(reductions) if reductions else lowering.plain())
    raise NotOneKernelError("GEMMs share a kernel only if they share an operand")


def _has_bit_fields(operand: Scalar) -> bool:
    return any(isinstance(x, Apply) and x.function == "bit_field" for x in walk([operand]))


class _GemmLowering:
    """Expresses all the GEMMs in the loops of the first. If `is_swapped`, A and B change roles."""

    def __init__(self, region: Region, gemms: Sequence[Contraction], is_swapped: bool) -> None:
        self._region, self._is_swapped = region, is_swapped
        self._own = {gemm: self._in_own_loops(gemm, number) for number, gemm in enumerate(gemms)}
        self._first, self._first_loops = gemms[0], self._own[gemms[0]]
        self._shared = frozenset(self._first_loops.batch + self._first_loops.m)
        self._indices: dict[Contraction, Index] = {}
        self._k_indices: dict[Tensor, Index] = {}

    def share_a(self) -> bool:
        first = self._first_loops
        for gemm, own in self._own.items():
            if reads := self._region.anchor_reads([own.a, own.b]):
                before = "GEMM" if any(x.tensor in self._own for x in reads) else "reduction"
                raise NotOneKernelError(f"a GEMM needs whole rows of the {before} before it")
            if own is first:
                self._indices[gemm], self._k_indices[gemm] = own.index, own.k
                continue
            places: dict[Atom, Dim] = {}
            for ours, theirs in (
                (first.batch, own.batch),
                (first.m, own.m),
                (axes_of(first.k), axes_of(own.k)),
            ):
                if extent_of(ours) != extent_of(theirs):
                    return False
                places |= unflatten_axes(flat_index(ours), theirs)
            index, k = (tuple(substitute(x, places) for x in loops) for loops in (own.index, own.k))
            if self._operands(gemm, index, k)[0] is not first.a:
                return False
            self._indices[gemm], self._k_indices[gemm] = index, k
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
        region, first = self._region, self._first_loops
        found = next(
            ((x, places) for x, places in self._seeds() if reductions[0].operands[0] in places), None
        )
        if found is None:
            raise NotOneKernelError("its reduction does not take each element of the GEMM's result once")
        seed, places = found
        n = self._n_axes(places[seed])
        groups, stores = lower_groups(region, reductions, ResultLoops(first.batch, first.m, n), places)
        reads = region.anchor_reads(
            [region.at(seed, places[seed]), *values_of([*groups.reductions, *stores])]
        )
        results = [x for x in reads if x not in {op.result for op in groups.reductions}]
        if not all(x.tensor in self._own and self._b_of(x) for x in results):
            raise NotOneKernelError("an epilogue sees only its own group of a GEMM's result")
        part = self._combining(n, results)
        return self._kernel([part], stores, with_tile_fit(region, groups, stores, part.interleave))

    def _kernel(
        self, parts: Sequence[GemmPart], stores: Sequence[Store], groups: Groups | None = None
    ) -> GemmKernel:
        first, a_blocks = self._first_loops, {gemm.a_block for gemm in self._own}
        # Together they would lose their int8 activations, and fusing must not change the arithmetic.
        if any(a_blocks) and len(a_blocks) + len({_has_bit_fields(x.b) for x in self._own.values()}) > 2:
            raise NotOneKernelError("the GEMMs are not quantized alike")
        kernel = GemmKernel(
            kind=self._first.name,
            stores=tuple(stores),
            dtype=self._first.dtype,
            batch=first.batch,
            m=first.m,
            k=axes_of(first.k),
            a=first.a,
            a_block=a_blocks.pop() if len(a_blocks) == 1 and not self._is_swapped else 0,
            parts=tuple(parts),
            groups=groups,
        )
        if not kernel.is_single and not all(isinstance(extent_of(part.n), int) for part in parts):
            raise NotOneKernelError("GEMMs share a kernel only if each N is a constant")
        return kernel

    def _in_own_loops(self, gemm: Contraction, number: int) -> _GemmLoops:
        index = loop_index(f"j{number}_" if number else "i", gemm.shape)
        k = loop_index("k", gemm.k)
        return _GemmLoops(index, k, *self._operands(gemm, index, k))

    def _operands(self, gemm: Contraction, index: Index, k: Index) -> tuple[Scalar, Scalar]:
        a, b = (term(self._region.at, index, k) for term in (gemm.a, gemm.b))
        return (b, a) if self._is_swapped else (a, b)

    def _seeds(self) -> Iterator[tuple[Tensor, dict[Tensor, Index]]]:
        """Each GEMM's result, then each slice of it along N, with the tensors that map one to one to it."""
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
                    sliced = self._slice_along_n(x, places[x.operands[0]], f"n{len(seeds)}_")
                    if sliced is not None and region.anchor_reads([region.at(x, sliced)]):
                        seen.add(x)
                        seeds.append((x, sliced))

    def _slice_along_n(self, view: Map, whole: Index, prefix: str) -> Index | None:
        """An index that runs over `view` once, if it slices its operand along N only."""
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
        """The part whose epilogue stores the `pending` outputs that go with `seed`.

        It removes those from `pending`, and records there why others do not fit.
        """
        region = self._region
        fitting: dict[Store, list[Read]] = {}
        for output in pending:
            if (index := place_of(output, places)) is not None:
                store = Store(output, index, region.at(output, index))
                reads = region.anchor_reads([store.value])
                if all(self._b_of(x) is not None for x in reads):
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
        return (self._combining(self._n_axes(places[seed]), list(results)), stores) if stores else None

    def _n_axes(self, index: Index) -> Axes:
        return tuple(axis for axis in axes_of(index) if axis not in self._shared)

    def _combining(self, n: Axes, results: Sequence[Read]) -> GemmPart:
        if len(results) > MOST_COMBINED:
            raise NotOneKernelError(f"an epilogue combines at most {MOST_COMBINED} results")
        b_operands = tuple(b for x in results if (b := self._b_of(x)) is not None)
        return GemmPart(n, b_operands, tuple(results))

    def _b_of(self, result: Read) -> Scalar | None:
        """The B operand for which `result` is the shared A times B, if there is one."""
        gemm = result.tensor
        assert isinstance(gemm, Contraction)
        is_own = result.index == self._indices[gemm]
        if not is_own and (result.lookups or not all(map(is_within, result.index, gemm.shape))):
            return None
        a, b = self._operands(gemm, result.index, self._k_indices[gemm])
        return b if a is self._first_loops.a and b.variables.isdisjoint(self._first_loops.m) else None
