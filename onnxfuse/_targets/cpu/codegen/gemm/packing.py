"""Generates the loops that pack an operand, with any prologue, into the microkernel's layout."""

from onnx_ir import DataType

from onnxfuse._codegen.text import braced
from onnxfuse._ir.dtypes import BYTES, byte_size
from onnxfuse._ir.scalar import Read, Scalar, walk
from onnxfuse._lowering.kernel_ir.kernels import Axes, extent_of
from onnxfuse._symbolic.expression import Variable, divide_exactly, lookups_in, substitute, variables_of
from onnxfuse._targets.cpu.codegen import printer
from onnxfuse._targets.cpu.codegen.builder import KernelBuilder
from onnxfuse._targets.cpu.codegen.emitter import Frame, Loop
from onnxfuse._targets.cpu.codegen.vector_loop import VectorLoop, stride_along

_PREFETCH_ROWS = 12

Range = tuple[Axes, str, str]  # axes, and the C expressions of a range [first, end) of their linear index


def pack_row(builder: KernelBuilder, frame: Frame, operand: Scalar, dtype: DataType, k: Range) -> list[str]:
    """Packs one row into `to`, as `dtype`."""
    return _copy(builder, frame, operand, dtype, k, [], "to")


def pack_dense(
    builder: KernelBuilder,
    frame: Frame,
    operand: Scalar,
    rows: Range,
    columns: Axes,
    to: str,
    is_stream: bool = False,
) -> list[str]:
    """Packs whole rows as floats, with no padding. `is_stream` says that memory's bandwidth is the limit."""
    count = str(extent_of(columns))
    return _copy_rows(
        builder, frame, operand, DataType.FLOAT, rows, (columns, "0", count), to, count, is_stream=is_stream
    )


def pack_rows(
    builder: KernelBuilder, frame: Frame, operand: Scalar, dtype: DataType, rows: Range, k: Range
) -> list[str]:
    """Packs A into `packed`, rows PACK_LD apart. An M-major A, such as NCHW, is transposed via `staging`."""
    if not prefers_axes(builder, frame, operand, dtype, rows[0], k[0]):
        return _copy_rows(builder, frame, operand, dtype, rows, k, "packed", "PACK_LD")
    to = f"packed + (k_start - {k[1]})"
    k_slice = k[0], "k_start", f"index_min(k_start + LANES, {k[2]})"
    lines = [
        *_copy_rows(builder, frame, operand, dtype, k_slice, rows, "staging", "PACK_LD", is_aligned=False),
        f"MICROKERNELS->transpose(staging, LANES, {rows[2]} - {rows[1]}, {to}, PACK_LD);",
    ]
    return braced(f"for (Index k_start = {k[1]}; k_start < {k[2]}; k_start += LANES)", lines)


def pack_panel(
    builder: KernelBuilder,
    frame: Frame,
    operand: Scalar,
    dtype: DataType,
    k: Range,
    columns: Range,
    may_transpose: bool = True,
) -> list[str]:
    """Packs a B panel into `packed`: NR elements for each k, or for each four k of an 8-bit type.

    A K-major B is first copied to `staging` and then transposed.
    """
    is_transposed = dtype in BYTES or (
        may_transpose and prefers_axes(builder, frame, operand, dtype, k[0], columns[0])
    )
    if is_transposed:
        copy = _copy_rows(builder, frame, operand, dtype, columns, k, "staging", "PACK_LD")
    else:
        copy = _copy_rows(builder, frame, operand, dtype, k, columns, "packed", "NR")
    count, is_partial = f"{k[2]} - {k[1]}", f"{columns[2]} - {columns[1]} < NR"
    # Zero the padding: stale data could be subnormal, which is slow.
    if not is_transposed:
        return [f"if ({is_partial}) __builtin_memset(packed, 0, ({count}) * NR * sizeof *packed);", *copy]
    elements = f"({count} + 3) / 4" if dtype in BYTES else count
    clearing = f"for (int i = 0; i < NR; ++i) __builtin_memset(staging + i * PACK_LD, 0, ({elements}) * 4);"
    is_ragged = f"{is_partial} || ({count}) % 4" if dtype in BYTES else is_partial
    return [
        f"if ({is_ragged}) {clearing}",
        *copy,
        f"MICROKERNELS->transpose(staging, NR, {elements}, packed, NR);",
    ]


def prefers_axes(
    builder: KernelBuilder, frame: Frame, operand: Scalar, dtype: DataType, axes: Axes, usual: Axes
) -> bool:
    """Whether to vectorize along `axes` and transpose, because the operand is strided along `usual`."""
    leading = max(
        (x for x in walk([operand]) if isinstance(x, Read)), key=lambda x: len(x.variables), default=None
    )
    return (
        byte_size(dtype) == 4
        and leading is not None
        and stride_along(builder, frame, leading, axes) in (1, 2)
        and stride_along(builder, frame, leading, usual) != 1
    )


def _copy_rows(
    builder: KernelBuilder,
    frame: Frame,
    operand: Scalar,
    dtype: DataType,
    lines: Range,
    lanes: Range,
    to: str,
    ld: str,
    is_aligned: bool = True,
    is_stream: bool = False,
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
        f"{to} + (line - {first}) * {ld}",
        is_aligned,
        is_stream,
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
    is_stream: bool = False,
) -> list[str]:
    axes, first, end = lanes
    simd = VectorLoop(
        builder, frame, axes, [x for x in walk([operand]) if x.indices], "place", first, end, is_aligned
    )
    emitter, element = simd.emitter(outside), printer.memory_type(dtype)
    value = emitter.value(operand)
    if outside and isinstance(operand, Read) and not lookups_in(*operand.index):
        # The hardware prefetcher does not follow large strides.
        offset, line = emitter.offset(operand.tensor, operand.index), outside[0].variable
        step = divide_exactly(offset - substitute(offset, {line: 0}), line.expr)
        if is_stream and step == extent_of(axes):
            emitter.add(f"prefetch_stream({emitter.address(operand)}, 1);")
        elif emitter.lanes.step(offset) == 1 and step and not variables_of(step):
            ahead = emitter.index(offset + _PREFETCH_ROWS * step)
            emitter.add(f"__builtin_prefetch({builder.input(operand.tensor)} + ({ahead}), 0, 2);")
    value = value if dtype in BYTES else printer.converted(value, operand.dtype, dtype)
    emitter.add(f"store_{element}(({element}*)({to}) + ({simd.position} - {first}), {value}, {simd.count});")
    return emitter.lines()
