"""The matmul's epilogue where it reduces groups that a tile holds. A team takes each group as a row."""

from onnxfuse._codegen.reduce_passes import held_values, plan_passes
from onnxfuse._codegen.text import braced
from onnxfuse._ir.scalar import walk
from onnxfuse._lowering.kernel_ir.gemm import GemmKernel, Groups
from onnxfuse._lowering.kernel_ir.kernels import REDUCED, extent_of
from onnxfuse._symbolic.expression import evaluate
from onnxfuse._targets.cuda.codegen.builder import KernelBuilder, hook
from onnxfuse._targets.cuda.codegen.emitter import ExprEmitter, declare_sizes
from onnxfuse._targets.cuda.codegen.gemm.config import GemmConfig
from onnxfuse._targets.cuda.codegen.gemm.frame import Frame, bind_results
from onnxfuse._targets.cuda.codegen.reduce.config import Schedule
from onnxfuse._targets.cuda.codegen.reduce.rows import RowWriter

_MOST_HELD_VALUES = 32  # per thread


def held_group_lines(
    builder: KernelBuilder, kernel: GemmKernel, groups: Groups, tiling: GemmConfig
) -> list[str]:
    """Defines `finish`, which takes a tile of the type `Results`."""
    (part,), (height, width) = kernel.parts, (evaluate(x, {}) for x in (groups.height, groups.width))
    frame, writer = Frame(kernel, part.n), _writer(kernel, groups, height, width, tiling.threads)
    schedule, per_row = writer.schedule, tiling.tile_n // part.interleave // width
    count = tiling.tile_m // height * per_row
    body = [
        "const u32 group = first + Team::row();",
        f"const u32 down = group / {per_row} * {height}, across = group % {per_row} * {width};",
        f"const Index top = results.row + down, left = results.column / {part.interleave} + across;",
        f"const bool is_live = group < {count} && top < rows && left < own_columns;",
        "const bool is_leader = is_live && Team::member() == 0;",
        *writer.held_declarations(),
    ]
    for number in range(len(writer.passes)):
        emitter = ExprEmitter(builder, frame.coordinates, frame.column, schedule.width)
        place = f"down + place / {width}, across + place % {width}"
        sums = (
            f"load<{schedule.width}>(Results::at<{part.interleave}>({place}, {x}))"
            for x in range(len(part.results))
        )
        bind_results(emitter, part, [f"{emitter.before_lanes(text)}[{emitter.lane}]" for text in sums])
        writer.elements(emitter, number)
        locating = f"const Index row = top + place / {width}, column = left + place % {width};"
        body += writer.one_pass(number, [locating, *emitter.lines()])
    corner = ["const Index row = top, column = left;"]
    body += writer.row_stores(ExprEmitter(builder, frame.coordinates), kernel.stores_of(REDUCED), corner)
    lines = [
        f"using Team = Teams<{schedule.team}, {schedule.rows}, false>;",
        *declare_sizes(builder, {"own_columns": extent_of(part.n), "places": height * width}),
        "const Index batch = results.batch;",
        "#pragma unroll 1",
        *braced(f"for (u32 first = 0; first < {count}; first += {schedule.rows})", body),
    ]
    return hook("finish", "const Results& results", lines)


def _writer(kernel: GemmKernel, groups: Groups, height: int, width: int, threads: int) -> RowWriter:
    """A group in one column has one thread, so that neighbouring threads store side by side."""
    lanes, supplied, results = min(width, 4), set(kernel.supplied), set(kernel.parts[0].results)
    team = 1 if width == 1 else min(height * width // lanes, 32)
    stores = kernel.stores_of(0)
    passes = plan_passes(groups.reductions, stores, one_pass_variance=False)
    held = held_values(passes, supplied, lambda x: not results.isdisjoint(walk([x], supplied.__contains__)))
    items = height * width // (team * lanes)
    if items * lanes * max(len(held), 2) > _MOST_HELD_VALUES:
        items, held = 0, {}  # each pass reads the tile again
    schedule = Schedule(team, threads // team, across=False, width=lanes, items=items)
    return RowWriter(schedule, groups.reductions, passes, held, height * width, "place")
