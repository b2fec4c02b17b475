"""A product, then a ReduceScatter, an AllReduce or an AllToAll: each window leaves while the next is made.

A window goes straight to the rank that owns it, one place further round the ring each turn. That sends as
many bytes as adding at every hop would, and leaves one sum, in rank order and in float32.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from onnxfuse._ir.tensor import Placeholder, Tensor
from onnxfuse._lowering.collectives.collective import Collective
from onnxfuse._lowering.collectives.cuts import Stripe, cut_along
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
from onnxfuse._lowering.kernel_ir.kernels import Kernel
from onnxfuse._lowering.kernel_ir.transfer import Piece, TransferKernel
from onnxfuse._lowering.region import NotOneKernelError
from onnxfuse._ops.contrib.collectives import padded, summed
from onnxfuse._symbolic.expression import Dim
from onnxfuse._symbolic.indexing import Index, element_count, unflatten

# An AllReduce gathers each lap's sums beside the next lap's products, so only the last gather shows.
_MORE_LAPS = (2, 4)


def scattering_ring(collective: Collective, kernels: Sequence[Kernel], is_kept: bool, must_pay: bool) -> Ring:
    """`kernels` come before the collective, and `is_kept` says that others read its operand too."""
    require_a_ring(collective)
    operand, op_type = collective.operand, collective.node.op_type
    writers = [number for number, x in enumerate(kernels) for store in x.stores if store.tensor is operand]
    if len(writers) != 1:
        raise NotOneKernelError("no one product makes its operand")
    before, (product, *after) = kernels[: writers[0]], kernels[writers[0] :]
    stripes = (
        iter([Stripe(operand, collective.axis, collective.axis + 1)])
        if op_type == "ReduceScatter"
        else flat_stripes(collective, operand)
    )
    ring = first_that_fits(stripes, partial(_Scattering, collective, product))
    if op_type == "AllReduce":
        ring.take_more_laps(must_pay)
    reason = verdict(collective, ring.estimate(ring.laps), must_pay)
    steps = ring.steps(is_kept or any(operand in x.inputs for x in after))
    return Ring(
        [*map(Queued, before), *steps, *map(Queued, after)],
        f"{len(ring.windows)} windows of the {ring.cut.loops}, then {op_type}; {reason}",
    )


class _Scattering:
    def __init__(self, collective: Collective, product: Kernel, stripe: Stripe) -> None:
        self._collective, self._stripe, self._op_type = collective, stripe, collective.node.op_type
        self._own, self._count = collective.trace.context.ranks
        self.cut, self.laps = cut_along(product, stripe), 1
        if self.cut.along.extent != stripe.length:
            raise NotOneKernelError("the product's loops do not run over its operand")
        is_padded = self._op_type == "ReduceScatter"
        length = collective.result.shape[stripe.first] if is_padded else stripe.length // self._count
        self.windows = windows_of(collective, self.cut, self._count, length)

    def take_more_laps(self, must_pay: bool) -> None:
        """Two, if windows are asked for, so that both halves of an AllReduce are overlapped."""
        shape_env, length = self._collective.trace.shape_env, self._stripe.length
        for laps in _MORE_LAPS:
            count = laps * self._count
            is_better = shape_env.at_least(self.estimate(laps).saving, self.estimate(self.laps).saving + 1)
            if shape_env.at_least(length, count) and (is_better or (laps == 2 and not must_pay)):
                self.laps, self.windows = laps, windows_of(self._collective, self.cut, count, length // count)

    def estimate(self, laps: int) -> Estimate:
        whole, count = bytes_of(self._stripe.tensor), self._count
        scattered = whole * (count - 1) // count
        gathered = scattered if self._op_type == "AllReduce" else 0
        return estimate(
            self._collective.trace.shape_env,
            [self.cut],
            laps * count,
            blocking=scattered + gathered,
            sent=scattered + gathered,
            exposed=gathered // laps,
            copied=0 if self._op_type == "AllToAll" else whole + whole // count,
        )

    def steps(self, is_kept: bool) -> Iterator[Queued]:
        own, count, result = self._own, self._count, self._collective.result
        for lap in range(self.laps):
            windows = self.windows[lap * count : (lap + 1) * count]
            terms: list[Tensor] = [self._buffer(windows[own]) for _ in range(count)]
            for turn in range(1, count):
                to, origin = (own + turn) % count, (own - turn) % count
                piece = self._buffer(windows[to])
                yield Queued(self._product(windows[to], piece, is_kept), stream_of(count - turn))
                is_summed = self._op_type != "AllToAll"
                room = Piece.whole(terms[origin], origin) if is_summed else self._in_result(windows, origin)
                yield self._exchange([Piece.whole(piece, to)], [room])
            if self._op_type == "AllToAll":
                yield Queued(self._product(windows[own], result, is_kept))
                continue
            yield Queued(self._product(windows[own], terms[own], is_kept))
            if self._op_type == "ReduceScatter":
                axis = self._stripe.first
                yield Queued(stored(padded(summed(terms), axis, result.shape[axis]), result))
                continue
            yield Queued(stored(summed(terms), result, place=partial(self._place, windows[own].start)))
            others = [(own + turn) % count for turn in range(1, count)]
            yield self._exchange(
                [self._in_result(windows, own)._replace(peer=x) for x in others],
                [self._in_result(windows, x) for x in others],
            )

    def _buffer(self, window: Window) -> Placeholder:
        return Placeholder(self._stripe.tensor.dtype, self._stripe.shape(window.length))

    def _product(self, window: Window, into: Tensor, is_kept: bool) -> Kernel:
        kernel, place = self.cut.window(*window)
        (whole,) = (x for x in kernel.stores if x.tensor is self._stripe.tensor)
        index = whole.index if into is self._collective.result else self._stripe.index(whole.index, place)
        others = (x for x in kernel.stores if is_kept or x is not whole)
        return replace(kernel, stores=(*others, replace(whole, tensor=into, index=index)))

    def _place(self, start: Dim, index: Index) -> Index:
        first, shape = self._stripe.first, self._stripe.tensor.shape[self._stripe.first : self._stripe.last]
        return (*index[:first], *unflatten(start + index[first], shape), *index[first + 1 :])

    def _in_result(self, windows: Sequence[Window], rank: int) -> Piece:
        width, (start, length) = element_count(self._stripe.shape(1)), windows[rank]
        return Piece(self._collective.result, start * width, length * width, rank)

    def _exchange(self, sent: Sequence[Piece], received: Sequence[Piece]) -> Queued:
        shape = self._stripe.shape(self.windows[0].length)
        terms = (*self._collective.terms, f"after {len(self.windows)} windows of", shape)
        return Queued(TransferKernel("exchange", (), tuple(sent), tuple(received), terms), Stream.TRANSFERS)
