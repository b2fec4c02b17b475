"""The GEMM template, also for convolutions: chooses a config, and joins a mainloop to an epilogue."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial

from onnxfuse._codegen.launch import Choice, KernelCall, Sizes, TensorLayout
from onnxfuse._ir.dtypes import FLOAT8S, byte_size
from onnxfuse._ir.tensor import Tensor
from onnxfuse._lowering.kernel_ir.gemm import GemmKernel
from onnxfuse._lowering.kernel_ir.kernels import extent_of
from onnxfuse._symbolic.expression import evaluate
from onnxfuse._targets.cuda.arch import GpuArch
from onnxfuse._targets.cuda.arithmetic import Math, fastest_math_for, operand_dtype
from onnxfuse._targets.cuda.codegen.builder import Function, KernelBuilder, SizeClass, flag
from onnxfuse._targets.cuda.codegen.emitter import declare_sizes
from onnxfuse._targets.cuda.codegen.gemm import config as gemm_config
from onnxfuse._targets.cuda.codegen.gemm.cost import estimated_nanoseconds
from onnxfuse._targets.cuda.codegen.gemm.epilogue.elementwise import Epilogues
from onnxfuse._targets.cuda.codegen.gemm.epilogue.spanning_groups import GroupThreads, SpanningGroups
from onnxfuse._targets.cuda.codegen.gemm.epilogue.tile_groups import tile_group_lines
from onnxfuse._targets.cuda.codegen.gemm.mainloop.gemv import MainloopGemv, gemv_mainloop
from onnxfuse._targets.cuda.codegen.gemm.mainloop.interface import MainloopEmitter
from onnxfuse._targets.cuda.codegen.gemm.mainloop.sm80_mma import MainloopSm80
from onnxfuse._targets.cuda.codegen.gemm.mainloop.sm90_wgmma import MainloopSm90
from onnxfuse._targets.cuda.codegen.gemm.mainloop.tiled import TiledGemm
from onnxfuse._targets.cuda.codegen.gemm.problem import GemmConfig, GemmProblem, GemvProblem, Mainloop
from onnxfuse._targets.cuda.codegen.gemm.zero_points import needed_operand_sums
from onnxfuse._targets.cuda.codegen.printer import TYPES
from onnxfuse._targets.cuda.codegen.template import Template, ceil_div


class _Emitters:
    """The mainloops and the elementwise epilogue of one size class."""

    def __init__(self, template: Template[GemmKernel], size_class: SizeClass) -> None:
        self._template, self._size_class = template, size_class
        self.tiled = TiledGemm(template, size_class)
        self.sm80, self.sm90 = MainloopSm80(self.tiled), MainloopSm90(self.tiled)
        self.epilogues = Epilogues(template, size_class)

    @cached_property
    def gemv(self) -> MainloopGemv | None:
        return gemv_mainloop(self._template, self._size_class, self.tiled.b)

    def mainloop(self, config: GemmConfig) -> MainloopEmitter:
        match config.mainloop:
            case Mainloop.MMA | Mainloop.SPLIT_MMA:
                return self.sm80
            case Mainloop.WGMMA:
                return self.sm90
            case Mainloop.GEMV:
                assert self.gemv
                return self.gemv


class GemmTemplate(Template[GemmKernel]):
    def __init__(
        self, kernel: GemmKernel, layouts: Mapping[Tensor, TensorLayout], arch: GpuArch, precision: str
    ) -> None:
        if (dtype := operand_dtype(kernel.dtype, precision, arch)) != kernel.dtype:
            kernel = replace(kernel, dtype=dtype, b_quantized_dtype=kernel.b_quantized_dtype and dtype)
        super().__init__(kernel, layouts, arch, precision)
        self._extents = list(map(extent_of, kernel.loops))

    def calls(self, sizes: Sizes, choice: Choice | None = None) -> list[KernelCall]:
        size_class, emitters, problem = self._problem(sizes)
        config, splits = self._trimmed(choice or gemm_config.choose(problem, self.arch), problem)
        group_threads, state_bytes, blocks = (
            self._spanning.plan(config, sizes) if self._spanning else (None, 0, 0)
        )
        write = partial(self._write, emitters=emitters, config=config, group_threads=group_threads)
        function, tiles = self.function(size_class, (config, group_threads), write), problem.tiles(config)
        partial_bytes = (
            tiles * splits * config.tile_m * config.tile_n * problem.acc_bytes if splits > 1 else 0
        )
        workspaces = {"partials": partial_bytes, "state_bytes": state_bytes}
        grid, shared_bytes = (tiles, splits, 1), config.shared_bytes(problem.acc_bytes)
        words = self._words(emitters.mainloop(config), config, splits)
        calls = [
            function.call(
                sizes, words, grid, config.threads, shared_bytes, workspaces, Choice(config, splits)
            )
        ]
        if self._spanning and group_threads and group_threads.needs_launch:
            write = partial(self._spanning.final_function, config=config, group_threads=group_threads)
            function = self.function(size_class, ("final", config, group_threads), write)
            calls.append(
                function.call(sizes, "the groups of all tiles", (blocks, 1, 1), config.threads, 0, workspaces)
            )
        return calls

    def candidates(self, sizes: Sizes) -> list[Choice]:
        *_, problem = self._problem(sizes)
        return list(dict.fromkeys(self._trimmed(x, problem) for x in gemm_config.ranked(problem, self.arch)))

    def _trimmed(self, choice: Choice, problem: GemmProblem) -> Choice:
        """Drops unused stages if K is static. A dynamic K keeps them all, so that one kernel serves it."""
        is_static = isinstance(self._extents[-1], int)
        return Choice(choice.schedule.for_k_tiles(problem.k_tiles), choice.splits) if is_static else choice

    @property
    def fastest_math(self) -> Math:
        return fastest_math_for(self.kernel.dtype, self.precision, self.arch)

    def math_at(self, sizes: Sizes) -> Math:
        *_, problem = self._problem(sizes)
        config: GemmConfig = gemm_config.choose(problem, self.arch).schedule
        return config.math(self.fastest_math)

    def compute_nanoseconds(self, sizes: Sizes) -> float:
        *_, problem = self._problem(sizes)
        return estimated_nanoseconds(problem, self.arch, *gemm_config.choose(problem, self.arch))

    @cached_property
    def _spanning(self) -> SpanningGroups | None:
        groups = self.kernel.groups
        return SpanningGroups(self.kernel, groups) if groups and not groups.fits_a_tile else None

    def _problem(self, sizes: Sizes) -> tuple[SizeClass, _Emitters, GemmProblem]:
        kernel, size_class = self.kernel, self.size_class(sizes)
        emitters = self.cached(size_class, lambda: _Emitters(self, size_class))
        a, b, tile_k = emitters.tiled.a, emitters.tiled.b, emitters.tiled.tile_k
        batch, m, n, k = (evaluate(x, sizes) for x in self._extents)
        is_lean = not size_class.wide and not any(needed_operand_sums(kernel))
        group = 1, 1
        if (groups := kernel.groups) and groups.fits_a_tile:
            group = evaluate(groups.height, {}), evaluate(groups.width, {}) * kernel.parts[0].interleave
        gemv = emitters.gemv if m <= gemm_config.GEMV_TILE_M else None
        problem = GemmProblem(
            batch=batch,
            m=m,
            n=n,
            k_tiles=ceil_div(k, tile_k),
            k_tile_fill=emitters.sm80.used_k / tile_k,
            fastest_math=self.fastest_math,
            is_fp8=kernel.dtype in FLOAT8S,
            acc_bytes=byte_size(kernel.acc_dtype),
            copies=(a.copies, b.copies),
            has_plain_loaders=is_lean and a.is_plain and b.is_plain,
            is_copied=not size_class.wide and all(x.is_copied and x.copies == 1 for x in (a, b)),
            epilogue_instructions=emitters.epilogues.instructions,
            group=group,
            supports_wgmma=emitters.sm90.can_implement,
            gemv=GemvProblem(k_tiles=ceil_div(k, gemv.tile_k), math=gemv.math) if gemv else None,
        )
        return size_class, emitters, problem

    def _words(self, mainloop: MainloopEmitter, config: GemmConfig, splits: int) -> str:
        words = mainloop.words(config)
        math = mainloop.math if isinstance(mainloop, MainloopGemv) else config.math(self.fastest_math)
        if math is Math.TF32 and self.precision != "tf32":
            words.append(f"as its weights do not fit {self.precision}")
        if splits > 1:
            words.append(f"split-K {splits} ways")
        if self.kernel.groups:
            words.append("groups reduced across tiles" if self._spanning else "groups reduced in the tile")
        return ", ".join(words)

    def _write(
        self,
        builder: KernelBuilder,
        emitters: _Emitters,
        config: GemmConfig,
        group_threads: GroupThreads | None,
    ) -> Function:
        kernel, column_major = self.kernel, flag(emitters.epilogues.column_major)
        builder.include("mma/tiles", "mma/warp_mma", "gemm/epilogue/epilogue")
        output = (
            f"{TYPES[kernel.acc_dtype]}, {config.tile_m}, {config.tile_n}, {config.threads}, {column_major}"
        )
        sizes = declare_sizes(builder, {"M": extent_of(kernel.m), "N": extent_of(kernel.n)})
        mainloop = emitters.mainloop(config).emit(builder, config)
        body = [
            *sizes,
            *mainloop.loaders,
            f"using Output = OutputTile<{output}>;",
            *self._finish(builder, emitters, config, group_threads),
            *mainloop.run,
        ]
        return builder.finish(kernel.kind, f"{config.threads}, 1", body, mainloop.prelude)

    def _finish(
        self,
        builder: KernelBuilder,
        emitters: _Emitters,
        config: GemmConfig,
        group_threads: GroupThreads | None,
    ) -> list[str]:
        if self._spanning and group_threads:
            then = self._spanning.lines(builder, config, group_threads)
            return emitters.epilogues.lines(builder, self._spanning.kept, then)
        if self.kernel.groups:
            return tile_group_lines(builder, self.kernel, self.kernel.groups, config)
        return emitters.epilogues.lines(builder)
