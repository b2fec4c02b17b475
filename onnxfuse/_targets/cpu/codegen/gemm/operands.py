"""Copy an operand, whatever expression it is, to where a tile's product reads it."""

from onnx_ir import DataType

from onnxfuse._codegen.text import braced
from onnxfuse._ir.dtypes import BYTES, byte_size
from onnxfuse._ir.scalar import Read, Scalar, walk
from onnxfuse._lowering.kernel_ir.kernels import Axes, extent_of
from onnxfuse._symbolic.expression import Variable, divide_exactly, substitute, variables_of
from onnxfuse._targets.cpu.codegen import printer
from onnxfuse._targets.cpu.codegen.builder import KernelBuilder
from onnxfuse._targets.cpu.codegen.emitter import Frame, Loop
from onnxfuse._targets.cpu.codegen.sweep import Sweep, step_along

_LINES_AHEAD = 12

Range = tuple[Axes, str, str]  # the first place, and the end


def fill_row(
    builder: KernelBuilder, frame: Frame, operand: Scalar, dtype: DataType, terms: Range
) -> list[str]:
    """Writes the terms to `to`, as `dtype`."""
    return _copy(builder, frame, operand, dtype, terms, [], "to")


def fill_rows(
    builder: KernelBuilder, frame: Frame, operand: Scalar, dtype: DataType, rows: Range, terms: Range
) -> list[str]:
    """Writes them to `room`, PITCH apart. Rows side by side, as in an NCHW image, go by way of `spare`."""
    if not _is_better_along(builder, frame, operand, dtype, rows[0], terms[0]):
        return _lines(builder, frame, operand, dtype, rows, terms, "room", "PITCH")
    some = terms[0], "some", f"at_most(some + LANES, {terms[2]})"
    lines = [
        *_lines(builder, frame, operand, dtype, some, rows, "spare", "PITCH", is_aligned=False),
        f"ROUTINES->turn(spare, LANES, {rows[2]} - {rows[1]}, room + (some - {terms[1]}), PITCH);",
    ]
    return braced(f"for (Index some = {terms[1]}; some < {terms[2]}; some += LANES)", lines)


def fill_panel(
    builder: KernelBuilder, frame: Frame, operand: Scalar, dtype: DataType, terms: Range, columns: Range
) -> list[str]:
    """Writes a line of columns to `room` for each term, or for each four terms that are bytes.

    Terms that lie side by side are first written to `spare`, as rows, and then turned.
    """
    is_turned = dtype in BYTES or _is_better_along(builder, frame, operand, dtype, terms[0], columns[0])
    if is_turned:
        copy = _lines(builder, frame, operand, dtype, columns, terms, "spare", "PITCH")
    else:
        copy = _lines(builder, frame, operand, dtype, terms, columns, "room", "PANEL")
    count, missing = f"{terms[2]} - {terms[1]}", f"{columns[2]} - {columns[1]} < PANEL"
    # What is left over from other work could be subnormal, which is slow.
    if not is_turned:
        return [f"if ({missing}) __builtin_memset(room, 0, ({count}) * PANEL * sizeof *room);", *copy]
    elements = f"({count} + 3) / 4" if dtype in BYTES else count
    clearing = f"for (int i = 0; i < PANEL; ++i) __builtin_memset(spare + i * PITCH, 0, ({elements}) * 4);"
    is_ragged = f"{missing} || ({count}) % 4" if dtype in BYTES else missing
    return [f"if ({is_ragged}) {clearing}", *copy, f"ROUTINES->turn(spare, PANEL, {elements}, room, PANEL);"]


def _is_better_along(
    builder: KernelBuilder, frame: Frame, operand: Scalar, dtype: DataType, axes: Axes, usual: Axes
) -> bool:
    """Whether lanes should run along `axes`, even though the copy must then be turned."""
    leading = max(
        (x for x in walk([operand]) if isinstance(x, Read)), key=lambda x: len(x.variables), default=None
    )
    return (
        byte_size(dtype) == 4
        and leading is not None
        and step_along(builder, frame, leading, axes) in (1, 2)
        and step_along(builder, frame, leading, usual) != 1
    )


def _lines(
    builder: KernelBuilder,
    frame: Frame,
    operand: Scalar,
    dtype: DataType,
    lines: Range,
    lanes: Range,
    to: str,
    pitch: str,
    is_aligned: bool = True,
) -> list[str]:
    axes, first, end = lines
    line = Variable("line", extent_of(axes))
    loop = Loop(line, f"for (Index line = {first}; line < {end}; ++line)")
    return _copy(
        builder,
        frame.at(line.expr, axes),
        operand,
        dtype,
        lanes,
        [loop],
        f"{to} + (line - {first}) * {pitch}",
        is_aligned,
    )


def _copy(
    builder: KernelBuilder,
    frame: Frame,
    operand: Scalar,
    dtype: DataType,
    lanes: Range,
    outside: list[Loop],
    to: str,
    is_aligned: bool = True,
) -> list[str]:
    axes, first, end = lanes
    sweep = Sweep(
        builder, frame, axes, [x for x in walk([operand]) if x.indices], "place", first, end, is_aligned
    )
    emitter, element = sweep.emitter(outside), printer.memory_type(dtype)
    value = emitter.value(operand)
    if outside and isinstance(operand, Read) and not operand.lookups:
        # Lines that lie far apart are more than the processor foresees.
        offset, line = emitter.offset(operand.tensor, operand.index), outside[0].variable
        step = divide_exactly(offset - substitute(offset, {line: 0}), line.expr)
        if emitter.lanes.step(offset) == 1 and step and not variables_of(step):
            ahead = emitter.index(offset + _LINES_AHEAD * step)
            emitter.add(f"__builtin_prefetch({builder.input(operand.tensor)} + ({ahead}), 0, 2);")
    value = value if dtype in BYTES else printer.converted(value, operand.dtype, dtype)
    emitter.add(
        f"store_{element}(({element}*)({to}) + ({sweep.position} - {first}), {value}, {sweep.count});"
    )
    return emitter.lines()
