"""Generates the loops that pack an operand, with any prologue, into the microkernel's layout."""

from collections.abc import Sequence

from onnx_ir import DataType

from onnxfuse._codegen.text import braced
from onnxfuse._ir.dtypes import byte_size
from onnxfuse._ir.scalar import Read, Scalar, walk
from onnxfuse._lowering.kernel_ir.kernels import Axes, extent_of
from onnxfuse._symbolic.expression import Dim, Variable, divide_exactly, lookups_in, substitute, variables_of
from onnxfuse._targets.cpu.codegen import printer
from onnxfuse._targets.cpu.codegen.builder import KernelBuilder
from onnxfuse._targets.cpu.codegen.emitter import ExprEmitter, Frame, Loop
from onnxfuse._targets.cpu.codegen.gemm.runs import copy_runs
from onnxfuse._targets.cpu.codegen.vector_loop import VectorLoop, stride_along

_PREFETCH_ROWS = 12

Range = tuple[Axes, str, str]  # axes, and the C expressions of a range [first, end) of their linear index


def k_pack_of(dtype: DataType) -> int:
    """How many k values of a packed operand share a 32-bit word."""
    return max(4 // byte_size(dtype), 1)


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
    dtype: DataType = DataType.FLOAT,
) -> list[str]:
    """Packs whole rows at `to`, with no padding. `is_stream` says that memory's bandwidth is the limit."""
    whole, ld = (columns, "0", str(extent_of(columns))), str(extent_of(columns) // k_pack_of(dtype))
    return _copy_rows(builder, frame, operand, dtype, rows, whole, to, ld, is_stream=is_stream)


def pack_rows(
    builder: KernelBuilder, frame: Frame, operand: Scalar, dtype: DataType, rows: Range, k: Range
) -> list[str]:
    """Packs A into `packed`, rows PACKED_LDA apart. An M-major A, such as NCHW, goes via `staging`."""
    if not prefers_axes(builder, frame, operand, dtype, rows[0], k[0]):
        return _copy_rows(builder, frame, operand, dtype, rows, k, "packed", "PACKED_LDA")
    k_pack = k_pack_of(dtype)
    to, step = f"packed + (k_start - {k[1]}) / {k_pack}", f"{k_pack} * LANES"
    k_slice = k[0], "k_start", f"index_min(k_start + {step}, {k[2]})"
    lines = [
        *_copy_rows(
            builder, frame, operand, dtype, k_slice, rows, "staging", "PACK_LD", is_aligned=False, are_k=True
        ),
        f"MICROKERNELS->transpose(staging, LANES, {rows[2]} - {rows[1]}, {to}, PACKED_LDA);",
    ]
    return braced(f"for (Index k_start = {k[1]}; k_start < {k[2]}; k_start += {step})", lines)


def pack_panel(
    builder: KernelBuilder,
    frame: Frame,
    operand: Scalar,
    dtype: DataType,
    k: Range,
    columns: Range,
    may_transpose: bool = True,
) -> list[str]:
    """Packs a B panel into `packed`: NR words for each k, or for as many k as share a word.

    A K-major B is first copied to `staging` and then transposed.
    """
    is_transposed = may_transpose and prefers_axes(builder, frame, operand, dtype, k[0], columns[0])
    k_pack, count, is_partial = k_pack_of(dtype), f"{k[2]} - {k[1]}", f"{columns[2]} - {columns[1]} < NR"
    elements = f"({count} + {k_pack - 1}) / {k_pack}" if k_pack > 1 else count
    # Zero the padding: stale data could be subnormal, which is slow.
    if not is_transposed:
        copy = _copy_rows(builder, frame, operand, dtype, k, columns, "packed", "NR", are_k=True)
        return [f"if ({is_partial}) __builtin_memset(packed, 0, ({elements}) * NR * sizeof *packed);", *copy]
    copy = _copy_rows(builder, frame, operand, dtype, columns, k, "staging", "PACK_LD")
    clearing = f"for (int i = 0; i < NR; ++i) __builtin_memset(staging + i * PACK_LD, 0, ({elements}) * 4);"
    is_ragged = f"{is_partial} || ({count}) % {k_pack}" if k_pack > 1 else is_partial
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
        byte_size(dtype) <= 4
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
    are_k: bool = False,
) -> list[str]:
    """`ld` counts words. If the lines `are_k`, those of a narrow type share them."""
    axes, first, end = lines
    line, sharing = Variable("line", extent_of(axes)), k_pack_of(dtype) if are_k else 1
    loop = Loop(line, f"for (Index line = {first}; line < {end}; ++line)")
    number = f"(line - {first})"
    to = f"{to} + {number if sharing == 1 else f'quotient({number}, {sharing})'} * {ld}"
    frame, in_words = frame.at(line.expr, axes), number if sharing > 1 else None
    return _copy(builder, frame, operand, dtype, lanes, [loop], to, is_aligned, is_stream, in_words)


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
    in_words: str | None = None,
) -> list[str]:
    """`in_words` is the line's number, if it shares the words at `to` with others."""
    axes, origin, element = lanes[0], lanes[1], printer.memory_type(dtype)

    def by_element(first: str, end: str, loops: Sequence[Loop] = (), is_aligned: bool = False) -> list[str]:
        accesses = [x for x in walk([operand]) if x.indices]
        simd = VectorLoop(builder, frame, axes, accesses, "place", first, end, is_aligned)
        emitter = simd.emitter(loops)
        value, place = emitter.value(operand), f"({simd.position} - {origin})"
        if loops and isinstance(operand, Read) and not lookups_in(*operand.index):
            _prefetch(builder, emitter, operand, loops[0].variable, extent_of(axes) if is_stream else 0)
        is_bfloat16 = dtype == DataType.BFLOAT16
        value = value if k_pack_of(dtype) > 1 else printer.converted(value, operand.dtype, dtype)
        if in_words:
            bits = f"widened_u16(flushed_bfloat16({value}))" if is_bfloat16 else value
            emitter.add(
                f"store_in_words({to} + {place}, {bits}, {in_words}, {dtype.bitwidth}, {simd.count});"
            )
        else:
            name = "bfloat16" if is_bfloat16 else element
            emitter.add(f"store_{name}(({element}*)({to}) + {place}, {value}, {simd.count});")
        return emitter.lines()

    runs = None if in_words else copy_runs(builder, frame, operand, dtype, lanes, outside, to, by_element)
    return runs or by_element(origin, lanes[2], outside, is_aligned)


def _prefetch(
    builder: KernelBuilder, emitter: ExprEmitter, operand: Read, line: Variable, stream_step: Dim
) -> None:
    """The hardware prefetcher does not follow large strides. Lines `stream_step` apart are one stream."""
    offset = emitter.offset(operand.tensor, operand.index)
    step = divide_exactly(offset - substitute(offset, {line: 0}), line.expr)
    if step and step == stream_step:
        emitter.add(f"prefetch_stream({emitter.address(operand)}, 1);")
    elif emitter.lanes.step(offset) == 1 and step and not variables_of(step):
        ahead = emitter.index(offset + _PREFETCH_ROWS * step)
        emitter.add(f"__builtin_prefetch({builder.input(operand.tensor)} + ({ahead}), 0, 2);")
