"""Copy an operand, whatever expression it is, to where a tile's product reads it."""

from onnx_ir import DataType

from onnxfuse._codegen.cpu import spelling
from onnxfuse._codegen.cpu.block import Frame, Loop
from onnxfuse._codegen.cpu.source import Source
from onnxfuse._codegen.cpu.sweep import Sweep, runs_along
from onnxfuse._lowering.kernels import Axes, extent_of
from onnxfuse._ops.dtypes import BYTES, byte_size
from onnxfuse._ops.scalar import Read, Scalar, walk
from onnxfuse._symbolic.expression import Variable

Range = tuple[Axes, str, str]  # the first place, and the end


def fill_row(source: Source, frame: Frame, operand: Scalar, dtype: DataType, terms: Range) -> list[str]:
    """Writes the terms to `to`, as `dtype`."""
    return _copy(source, frame, operand, dtype, terms, [], "to")


def fill_panel(
    source: Source, frame: Frame, operand: Scalar, dtype: DataType, terms: Range, columns: Range
) -> list[str]:
    """Writes a line of columns to `room` for each term, or for each four terms that are bytes.

    Terms that lie side by side are first written to `spare`, as rows, and then turned.
    """
    reads = [x for x in walk([operand]) if isinstance(x, Read)]
    leading = max(reads, key=lambda x: len(x.variables), default=None)
    is_turned = dtype in BYTES or (
        byte_size(dtype) == 4
        and leading is not None
        and runs_along(source, frame, leading, terms[0])
        and not runs_along(source, frame, leading, columns[0])
    )
    (axes, first, end), lanes = (columns, terms) if is_turned else (terms, columns)
    line = Variable("line", extent_of(axes))
    loop = Loop(line, f"for (Index line = {first}; line < {end}; ++line)")
    target, pitch = ("spare", "PITCH") if is_turned else ("room", "PANEL")
    to = f"{target} + (line - {first}) * {pitch}"
    copy = _copy(source, frame.at(line.expr, axes), operand, dtype, lanes, [loop], to)
    count, missing = f"{terms[2]} - {terms[1]}", f"{columns[2]} - {columns[1]} < PANEL"
    # What is left over from other work could be subnormal, which is slow.
    if not is_turned:
        return [f"if ({missing}) __builtin_memset(room, 0, ({count}) * PANEL * sizeof *room);", *copy]
    elements = f"({count} + 3) / 4" if dtype in BYTES else count
    clearing = f"for (int i = 0; i < PANEL; ++i) __builtin_memset(spare + i * PITCH, 0, ({elements}) * 4);"
    is_ragged = f"{missing} || ({count}) % 4" if dtype in BYTES else missing
    return [f"if ({is_ragged}) {clearing}", *copy, f"call->routines->turn(spare, room, {elements});"]


def _copy(
    source: Source, frame: Frame, operand: Scalar, dtype: DataType, lanes: Range, outside: list[Loop], to: str
) -> list[str]:
    axes, first, end = lanes
    sweep = Sweep(source, frame, axes, [x for x in walk([operand]) if x.indices], "place", first, end)
    block, element = sweep.block(outside), spelling.memory_type(dtype)
    value = block.value(operand)
    value = value if dtype in BYTES else spelling.converted(value, operand.dtype, dtype)
    block.add(f"store_{element}(({element}*)({to}) + ({sweep.position} - {first}), {value}, {sweep.count});")
    return block.lines()
