"""Loops that take a range of several axes a vector at a time."""

from collections.abc import Iterable, Sequence

from onnxfuse._ir.scalar import Read, Scalar
from onnxfuse._lowering.kernel_ir.kernels import Axes, Store, extent_of
from onnxfuse._symbolic.expression import Dim, Division, Variable, nested_atoms
from onnxfuse._targets.cpu.codegen.builder import KernelBuilder
from onnxfuse._targets.cpu.codegen.emitter import ExprEmitter, Frame, Loop, Vector

Access = Scalar | Store


class Sweep:
    """The places from `first` to `end` of `axes`, counted as one.

    If `is_aligned`, both begin a vector or are the end.
    The last axes that all the `accesses` can take as one make a line, along which the lanes run.
    """

    def __init__(
        self,
        builder: KernelBuilder,
        frame: Frame,
        axes: Axes,
        accesses: Sequence[Access],
        name: str,
        first: str,
        end: str,
        is_aligned: bool = True,
    ) -> None:
        self._builder, lanes = builder, builder.arch.lanes
        cut = _line_start(builder, frame, axes, accesses)
        outer, inner = axes[:cut], axes[cut:]
        line, along = Variable(f"{name}_line", extent_of(outer)), Variable(name, extent_of(inner))
        self.frame = frame.at(line.expr, outer).at(along.expr, inner)
        is_full = is_aligned and isinstance(along.extent, int) and along.extent % lanes == 0
        self.vector = Vector(
            along, "LANES" if is_full else f"{name}_count", is_full or (is_aligned and not outer)
        )
        self.loops, self.position = [], name
        if outer:
            length = builder.extent(along.extent)
            passed = f"{line.name} * {length}"
            self.position = f"{passed} + {name}"
            self.loops = [
                Loop(
                    line,
                    f"for (Index {line.name} = quotient({first}, {length}); {passed} < {end}; ++{line.name})",
                )
            ]
            first, end = f"at_least({first} - {passed}, 0)", f"at_most({end} - {passed}, {length})"
        opening = f"for (Index {name} = {first}, {name}_end = {end}; {name} < {name}_end; {name} += LANES)"
        counting = [] if is_full else [f"const int {name}_count = at_most({name}_end - {name}, LANES);"]
        self.loops.append(Loop(along, opening, counting))

    @property
    def count(self) -> str:
        return self.vector.live

    def emitter(self, outside: Sequence[Loop] = ()) -> ExprEmitter:
        return ExprEmitter(self._builder, self.frame, self.vector, [*outside, *self.loops])

    def only_live(self, value: str, lanes: str, filler: str) -> str:
        """`value`, with `filler` in the lanes past the count."""
        if self.count == "LANES":
            return value
        return f"ONLY_LIVE({lanes}, {value}, {self.count}, {filler})"


def step_along(
    builder: KernelBuilder, frame: Frame, access: Read | Store, axes: Axes, is_aligned: bool = True
) -> int | None:
    """How many elements on in memory a step along the last of `axes` leads, if that is a constant."""
    if not axes:
        return None
    probe = _probe(builder, frame, axes[-1], is_aligned)
    return probe.lanes.step(probe.offset(access.tensor, access.index))


def _probe(builder: KernelBuilder, frame: Frame, along: Variable, is_aligned: bool = True) -> ExprEmitter:
    """Nothing is written from it."""
    return ExprEmitter(builder, Frame(frame.coordinates), Vector(along, "", is_aligned))


def _line_start(builder: KernelBuilder, frame: Frame, axes: Axes, accesses: Sequence[Access]) -> int:
    def awkwardness(cut: int) -> tuple[int, int]:
        along = Variable("probe", extent_of(axes[cut:]))
        probe = _probe(builder, frame.at(along.expr, axes[cut:]), along)
        indices = list(_indices(probe, accesses))
        divisions = [x for x in nested_atoms(*indices) if isinstance(x, Division) and along in x.variables]
        return sum(probe.lanes.step(x) is None for x in indices), len(divisions)

    # Of those that are equally good, the longest.
    return min(range(len(axes)), key=awkwardness) if len(axes) > 1 else 0


def _indices(probe: ExprEmitter, accesses: Iterable[Access]) -> Iterable[Dim]:
    for x in accesses:
        if isinstance(x, Read | Store):
            yield probe.offset(x.tensor, x.index)
        if isinstance(x, Scalar):
            yield from map(probe.placed, x.guard if isinstance(x, Read) else x.indices)
