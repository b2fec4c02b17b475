"""Vectorized loops over a range of flattened axes."""

from collections.abc import Iterable, Sequence

from onnxfuse._ir.scalar import Read, Scalar
from onnxfuse._lowering.kernel_ir.kernels import Axes, Store, extent_of
from onnxfuse._symbolic.expression import Dim, Division, Variable, nested_atoms
from onnxfuse._targets.cpu.codegen.builder import KernelBuilder
from onnxfuse._targets.cpu.codegen.emitter import ExprEmitter, Frame, Loop, VectorLanes

Access = Scalar | Store


class VectorLoop:
    """A loop nest over the linear indices [first, end) of `axes`.

    The trailing axes that all `accesses` can treat as one are collapsed into the inner, vectorized loop.
    The outer loop counts those lines.
    `is_aligned` says that each bound is a multiple of the vector width, or the end of the axes.
    `is_whole` says that the range is one of whole vectors.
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
        is_whole: bool = False,
    ) -> None:
        self._builder, lanes = builder, builder.arch.lanes
        split = _inner_start(builder, frame, axes, accesses)
        outer, inner = axes[:split], axes[split:]
        line, along = Variable(f"{name}_line", extent_of(outer)), Variable(name, extent_of(inner))
        self.frame = frame.at(line.expr, outer).at(along.expr, inner)
        is_full = is_aligned and isinstance(along.extent, int) and along.extent % lanes == 0
        is_full |= is_whole and not outer
        self.vector = VectorLanes(
            along=along,
            active="LANES" if is_full else f"{name}_count",
            is_aligned=is_full or (is_aligned and not outer),
        )
        self.loops, self.position = [], name
        if outer:
            length = builder.extent(along.extent)
            base = f"{line.name} * {length}"
            self.position = f"{base} + {name}"
            start = f"Index {line.name} = quotient({first}, {length})"
            self.loops = [Loop(line, f"for ({start}; {base} < {end}; ++{line.name})")]
            first, end = f"index_max({first} - {base}, 0)", f"index_min({end} - {base}, {length})"
        opening = f"for (Index {name} = {first}, {name}_end = {end}; {name} < {name}_end; {name} += LANES)"
        tail = [] if is_full else [f"const int {name}_count = index_min({name}_end - {name}, LANES);"]
        self.loops.append(Loop(along, opening, tail))

    @property
    def count(self) -> str:
        return self.vector.active

    def emitter(self, outside: Sequence[Loop] = ()) -> ExprEmitter:
        return ExprEmitter(self._builder, self.frame, self.vector, [*outside, *self.loops])

    def mask_tail(self, value: str, lanes: str, fill: str) -> str:
        """`value`, with `fill` in the inactive lanes."""
        if self.count == "LANES":
            return value
        return f"MASK_TAIL({lanes}, {value}, {self.count}, {fill})"


def stride_along(
    builder: KernelBuilder, frame: Frame, access: Read | Store, axes: Axes, is_aligned: bool = True
) -> int | None:
    """The stride of `access` along the last of `axes`, in elements, if it is constant."""
    if not axes:
        return None
    probe = _probe(builder, frame, axes[-1], is_aligned)
    return probe.lanes.step(probe.offset(access.tensor, access.index))


def _probe(builder: KernelBuilder, frame: Frame, along: Variable, is_aligned: bool = True) -> ExprEmitter:
    """An emitter for analysis only, whose lines are discarded."""
    return ExprEmitter(
        builder, Frame(frame.coordinates), VectorLanes(along=along, active="", is_aligned=is_aligned)
    )


def _inner_start(builder: KernelBuilder, frame: Frame, axes: Axes, accesses: Sequence[Access]) -> int:
    def cost(split: int) -> tuple[int, int]:
        along = Variable("probe", extent_of(axes[split:]))
        probe = _probe(builder, frame.at(along.expr, axes[split:]), along)
        indices = list(_indices(probe, accesses))
        divisions = [x for x in nested_atoms(*indices) if isinstance(x, Division) and along in x.variables]
        return sum(probe.lanes.step(x) is None for x in indices), len(divisions)

    # Ties go to the longest inner loop.
    return min(range(len(axes)), key=cost) if len(axes) > 1 else 0


def _indices(probe: ExprEmitter, accesses: Iterable[Access]) -> Iterable[Dim]:
    for x in accesses:
        if isinstance(x, Read | Store):
            yield probe.offset(x.tensor, x.index)
        if isinstance(x, Scalar):
            yield from map(probe.placed, x.guard if isinstance(x, Read) else x.indices)
