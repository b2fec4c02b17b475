"""Chooses a schedule for the matmul template and fills its hooks, for products and convolutions alike."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial

from onnxfuse._codegen.launch import Choice, KernelCall, Sizes, TensorLayout
from onnxfuse._ir.dtypes import FLOAT8S, byte_size
from onnxfuse._ir.tensor import Tensor
from onnxfuse._lowering.kernel_ir.gemm import GemmKernel
from onnxfuse._lowering.kernel_ir.kernels import extent_of
from onnxfuse._symbolic.expression import evaluate
from onnxfuse._targets.cuda.arch import GpuArch
from onnxfuse._targets.cuda.codegen.builder import Function, KernelBuilder, SizeClass, flag
from onnxfuse._targets.cuda.codegen.emitter import declare_sizes
from onnxfuse._targets.cuda.codegen.gemm import config as matmul_schedule
from onnxfuse._targets.cuda.codegen.gemm.config import GemmConfig, Problem, Thin
from onnxfuse._targets.cuda.codegen.gemm.epilogue.elementwise import Epilogues
from onnxfuse._targets.cuda.codegen.gemm.epilogue.spanning_groups import SpanningGroups, Teamwork
from onnxfuse._targets.cuda.codegen.gemm.epilogue.tile_groups import held_group_lines
from onnxfuse._targets.cuda.codegen.gemm.mainloop.mainloops import MainLoops
from onnxfuse._targets.cuda.codegen.gemm.zero_points import sums_to_find
from onnxfuse._targets.cuda.codegen.mma.operands import math_for, math_in_loop, math_words, multiplied_as
from onnxfuse._targets.cuda.codegen.printer import TYPES
from onnxfuse._targets.cuda.codegen.template import Template, ceil_div


@dataclass(frozen=True)
class _Hooks:
    loops: MainLoops
    epilogues: Epilogues


class GemmTemplate(Template[GemmKernel]):
    def __init__(
        self, kernel: GemmKernel, layouts: Mapping[Tensor, TensorLayout], arch: GpuArch, precision: str
    ) -> None:
        if (dtype := multiplied_as(kernel.dtype, precision, arch)) != kernel.dtype:
            kernel = replace(kernel, dtype=dtype, b_quantized_dtype=kernel.b_quantized_dtype and dtype)
        super().__init__(kernel, layouts, arch, precision)
        self._extents = list(map(extent_of, kernel.loops))

    def calls(self, sizes: Sizes, choice: Choice | None = None) -> list[KernelCall]:
        size_class, hooks, problem = self._problem(sizes)
        tiling, splits = self._trimmed(choice or matmul_schedule.choose(problem, self.arch), problem)
        teamwork, state_bytes, blocks = self._spanning.plan(tiling, sizes) if self._spanning else (None, 0, 0)
        write = partial(self._write, hooks=hooks, tiling=tiling, teamwork=teamwork)
        function, tiles = self.function(size_class, (tiling, teamwork), write), problem.tiles(tiling)
        partial_bytes = (
            tiles * splits * tiling.tile_m * tiling.tile_n * problem.sum_bytes if splits > 1 else 0
        )
        own = {"partials": partial_bytes, "state_bytes": state_bytes}
        grid, shared_bytes = (tiles, splits, 1), tiling.shared_bytes(problem.sum_bytes)
        words = self._words(hooks.loops, tiling, splits)
        calls = [function.call(sizes, words, grid, tiling.threads, shared_bytes, own, Choice(tiling, splits))]
        if self._spanning and teamwork and teamwork.needs_a_launch:
            write = partial(self._spanning.finishing_function, tiling=tiling, teamwork=teamwork)
            function = self.function(size_class, ("finishing", tiling, teamwork), write)
            calls.append(
                function.call(sizes, "the groups of all tiles", (blocks, 1, 1), tiling.threads, 0, own)
            )
        return calls

    def candidates(self, sizes: Sizes) -> list[Choice]:
        *_, problem = self._problem(sizes)
        return list(
            dict.fromkeys(self._trimmed(x, problem) for x in matmul_schedule.ranked(problem, self.arch))
        )

    def _trimmed(self, choice: Choice, problem: Problem) -> Choice:
        """A depth that may change keeps all its stages, and so its kernel."""
        is_static = isinstance(self._extents[-1], int)
        return Choice(choice.schedule.for_slabs(problem.slabs), choice.splits) if is_static else choice

    @property
    def math(self) -> str:
        return math_for(self.kernel.dtype, self.precision, self.arch)

    def math_at(self, sizes: Sizes) -> str:
        *_, problem = self._problem(sizes)
        return math_in_loop(self.math, matmul_schedule.choose(problem, self.arch).schedule.loop)

    def working_nanoseconds(self, sizes: Sizes) -> float:
        *_, problem = self._problem(sizes)
        return matmul_schedule.estimated_nanoseconds(
            problem, self.arch, *matmul_schedule.choose(problem, self.arch)
        )

    @cached_property
    def _spanning(self) -> SpanningGroups | None:
        groups = self.kernel.groups
        return SpanningGroups(self.kernel, groups) if groups and not groups.fits_a_tile else None

    def _problem(self, sizes: Sizes) -> tuple[SizeClass, _Hooks, Problem]:
        kernel, size_class = self.kernel, self.size_class(sizes)
        hooks = self.cached(
            size_class, lambda: _Hooks(MainLoops(self, size_class), Epilogues(self, size_class))
        )
        loops, left, right = hooks.loops, hooks.loops.left, hooks.loops.right
        batch, rows, columns, depth = (evaluate(x, sizes) for x in self._extents)
        is_lean = not size_class.wide and not any(sums_to_find(kernel))
        group = 1, 1
        if (groups := kernel.groups) and groups.fits_a_tile:
            group = evaluate(groups.height, {}), evaluate(groups.width, {}) * kernel.parts[0].interleave
        thin = loops.thin if rows <= matmul_schedule.THIN_ROWS else None
        problem = Problem(
            batch,
            rows,
            columns,
            ceil_div(depth, loops.terms),
            self.math,
            byte_size(kernel.acc_dtype),
            (left.copies, right.copies),
            is_lean and left.is_plain and right.is_plain,
            hooks.epilogues.instructions,
            group,
            loops.takes_wgmma,
            not size_class.wide and all(x.is_copied and x.copies == 1 for x in (left, right)),
            thin and Thin(ceil_div(depth, thin.terms), thin.math == "Exact"),
            kernel.dtype in FLOAT8S,
            loops.used_terms / loops.terms,
        )
        return size_class, hooks, problem

    def _words(self, loops: MainLoops, tiling: GemmConfig, splits: int) -> str:
        words, math = (
            [f"{tiling.tile_m}x{tiling.tile_n}x{loops.terms} tiles", f"{tiling.stages} stages"],
            math_in_loop(self.math, tiling.loop),
        )
        if tiling.loop == "thin":
            assert loops.thin
            words, math = [f"{tiling.tile_n} columns streamed by {tiling.warps_m} warps"], loops.thin.math
        words.append(math_words(math, self.kernel.dtype))
        if tiling.loop == "wgmma":
            words.append("wgmma fed by TMA" if loops.left.boxes or loops.right.boxes else "wgmma")
        if math == "Tf32" and self.precision != "tf32":
            words.append(f"as its weights do not fit {self.precision}")
        if splits > 1:
            words.append(f"depth split {splits} ways")
        if self.kernel.groups:
            words.append("groups reduced across tiles" if self._spanning else "groups reduced in the tile")
        return ", ".join(words)

    def _write(
        self, builder: KernelBuilder, hooks: _Hooks, tiling: GemmConfig, teamwork: Teamwork | None
    ) -> Function:
        kernel, total = self.kernel, TYPES[self.kernel.acc_dtype]
        results = (
            f"{total}, {tiling.tile_m}, {tiling.tile_n}, {tiling.threads}, {flag(hooks.epilogues.downward)}"
        )
        sizes = declare_sizes(builder, {"rows": extent_of(kernel.m), "columns": extent_of(kernel.n)})
        loop = hooks.loops.write(builder, tiling)
        body = [
            *sizes,
            *loop.hooks,
            f"using Results = ResultTile<{results}>;",
            *self._finish(builder, hooks, tiling, teamwork),
            *loop.running,
        ]
        headers = ["mma/tiles", "mma/warp_mma", "gemm/epilogue/epilogue", *loop.headers]
        headers += ["mma/int4"] if any("dequantized<" in line for line in loop.hooks) else []
        headers += ["reduce/reduce", "gemm/epilogue/groups"] if kernel.groups else []
        return builder.finish(kernel.kind, headers, f"{tiling.threads}, 1", body, loop.prelude)

    def _finish(
        self, builder: KernelBuilder, hooks: _Hooks, tiling: GemmConfig, teamwork: Teamwork | None
    ) -> list[str]:
        if self._spanning and teamwork:
            then = self._spanning.lines(builder, tiling, teamwork)
            return hooks.epilogues.lines(builder, self._spanning.kept, then)
        if self.kernel.groups:
            return held_group_lines(builder, self.kernel, self.kernel.groups, tiling)
        return hooks.epilogues.lines(builder)
