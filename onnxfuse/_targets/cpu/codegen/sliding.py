"""Finds where a window slides, so that a kernel can load a pixel once for all the taps that read it."""

import math
from typing import NamedTuple

from onnxfuse._ir.scalar import Scalar, walk
from onnxfuse._lowering.kernel_ir.kernels import Axes
from onnxfuse._symbolic.expression import Dim, Variable, substitute, terms_of
from onnxfuse._targets.cpu.codegen.emitter import Frame


class Slide(NamedTuple):
    """A value depends on `position` and `tap` only through the pixel that they reach together.

    Pixels count from the first that position 0 reaches. A transposed convolution has a negative dilation.
    """

    position: Variable
    tap: Variable
    taps: int
    stride: int
    dilation: int

    @property
    def span(self) -> int:
        return (self.taps - 1) * abs(self.dilation) + 1

    @property
    def first_offset(self) -> int:
        """The pixel of tap 0."""
        return self.span - 1 if self.dilation < 0 else 0

    def pixels(self, positions: Dim) -> Dim:
        return (positions - 1) * self.stride + self.span

    def at(self, frame: Frame, pixel: Dim) -> Frame:
        tap = pixel % self.stride if self.dilation > 0 else self.taps - 1
        return frame.at(pixel // self.stride, (self.position,)).at(tap, (self.tap,))


def slide_of(value: Scalar, position: Variable, taps: Axes) -> Slide | None:
    """With one of `taps`, if neighbouring windows overlap."""
    scalars = list(walk([value]))
    if any(x.lookups for x in scalars):
        return None
    indices = [index for x in scalars for index in x.indices]
    for tap in taps:
        factors = (
            [own.get((axis,), 0) for axis in (position, tap)] for own in map(dict, map(terms_of, indices))
        )
        if not isinstance(tap.extent, int) or not (pair := next(filter(all, factors), None)):
            continue
        stride, dilation = (x // math.gcd(*pair) * (1 if pair[0] > 0 else -1) for x in pair)
        overlaps = stride == 1 or (dilation == 1 and stride < tap.extent)
        if overlaps and all(
            substitute(x, {position: position.expr + dilation}) == substitute(x, {tap: tap.expr + stride})
            for x in indices
        ):
            return Slide(position, tap, tap.extent, stride, dilation)
    return None
