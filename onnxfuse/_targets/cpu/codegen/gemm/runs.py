"""Packs a narrow operand that needs no arithmetic by copying its contiguous runs, a cache line at a time."""

from collections.abc import Callable

from onnx_ir import DataType

from onnxfuse._codegen.text import braced
from onnxfuse._ir.dtypes import BYTES, byte_size
from onnxfuse._ir.scalar import Apply, Predicate, Read, Scalar
from onnxfuse._lowering.kernel_ir.kernels import Axes, extent_of
from onnxfuse._symbolic.expression import Dim, Variable, substitute, variables_of
from onnxfuse._targets.cpu.codegen.builder import KernelBuilder
from onnxfuse._targets.cpu.codegen.emitter import ExprEmitter, Frame, Loop

_LONG_RUN = 32  # bytes
_FEW_RUNS = 9


def copy_runs(
    builder: KernelBuilder,
    frame: Frame,
    operand: Scalar,
    dtype: DataType,
    lanes: tuple[Axes, str, str],
    outside: list[Loop],
    to: str,
    by_element: Callable[[str, str], list[str]],
) -> list[str] | None:
    """None if `operand` is no such one. `by_element` packs a range of a run that is partly padding."""
    axes, first, end = lanes
    match operand:
        case Read() as read:
            inside, fill = read.guard, None
        case Apply(function="select", operands=(Predicate(conditions=inside), Read() as read, fill)) if (
            dtype in BYTES and set(read.guard) <= set(inside) and fill.variables.isdisjoint(axes)
        ):
            pass
        case _:
            return None
    if read.lookups or builder.layouts[read.tensor].dtype != dtype or byte_size(dtype) > 2:
        return None
    split = _run_start(builder, frame, read, inside, axes, _LONG_RUN // byte_size(dtype))
    if split is None:
        return None

    inner, run = axes[split:], Variable("run", extent_of(axes[:split]))
    length, width = builder.extent(extent_of(inner)), byte_size(dtype)
    unrolling = (
        "UNROLLED " if end.isdigit() and isinstance(run.extent, int) and run.extent <= _FEW_RUNS else ""
    )
    bounds = f"const Index from = run * {length}, low = index_max({first} - from, 0), " + (
        f"high = index_min({end} - from, {length});"
    )
    loop = Loop(
        run,
        f"{unrolling}for (Index run = quotient({first}, {length}); run * {length} < {end}; ++run)",
        [bounds],
    )
    emitter = ExprEmitter(builder, frame.at(run.expr, axes[:split]).at(0, inner), loops=[*outside, loop])
    is_inside = emitter.condition(emitter.placed(_least(x, inner)) for x in inside)
    source, filler = emitter.address(read), f"{emitter.value(fill)}[0]" if fill else "0"
    target = f"(char*)({to}) + (from + low - {first}) * {width}"
    is_whole_or_padding = variables_of(*inside).isdisjoint(inner)
    source = f"{is_inside} ? {source} + low : 0" if is_whole_or_padding else f"{source} + low"
    # A constant length needs no loop and no mask.
    copy = [
        f"if (high - low == {length}) copy_bytes({target}, {source}, {filler}, {length} * {width});",
        f"else copy_bytes({target}, {source}, {filler}, (high - low) * {width});",
    ]
    if not is_whole_or_padding:
        copy = [
            *braced(f"if ({is_inside})", copy),
            *braced("else", by_element("(from + low)", "(from + high)")),
        ]
    for line in copy:
        emitter.add(line)
    return emitter.lines()


def _run_start(
    builder: KernelBuilder, frame: Frame, read: Read, inside: tuple[Dim, ...], axes: Axes, enough: int
) -> int | None:
    """Of the trailing `axes` that make a run. Those that padding depends on join only a short one."""
    offset = ExprEmitter(builder, Frame(frame.coordinates)).offset(read.tensor, read.index)
    start, length = None, extent_of(())
    for place, axis in reversed(list(enumerate(axes))):
        is_long = not isinstance(length, int) or length >= enough
        steps = [_step(x, axis) for x in inside]
        if axis.extent != 1 and (
            _step(offset, axis) != length
            or not all(isinstance(x, int) for x in steps)
            or (is_long and any(steps))
        ):
            break
        start, length = place, length * axis.extent
    return start if length != 1 else None


def _step(x: Dim, axis: Variable) -> Dim:
    return substitute(x, {axis: axis.expr + 1}) - x


def _least(condition: Dim, axes: Axes) -> Dim:
    """An expression that is, at the start of a run over `axes`, the least that `condition` gets in it."""
    steps = ((_step(condition, axis), axis.extent - 1) for axis in axes)
    return condition + sum(step * last for step, last in steps if isinstance(step, int) and step < 0)
