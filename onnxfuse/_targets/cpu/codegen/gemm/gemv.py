"""GEMV for a B with a prologue, such as int4 weights: B is decoded in registers and never packed."""

from onnx_ir import DataType

from onnxfuse._codegen.guards import SizeGuards
from onnxfuse._ir.dtypes import byte_size
from onnxfuse._ir.scalar import Read, Scalar, walk
from onnxfuse._lowering.kernel_ir.gemm import GemmKernel
from onnxfuse._lowering.kernel_ir.kernels import Axes, extent_of
from onnxfuse._symbolic.expression import Variable, divide_exactly, substitute
from onnxfuse._targets.cpu.codegen.builder import KernelBuilder
from onnxfuse._targets.cpu.codegen.emitter import ExprEmitter, Frame, Loop, nested
from onnxfuse._targets.cpu.codegen.vector_loop import VectorLoop

_MAX_M = 4
_K_UNROLL = 16  # no quantization block is shorter, so an unrolled group has one scale
_PREFETCH_GROUPS = 8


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
    simd = VectorLoop(builder, frame, n_axes, [x for x in walk([b]) if x.indices], "column", "n0", "n1")
    unrolled = Loop(k, f"UNROLLED for (Index k = 0; k < {_K_UNROLL}; ++k)")
    emitter = ExprEmitter(builder, simd.frame, simd.vector, [unrolled])
    a = f"splat_f32(a_rows[row][group * {_K_UNROLL} + k - k0])"
    # Two accumulators for each row hide the latency of the FMA.
    emitter.add(f"EACH_ROW acc[row][k % 2] = multiply_add({a}, {emitter.value(b)}, acc[row][k % 2]);")
    to = f"(f32*)args->c + row * NR + ({simd.position} - n0)"
    total = f"load_f32({to}, {simd.count}) + (acc[row][0] + acc[row][1])"
    body = [
        "vf32 acc[GEMV_M][2] = {0};",
        *emitter.lines(),
        f"EACH_ROW if (row < height) store_f32({to}, {total}, {simd.count});",
    ]
    groups = Loop(
        group, f"for (Index group = k0 / {_K_UNROLL}; group < k1 / {_K_UNROLL}; ++group)", prefetches
    )
    return [
        "#define EACH_ROW UNROLLED for (int row = 0; row < GEMV_M; ++row)",
        "const f32* a_rows[GEMV_M];",
        "EACH_ROW a_rows[row] = (const f32*)args->a + index_min(row, height - 1) * args->lda;",
        "if (!args->accumulate) __builtin_memset(args->c, 0, height * NR * sizeof(f32));",
        *starts,
        *nested([groups, *simd.loops], body),
        "return;",
    ]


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
    return ["const Index part_panel = n0 / NR;", *emitter.lines()] if lines else [], lines
