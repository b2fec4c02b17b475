"""An AllGather or an AllToAll, then products: each shard is multiplied while the next one arrives."""

from collections.abc import Sequence
from functools import partial

from onnxfuse._ir.scalar import Read, Scalar, with_reads
from onnxfuse._ir.tensor import Placeholder, Reader, Tensor
from onnxfuse._lowering.collectives.collective import Collective
from onnxfuse._lowering.collectives.cuts import Cut, Stripe, chained, cut_along, with_scalars
from onnxfuse._lowering.collectives.ring import (
    Queued,
    Ring,
    Stream,
    Window,
    first_that_fits,
    flat_stripes,
    require_a_ring,
    stored,
    stream_of,
    verdict,
    windows_of,
)
from onnxfuse._lowering.collectives.ring_cost import Estimate, bytes_of, estimate
from onnxfuse._lowering.collectives.transfers import in_memory, terms_about
from onnxfuse._lowering.gemm.quantized import on_codes
from onnxfuse._lowering.kernel_ir.gemm import GemmKernel
from onnxfuse._lowering.kernel_ir.kernels import Kernel
from onnxfuse._lowering.kernel_ir.transfer import Piece, TransferKernel
from onnxfuse._lowering.region import NotOneKernelError
from onnxfuse._ops.compose import concatenate, part, reshape, strided
from onnxfuse._symbolic.indexing import reshape_index


def gathering_ring(collective: Collective, kernels: Sequence[Kernel], is_kept: bool, must_pay: bool) -> Ring:
    """`kernels` follow the collective, and `is_kept` says that others read its result too."""
    require_a_ring(collective)
    result, is_gather = collective.result, collective.node.op_type == "AllGather"
    stripes = (
        iter([Stripe(result, collective.axis, collective.axis + 1)])
        if is_gather
        else flat_stripes(collective, result)
    )
    ring = first_that_fits(stripes, partial(_Gathering, collective, kernels))
    is_kept = is_kept or any(result in x.inputs for x in ring.others)
    reason = verdict(collective, ring.estimate(is_kept), must_pay)
    loops = " and ".join(dict.fromkeys(cut.loops for cut, _ in ring.cuts))
    words = [f"{collective.node.op_type}, then {ring.count} windows of the {loops}"]
    words += [f"{len(ring.cuts)} products share the ring"] * (len(ring.cuts) > 1)
    words += [f"{collective.carried[0].dtype.name.lower()} travels"] * bool(collective.front)
    return Ring(ring.steps(is_kept), f"{', '.join(words)}; {reason}")


class _Gathering:
    def __init__(self, collective: Collective, kernels: Sequence[Kernel], stripe: Stripe) -> None:
        self._collective, self._stripe = collective, stripe
        self._own, self.count = collective.trace.context.ranks
        self._length = stripe.length // self.count
        self._is_gather = collective.node.op_type == "AllGather"
        self.cuts: list[tuple[Cut, list[Window]]] = []
        self.others: list[Kernel] = []  # which follow the ring
        problems = []
        for kernel in kernels:
            waits = any(x in other.outputs for other in kernels for x in kernel.inputs)
            if stripe.tensor in kernel.inputs and not waits:
                try:
                    cut = cut_along(kernel, stripe)
                    self.cuts.append((cut, windows_of(collective, cut, self.count, self._length)))
                    continue
                except NotOneKernelError as problem:
                    problems.append(problem)
            self.others.append(kernel)
        if not self.cuts:
            raise problems[0] if problems else NotOneKernelError("no product starts from its result")

    def estimate(self, is_kept: bool) -> Estimate:
        collective, chunks = self._collective, 1 if self._is_gather else self.count
        codes, *scales = collective.carried
        return estimate(
            collective.trace.shape_env,
            [cut for cut, _ in self.cuts],
            self.count,
            blocking=(self.count - 1) * (bytes_of(collective.operand) // chunks),
            sent=(self.count - 1) * (bytes_of(codes) // chunks + bytes_of(*scales)),
            exposed=0,
            copied=2 * bytes_of(collective.result) * is_kept,
        )

    def steps(self, is_kept: bool) -> list[Queued]:
        collective, stripe, carried = self._collective, self._stripe, self._collective.carried
        first: list[Kernel] = []
        own = [in_memory(x, carried.__contains__, first) for x in carried]
        shapes = [stripe.shape(self._length), *(x.shape for x in own[1:])]
        held = [own] + [list(map(Placeholder, (x.dtype for x in own), shapes)) for _ in range(self.count - 1)]
        origins = [(self._own - turn) % self.count for turn in range(self.count)]
        shards = {origin: self._shard(x, origin) for origin, x in zip(origins, held, strict=True)}
        products = []
        for cut, windows in self.cuts:
            kernels = [self._product(cut, windows[x], shards[x], own) for x in origins]
            products.append((cut, chained(kernels) if cut.loops == "depth" else kernels))

        steps = list(map(Queued, first))
        for turn in range(self.count):
            if turn < self.count - 1:
                steps.append(Queued(self._exchange(held, turn), Stream.TRANSFERS))
            steps += [Queued(x[turn], stream_of(turn * (cut.loops != "depth"))) for cut, x in products]
        if is_kept:
            whole = concatenate(collective.call, [shards[x] for x in range(self.count)], stripe.first)
            place = partial(reshape_index, source=whole.shape, target=stripe.tensor.shape)
            steps.append(Queued(stored(whole, stripe.tensor, own, place)))
        return steps + list(map(Queued, self.others))

    def _exchange(self, held: Sequence[Sequence[Tensor]], turn: int) -> TransferKernel:
        """An AllGather hands the latest shard on to the next rank. An AllToAll reaches further each turn."""
        distance = 1 if self._is_gather else turn + 1
        to, origin = (self._own + distance) % self.count, (self._own - distance) % self.count
        sent = [Piece.whole(x, to) for x in held[turn if self._is_gather else 0]]
        if not self._is_gather:
            chunk = held[1][0].size
            sent[0] = sent[0]._replace(start=to * chunk, length=chunk)
        received = tuple(Piece.whole(x, origin) for x in held[turn + 1])
        carried = (x for piece in received for x in terms_about(piece.tensor))
        return TransferKernel(
            "exchange",
            (),
            tuple(sent),
            received,
            (*self._collective.terms, *self._collective.front_terms, "in windows of", *carried),
        )

    def _shard(self, held: Sequence[Tensor], origin: int) -> Tensor:
        """What the result has from the rank `origin`."""
        if self._is_gather:
            return self._collective.operand_from(held)
        stripe, start = self._stripe, self._own * self._length
        codes, flat = held[0], stripe.shape(stripe.length)
        if origin != self._own:
            # Its scales are laid out for its whole operand, of which only this rank's chunk is ever read.
            codes = strided(codes, flat, lambda index: (index[0] - start, *index[1:]))
            codes = reshape(codes, stripe.tensor.shape)
        return part(reshape(self._collective.operand_from([codes, *held[1:]]), flat), 0, start, self._length)

    def _product(self, cut: Cut, window: Window, shard: Tensor, memory: Sequence[Tensor]) -> GemmKernel:
        kernel, place = cut.window(*window)
        at = Reader(memory.__contains__)

        def from_shard(one: Read) -> Scalar:
            if one.tensor is not self._stripe.tensor:
                return one
            at.guard = one.guard
            return at(shard, self._stripe.index(one.index, place))

        kernel = with_scalars(kernel, lambda x: with_reads(x, from_shard))
        try:
            return on_codes(kernel)
        except NotOneKernelError:  # siblings that are not quantized alike
            return kernel
