"""Emits the gather loader, for a convolution whose image has no contiguous vectors along K or M.

A short K is unrolled, so that each tap's offset is a constant and neighbouring taps share a load. K is not
padded for that: a load may take a neighbouring pixel along, but only the window's own reach the tile.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from onnxfuse._codegen.text import braced
from onnxfuse._ir.dtypes import byte_size, compute_type
from onnxfuse._ir.scalar import Read, Scalar, inside, read, select, unrounded, walk, with_indices, with_reads
from onnxfuse._lowering.kernel_ir.gemm import GemmKernel
from onnxfuse._lowering.kernel_ir.kernels import extent_of, unflatten_axes
from onnxfuse._plan_ir.host_expr import round_up
from onnxfuse._symbolic.expression import Dim, Variable, evaluate, is_nonnegative, substitute, terms_of
from onnxfuse._symbolic.indexing import offset_of
from onnxfuse._targets.cuda.arithmetic import Math
from onnxfuse._targets.cuda.codegen.builder import KernelBuilder, SizeClass, functor
from onnxfuse._targets.cuda.codegen.emitter import ExprEmitter
from onnxfuse._targets.cuda.codegen.gemm.frame import Frame
from onnxfuse._targets.cuda.codegen.mma.operands import leading_read
from onnxfuse._targets.cuda.codegen.printer import TYPES
from onnxfuse._targets.cuda.codegen.template import VECTOR_BYTES, Template

SHORT_K = 512  # the longest that is unrolled
_LONGEST_RUN = 32  # the elements that a thread holds in registers at a time
_MOST_UNROLLED_SCALARS = 8 * SHORT_K  # of the operand's prologue, over all of K
_SECTOR_BYTES = 32


class _Load(NamedTuple):
    """An aligned vector of the image. It is zero unless each of `guard` is >= 0."""

    offset: Dim
    width: int
    guard: tuple[Dim, ...]


class Gather:
    """`image` is the operand's main read. `copies` is the equivalent of `OperandTile.copies`."""

    def __init__(
        self, template: Template[GemmKernel, Any], size_class: SizeClass, frame: Frame, image: Read
    ) -> None:
        self._template, self._frame, self._image = template, frame, image
        self._kernel = kernel = template.kernel
        self._operand = unrounded(kernel.a, kernel.dtype)
        self._layout, self._k = template.layouts[image.tensor], evaluate(extent_of(kernel.k), {})
        self._chunk = VECTOR_BYTES // byte_size(kernel.dtype)
        self._is_unrolled = not _has_whole_vectors(kernel)
        self._probes = {
            width: template.probe(size_class, {}, Variable("lane", width), width)
            for width in (1, 2, 4, 8, 16)
            if width * byte_size(self._layout.dtype) <= VECTOR_BYTES
        }
        # A whole row of A if it is unrolled, and otherwise any one run.
        length = round_up(self._k, frame.tile_k) if self._is_unrolled else min(frame.tile_k, _LONGEST_RUN)
        pixels = [x for _, x in self._elements(0 if self._is_unrolled else self._any_start(length), length)]
        loads = {width: len({self._load_of(x, width)[0] for x in pixels}) for width in self._probes}
        self._width = min(loads, key=loads.__getitem__)
        # A copy is a load and a store.
        self.copies = max(round((loads[self._width] * self._chunk / length + 1) / 2), 1)

    def lines(self, builder: KernelBuilder, extent: int, threads: int) -> list[str]:
        """Defines `loader_a`, for a tile of `extent` rows."""
        builder.include("gemm/gather")
        tile_k = self._frame.tile_k
        length = min(max(tile_k * extent // threads, self._chunk), tile_k, _LONGEST_RUN)
        if self._is_unrolled:
            cases = (
                braced(f"case {run}:", [*self._run_lines(builder, start, length), "break;"])
                for run, start in enumerate(range(0, round_up(self._k, tile_k), length))
            )
            body = braced("switch (run)", [line for case in cases for line in case])
        else:
            body = self._run_lines(builder, self._any_start(length), length)
        parameters = "TileRun<TileA> to, Index batch, Index row, Index run"
        return [
            *functor("gather_a", parameters, body),
            f"const auto loader_a = gather_loader<TileA, {threads}, {length}>(gather_a);",
        ]

    def _any_start(self, length: int) -> Dim:
        return Variable("run", round_up(self._k, self._frame.tile_k) // length).expr * length

    def _run_lines(self, builder: KernelBuilder, start: Dim, length: int) -> list[str]:
        """Puts the `length` elements from k = `start` on."""
        emitter, dtype, stored = (
            ExprEmitter(builder, self._frame.coordinates),
            self._kernel.dtype,
            self._layout.dtype,
        )
        is_verbatim = self._operand is self._image and stored == dtype
        loaded, values = dict[_Load, str](), []
        for element, pixel in self._elements(start, length):
            load, lane = self._load_of(pixel, self._width)
            if load not in loaded:
                address = f"{builder.input(pixel.tensor)} + ({emitter.index(emitter.placed(load.offset))})"
                guard = emitter.condition(map(emitter.placed, load.guard))
                loaded[load] = emitter.before_lanes(f"load_if<{load.width}>({guard}, {address})")
            value = f"{loaded[load]}[{lane}]"
            emitter.bind(pixel, value if is_verbatim or compute_type(stored) == stored else f"widen({value})")
            values.append(emitter.value(element))
        if self._template.fastest_math is Math.TF32:
            values = [f"to_tf32({value})" for value in values]
        vector = f"Pack<{TYPES[dtype if is_verbatim else self._operand.dtype]}, {self._chunk}>"
        puts = (
            f"to.put({k}, {vector}{{{', '.join(values[k : k + self._chunk])}}});"
            for k in range(0, length, self._chunk)
        )
        return [*emitter.lines(), *puts]

    def _elements(self, start: Dim, length: int) -> Iterator[tuple[Scalar, Read]]:
        """The operand and its main read at each k from `start` on, until K is known to have ended."""
        for place in range(length):
            if is_nonnegative(start + place - self._k):
                return
            left = self._k - 1 - (start + place - place % self._chunk)
            element, pixel = (self._at(x, start + place, left) for x in (self._operand, self._image))
            assert isinstance(pixel, Read)
            yield element if is_nonnegative(left) else select(inside((left,)), element, 0), pixel

    def _at(self, x: Scalar, k: Dim, left: Dim) -> Scalar:
        """`x` at `k`. It reads nothing if `left` is negative."""
        taps = unflatten_axes(k, self._kernel.k)
        x = with_indices(x, lambda index: substitute(index, taps))
        return (
            x if is_nonnegative(left) else with_reads(x, lambda y: read(y.tensor, y.index, (*y.guard, left)))
        )

    def _load_of(self, pixel: Read, width: int) -> tuple[_Load, int]:
        """The vector of `width` elements that holds the pixel, and its lane, or else a scalar load."""
        probe, layout = self._probes[width], self._layout
        offset, is_multiple = probe.offset(pixel.tensor, pixel.index), probe.lanes.is_multiple
        # An aligned vector then lies within one line of the image.
        lines = (x for x, stride in zip(pixel.tensor.shape, layout.strides, strict=True) if stride == 1)
        has_whole_lines = is_multiple(layout.offset) and any(map(is_multiple, lines))
        if not (has_whole_lines and is_multiple(offset - _constant_of(offset))):
            return _Load(offset=offset, width=1, guard=pixel.guard), 0

        def rounded_down(x: Dim) -> Dim:
            """To a multiple of the width, which keeps its sign. Neighbouring taps then have equal guards."""
            return x - _constant_of(x) % width if is_multiple(x - _constant_of(x)) else x

        load = _Load(offset=rounded_down(offset), width=width, guard=tuple(map(rounded_down, pixel.guard)))
        return load, _constant_of(offset) % width


def gather_for(
    template: Template[GemmKernel, Any], size_class: SizeClass, frame: Frame, is_async: bool
) -> Gather | None:
    """None where it does not pay. `is_async` says that the operand is otherwise copied by cp.async."""
    kernel, scalars = template.kernel, list(walk([template.kernel.a]))
    image, k = leading_read(kernel.a), extent_of(kernel.k)
    if not (image and kernel.m and kernel.k and isinstance(k, int)) or any(x.lookups for x in scalars):
        return None
    # A warp takes neighbouring rows, which must share sectors.
    layout, row = template.layouts[image.tensor], kernel.m[-1]
    offset = substitute(offset_of(image.index, layout.strides), dict.fromkeys(kernel.k, 0))
    step = substitute(offset, {row: 1}) - substitute(offset, {row: 0})
    if not isinstance(step, int) or abs(step) * byte_size(layout.dtype) > _SECTOR_BYTES:
        return None
    # A long K is better off with the pipeline of cp.async.
    if is_async and k > SHORT_K:
        return None
    # Unless K is unrolled or has whole vectors, each element would take its own divisions.
    can_unroll = k <= SHORT_K and k * len(scalars) <= _MOST_UNROLLED_SCALARS
    return Gather(template, size_class, frame, image) if can_unroll or _has_whole_vectors(kernel) else None


def _has_whole_vectors(kernel: GemmKernel) -> bool:
    """Whether the elements of each 16-byte vector differ only in K's innermost axis."""
    return kernel.k[-1].extent * byte_size(kernel.dtype) % VECTOR_BYTES == 0


def _constant_of(x: Dim) -> int:
    return dict(terms_of(x)).get((), 0)
