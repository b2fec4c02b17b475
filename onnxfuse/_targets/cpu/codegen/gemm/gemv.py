"""GEMV for a B with a prologue, such as int4 weights: B is decoded in registers and never packed."""

from typing import NamedTuple

from onnx_ir import DataType

from onnxfuse._codegen.guards import SizeGuards
from onnxfuse._ir.dtypes import QUANTIZED_TYPES, byte_size
from onnxfuse._ir.scalar import Apply, Read, Scalar, walk
from onnxfuse._lowering.kernel_ir.gemm import GemmKernel
from onnxfuse._lowering.kernel_ir.kernels import Axes, extent_of
from onnxfuse._symbolic.expression import Variable, divide_exactly, substitute, variables_of
from onnxfuse._targets.cpu.codegen.builder import KernelBuilder
from onnxfuse._targets.cpu.codegen.emitter import ExprEmitter, Frame, Loop, VectorLanes, nested
from onnxfuse._targets.cpu.codegen.vector_loop import VectorLoop

_MAX_M = 4
_K_UNROLL = 16  # no quantization block is shorter, so an unrolled group has one scale
_PREFETCH_GROUPS = 8
_FMAS_IN_FLIGHT = 8  # that hide their latency


class _Columns(NamedTuple):
    """How a panel's columns are visited: `loops` go around the loop over k, and `each_vector` inside it."""

    frame: Frame
    lanes: VectorLanes
    loops: list[Loop]
    each_vector: Loop
    place: str  # in the panel


def has_few_rows(kernel: GemmKernel, sizes: SizeGuards) -> bool:
    return sizes.at_most(extent_of(kernel.m), _MAX_M)


def gemv_m(kernel: GemmKernel, sizes: SizeGuards) -> int:
    """The M to generate a GEMV for, or 0 if the kernel needs the microkernel."""
    m, k = extent_of(kernel.m), extent_of(kernel.k)
    suits = kernel.acc_dtype == DataType.FLOAT and isinstance(k, int) and k > 0 and k % _K_UNROLL == 0
    return 0 if not suits or not has_few_rows(kernel, sizes) else 1 if sizes.at_most(m, 1) else _MAX_M


def gemv_body(
    builder: KernelBuilder, frame: Frame, k_axes: Axes, n_axes: Axes, b: Scalar, nr: int
) -> list[str]:
    """The microkernel's work on `height` rows over [k0, k1), with B computed on the fly."""
    group, k = Variable("group", extent_of(k_axes) // _K_UNROLL), Variable("k", _K_UNROLL)
    starts, prefetches = _prefetches(builder, frame, k_axes, n_axes, b, nr)
    frame = frame.at(group.expr * _K_UNROLL + k.expr, k_axes)
    accesses = [x for x in walk([b]) if x.indices]
    columns = _columns(builder, frame, n_axes, accesses, nr)
    unrolled = Loop(k, f"UNROLLED for (Index k = 0; k < {_K_UNROLL}; ++k)")
    products = ExprEmitter(builder, columns.frame, columns.lanes, [unrolled, columns.each_vector])
    sums = ExprEmitter(builder, columns.frame, columns.lanes, [columns.each_vector])
    codes, scale = _factors(b, products, k)
    a, acc = f"splat_f32(a_rows[row][group * {_K_UNROLL} + k - k0])", "acc[row][vector][k % CHAINS]"
    products.add(f"EACH_ROW {acc} = multiply_add_in_order({a}, {products.value(codes)}, {acc});")
    to, count = f"(f32*)args->c + row * NR + {columns.place}", columns.lanes.active
    before, own = (
        f"load_f32({to}, {count})",
        "(CHAINS > 1 ? acc[row][vector][0] + acc[row][vector][1] : acc[row][vector][0])",
    )
    total = f"multiply_add({own}, {sums.value(scale)}, {before})" if scale else f"{before} + {own}"
    sums.add(f"EACH_ROW if (row < height) store_f32({to}, {total}, {count});")
    vectors = columns.each_vector.variable.extent
    body = [
        f"enum {{ CHAINS = GEMV_M * {vectors} < {_FMAS_IN_FLIGHT} ? 2 : 1 }};",
        f"vf32 acc[GEMV_M][{vectors}][2] = {{0}};",
        *products.lines(),
        *sums.lines(),
    ]
    groups = Loop(
        group, f"for (Index group = k0 / {_K_UNROLL}; group < k1 / {_K_UNROLL}; ++group)", prefetches
    )
    return [
        "#define EACH_ROW UNROLLED for (int row = 0; row < GEMV_M; ++row)",
        "const f32* a_rows[GEMV_M];",
        "EACH_ROW a_rows[row] = (const f32*)args->a + index_min(row, height - 1) * args->lda;",
        "if (!args->accumulate) __builtin_memset(args->c, 0, height * NR * sizeof(f32));",
        "const Index part_panel = n0 / NR;",
        *starts,
        *nested([groups, *columns.loops], body),
        "return;",
    ]


def _columns(builder: KernelBuilder, frame: Frame, n_axes: Axes, accesses: list[Scalar], nr: int) -> _Columns:
    """A whole panel's vectors are taken together, and otherwise one after another."""
    simd, width = VectorLoop(builder, frame, n_axes, accesses, "column", "n0", "n1"), builder.arch.lanes
    is_whole = len(simd.loops) == 1 and not extent_of(n_axes) % nr
    vector = Variable("vector", nr // width if is_whole else 1)
    each = Loop(vector, f"UNROLLED for (Index vector = 0; vector < {vector.extent}; ++vector)")
    if not is_whole:
        return _Columns(simd.frame, simd.vector, simd.loops, each, f"({simd.position} - n0)")
    panel, column = Variable("part_panel", extent_of(n_axes) // nr), Variable("column", width)
    frame = frame.at(panel.expr * nr + vector.expr * width + column.expr, n_axes)
    once = Loop(column, "for (Index column = 0; column < LANES; column += LANES)")
    return _Columns(frame, VectorLanes(column, "LANES", is_aligned=True), [once], each, "vector * LANES")


def _factors(b: Scalar, emitter: ExprEmitter, k: Variable) -> tuple[Scalar, Scalar | None]:
    """Quantized codes and a scale that does not vary with `k`, which can multiply their sum. Or `b` alone."""
    match b:
        case Apply(DataType.FLOAT, "mul", (codes, Read() as scale)) if not scale.lookups:
            reads = [x for x in walk([codes]) if isinstance(x, Read)]
            is_quantized = any(x.dtype in QUANTIZED_TYPES for x in reads)
            if is_quantized and k not in variables_of(*map(emitter.placed, scale.indices)):
                return codes, scale
    return b, None


def _prefetches(
    builder: KernelBuilder, frame: Frame, k_axes: Axes, n_axes: Axes, b: Scalar, nr: int
) -> tuple[list[str], list[str]]:
    """Lines for before the loop over groups and for inside it, which fetch a later group of each panel.

    The hardware's prefetcher stops at each page, and loses track where a compiler reorders a group's loads.
    """
    panel, groups = Variable("part_panel", (extent_of(n_axes) + nr - 1) // nr), extent_of(k_axes) // _K_UNROLL
    emitter, lines = ExprEmitter(builder, frame.at(panel.expr * nr, n_axes).at(0, k_axes)), []
    for x in (x for x in walk([b]) if isinstance(x, Read) and not x.guard and not x.lookups):
        offset = emitter.offset(x.tensor, x.index)
        length = divide_exactly(offset - substitute(offset, {panel: 0}), panel.expr)
        if isinstance(length, int) and length > nr:
            step = length * byte_size(builder.layouts[x.tensor].dtype) // groups
            ahead = f"(const char*)({emitter.address(x)}) + (group + {_PREFETCH_GROUPS}) * {step}"
            lines.append(
                f"UNROLLED for (int at = 0; at < {step}; at += 64) __builtin_prefetch({ahead} + at);"
            )
    return emitter.lines() if lines else [], lines
