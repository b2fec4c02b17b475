"""The epilogue that reduces groups that lie within one tile. Each is a row for the reduction template."""

from onnxfuse._codegen.reduce_passes import plan_passes, reused_values
from onnxfuse._codegen.text import braced
from onnxfuse._ir.scalar import walk
from onnxfuse._lowering.kernel_ir.gemm import GemmKernel, Groups
from onnxfuse._lowering.kernel_ir.kernels import REDUCED, extent_of
from onnxfuse._symbolic.expression import evaluate
from onnxfuse._targets.cuda.codegen.builder import KernelBuilder, functor
from onnxfuse._targets.cuda.codegen.emitter import ExprEmitter, declare_sizes
from onnxfuse._targets.cuda.codegen.gemm.epilogue.folded_norm import bind_row_factors, start_of_finish
from onnxfuse._targets.cuda.codegen.gemm.frame import Frame, bind_results
from onnxfuse._targets.cuda.codegen.gemm.problem import GemmConfig
from onnxfuse._targets.cuda.codegen.reduce.config import ReduceConfig
from onnxfuse._targets.cuda.codegen.reduce.rows import RowEmitter

_MAX_PERSISTENT_VALUES = 32  # per thread


def tile_group_lines(
    builder: KernelBuilder, kernel: GemmKernel, groups: Groups, config: GemmConfig
) -> list[str]:
    """Defines `finish`, which takes an `Output` tile."""
    builder.include("reduce/reduce", "gemm/epilogue/groups")
    (part,), (height, width) = kernel.parts, (evaluate(x, {}) for x in (groups.height, groups.width))
    frame, row_emitter = Frame(kernel, part.n), _row_emitter(kernel, groups, height, width, config.threads)
    reducing, per_row = row_emitter.config, config.tile_n // part.interleave // width
    count = config.tile_m // height * per_row
    body = [
        "const u32 group = first + Group::row();",
        f"const u32 tile_row = group / {per_row} * {height}, tile_column = group % {per_row} * {width};",
        f"const Index top = output.row + tile_row, left = output.column / {part.interleave} + tile_column;",
        f"const bool is_active = group < {count} && top < M && left < part_n;",
        "const bool is_leader = is_active && Group::thread_rank() == 0;",
        *row_emitter.register_declarations(),
    ]
    for number in range(len(row_emitter.passes)):
        emitter = ExprEmitter(builder, frame.coordinates, frame.column, reducing.width)
        place = f"tile_row + element / {width}, tile_column + element % {width}"
        acc = (
            f"load<{reducing.width}>(Output::at<{part.interleave}>({place}, {x}))"
            for x in range(len(part.results))
        )
        bind_results(emitter, part, [f"{emitter.before_lanes(text)}[{emitter.lane}]" for text in acc])
        bind_row_factors(emitter, kernel)
        row_emitter.elements(emitter, number)
        locating = f"const Index row = top + element / {width}, column = left + element % {width};"
        body += row_emitter.one_pass(number, [locating, *emitter.lines()])
    corner = ["const Index row = top, column = left;"]
    body += row_emitter.row_stores(ExprEmitter(builder, frame.coordinates), kernel.stores_of(REDUCED), corner)
    lines = [
        f"using Group = EpilogueGroup<{reducing.threads_per_row}, {config.threads}>;",
        *start_of_finish(kernel),
        *declare_sizes(builder, {"part_n": extent_of(part.n), "elements": height * width}),
        "const Index batch = output.batch;",
        "#pragma unroll 1",
        *braced(f"for (u32 first = 0; first < {count}; first += {reducing.rows})", body),
    ]
    return functor("finish", "const Output& output", lines)


def shuffles_per_element(kernel: GemmKernel, groups: Groups) -> float:
    """The shuffles that a thread waits for in turn, over the accumulators that it reduces."""
    height, width = (evaluate(x, {}) for x in (groups.height, groups.width))
    rows = _row_emitter(kernel, groups, height, width, threads=32)
    threads, passes = rows.config.threads_per_row, sum(bool(x.accumulations) for x in rows.passes)
    return passes * (threads.bit_length() - 1) * threads / (height * width * kernel.parts[0].interleave)


def _row_emitter(kernel: GemmKernel, groups: Groups, height: int, width: int, threads: int) -> RowEmitter:
    """A one-column group gets one thread, so that the stores of adjacent threads coalesce."""
    lanes, supplied, results = min(width, 4), set(kernel.supplied), set(kernel.parts[0].results)
    threads_per_row = 1 if width == 1 else min(height * width // lanes, 32)
    stores = kernel.stores_of(0)
    passes = plan_passes(groups.reductions, stores, one_pass_variance=False)
    persistent = reused_values(
        passes, supplied, lambda x: not results.isdisjoint(walk([x], supplied.__contains__))
    )
    items = height * width // (threads_per_row * lanes)
    if items * lanes * max(len(persistent), 2) > _MAX_PERSISTENT_VALUES:
        items, persistent = 0, {}  # each pass reads the tile again
    config = ReduceConfig(
        threads_per_row=threads_per_row,
        rows=threads // threads_per_row,
        across_rows=False,
        width=lanes,
        items=items,
    )
    return RowEmitter(
        config=config,
        reductions=groups.reductions,
        passes=passes,
        persistent=persistent,
        length=height * width,
        variable="element",
    )
