"""The GEMM template, also for convolutions: chooses a config, and joins a mainloop to an epilogue."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from onnxfuse._codegen.function import KernelFunction
from onnxfuse._codegen.generator import Schedule, TensorLayout
from onnxfuse._codegen.guards import ExactSizes, SizeGuards
from onnxfuse._ir.dtypes import FLOAT8S, byte_size
from onnxfuse._ir.scalar import Read, walk
from onnxfuse._ir.tensor import Tensor
from onnxfuse._lowering.kernel_ir.gemm import GemmKernel
from onnxfuse._lowering.kernel_ir.kernels import extent_of
from onnxfuse._plan_ir import host_expr
from onnxfuse._plan_ir.host_expr import HostExpr, Sizes, ceil_div, host
from onnxfuse._plan_ir.launches import (
    Text,
    Variant,
)
from onnxfuse._support.locks import cached_property
from onnxfuse._symbolic.expression import evaluate
from onnxfuse._targets.cuda.arch import Family, GpuArch
from onnxfuse._targets.cuda.arithmetic import Math, fastest_math_for, operand_dtype
from onnxfuse._targets.cuda.codegen.builder import KernelBuilder, SizeClass, flag
from onnxfuse._targets.cuda.codegen.emitter import declare_sizes
from onnxfuse._targets.cuda.codegen.gemm import config as gemm_config
from onnxfuse._targets.cuda.codegen.gemm.cost import estimated_nanoseconds
from onnxfuse._targets.cuda.codegen.gemm.epilogue.elementwise import Epilogues
from onnxfuse._targets.cuda.codegen.gemm.epilogue.folded_norm import NormEmitter
from onnxfuse._targets.cuda.codegen.gemm.epilogue.spanning_groups import GroupThreads, SpanningGroups
from onnxfuse._targets.cuda.codegen.gemm.epilogue.tile_groups import shuffles_per_element, tile_group_lines
from onnxfuse._targets.cuda.codegen.gemm.epilogue.tma_store import TmaStores, tma_stores
from onnxfuse._targets.cuda.codegen.gemm.mainloop.gemv import MainloopGemv, gemv_mainloop
from onnxfuse._targets.cuda.codegen.gemm.mainloop.int8_blocks import MainloopInt8Blocks, int8_blocks_mainloop
from onnxfuse._targets.cuda.codegen.gemm.mainloop.interface import MainloopEmitter
from onnxfuse._targets.cuda.codegen.gemm.mainloop.sm80_mma import MainloopSm80
from onnxfuse._targets.cuda.codegen.gemm.mainloop.sm90_persistent import MainloopPersistent
from onnxfuse._targets.cuda.codegen.gemm.mainloop.sm90_wgmma import MainloopSm90
from onnxfuse._targets.cuda.codegen.gemm.mainloop.tiled import TiledGemm
from onnxfuse._targets.cuda.codegen.gemm.problem import (
    GemmConfig,
    GemmProblem,
    GemvProblem,
    Mainloop,
    PersistentProblem,
)
from onnxfuse._targets.cuda.codegen.gemm.zero_points import needed_operand_sums
from onnxfuse._targets.cuda.codegen.printer import TYPES
from onnxfuse._targets.cuda.codegen.template import Template, busy_splits

_TILE_GRANULE = (
    16  # the cost model sees M and N only through tile counts, and every tile is a multiple of this
)
_SUBTILE = 64, 32, 128  # the rows, columns and threads of what a persistent block's consumer stages at once


class _Emitters:
    """The mainloops and the elementwise epilogue of one size class."""

    def __init__(self, template: Template[GemmKernel, Any], size_class: SizeClass) -> None:
        self._template, self._size_class = template, size_class
        self.tiled = TiledGemm(template, size_class)
        self.sm80, self.sm90 = MainloopSm80(self.tiled), MainloopSm90(self.tiled)
        self.epilogues = Epilogues(template, size_class)
        self.persistent = MainloopPersistent(template, size_class, self.tiled, self.sm90, self.epilogues)
        self.norm = NormEmitter(template, size_class, norm) if (norm := template.kernel.norm) else None

    @cached_property
    def gemv(self) -> MainloopGemv | None:
        return gemv_mainloop(self._template, self._size_class, self.tiled.b)

    @cached_property
    def int8_blocks(self) -> MainloopInt8Blocks | None:
        return int8_blocks_mainloop(self._template, self._size_class)

    @cached_property
    def tma_stores(self) -> TmaStores | None:
        return tma_stores(self._template, self._size_class)

    @cached_property
    def persistent_problem(self) -> PersistentProblem | None:
        """None if the persistent GEMM cannot run this kernel."""
        template, a, b = self._template, self.tiled.a, self.tiled.b
        if (
            not template.arch.allows(Family.PERSISTENT_GEMM)
            or self._size_class.wide
            or not self.sm90.can_implement
        ):
            return None
        return PersistentProblem(
            by_tma=(bool(a.tensor_map), bool(b.tensor_map)),
            is_computed=self.persistent.is_computed,
            a_in_registers=self.sm90.a_in_registers,
            stores_by_tma=bool(self.tma_stores),
            reduces=template.kernel.reduces,
        )

    def mainloop(self, config: GemmConfig) -> MainloopEmitter:
        match config.mainloop:
            case Mainloop.MMA | Mainloop.SPLIT_MMA:
                return self.sm80
            case Mainloop.INT8_BLOCKS:
                assert self.int8_blocks
                return self.int8_blocks
            case Mainloop.WGMMA:
                return self.sm90
            case Mainloop.COOPERATIVE | Mainloop.PING_PONG | Mainloop.SPLIT_WGMMA:
                return self.persistent
            case Mainloop.GEMV:
                assert self.gemv
                return self.gemv


class _Key(NamedTuple):
    size_class: SizeClass
    config: GemmConfig
    splits: HostExpr
    group_threads: GroupThreads | None


class GemmTemplate(Template[GemmKernel, _Key]):
    def __init__(self, kernel: GemmKernel, layouts: Mapping[Tensor, TensorLayout], arch: GpuArch) -> None:
        if (dtype := operand_dtype(kernel.dtype, kernel.precision, arch)) != kernel.dtype:
            kernel = replace(kernel, dtype=dtype, b_quantized_dtype=kernel.b_quantized_dtype and dtype)
        super().__init__(kernel, layouts, arch)
        self._batch, self._m, self._n, self._k = map(extent_of, kernel.loops)

    def select(self, sizes: SizeGuards, tuned: Schedule[GemmConfig] | None = None) -> _Key:
        size_class = self.size_class(sizes)
        emitters, problem = self._emitters(size_class), self._problem(size_class, sizes)
        config, limit = self._trimmed(tuned or gemm_config.choose(problem, self.arch), problem)
        is_gemv = config.mainloop is Mainloop.GEMV
        tile_k = emitters.gemv.tile_k if is_gemv and emitters.gemv else emitters.tiled.tile_k
        # K may lie below the bound that the limit was chosen for.
        splits = busy_splits(config.iterations(ceil_div(host(self._k), tile_k)), limit) if limit > 1 else 1
        group_threads = self._spanning.group_threads(config, sizes) if self._spanning else None
        return _Key(size_class, config, splits, group_threads)

    def generate(self, key: _Key) -> Variant:
        size_class, config, splits, group_threads = key
        emitters, acc_bytes = self._emitters(size_class), byte_size(self.kernel.acc_dtype)
        write = partial(self._write, emitters=emitters, config=config, group_threads=group_threads)
        tiles = config.tiles(host(self._batch), host(self._m), host(self._n))
        launches = [
            self.function(size_class, (config, group_threads), write).launch(
                self._words(emitters, config, splits),
                config.blocks(tiles, splits, self.arch.multiprocessors),
                splits=splits,
                threads=config.block_threads,
                shared_bytes=config.shared_bytes(acc_bytes, reduces=self.kernel.reduces),
            )
        ]
        scratch = {
            "partials": 0 if splits == 1 else tiles * splits * (config.tile_m * config.tile_n * acc_bytes)
        }
        if self._spanning and group_threads:
            scratch["state_bytes"] = self._spanning.state_bytes(config)
            if group_threads.needs_launch:
                write = partial(self._spanning.final_function, config=config, group_threads=group_threads)
                final = self.function(size_class, ("final", config, group_threads), write)
                blocks = self._spanning.final_blocks(config, group_threads)
                launches.append(final.launch("the groups of all tiles", blocks, threads=config.threads))
        return Variant.of(
            launches,
            scratch,
            settings=(*config.settings().items(), ("splits", splits)),
            arithmetic=config.math(self.fastest_math).value,
        )

    def candidates(self, sizes: Sizes) -> list[Schedule[GemmConfig]]:
        problem = self._problem(self.size_class(exact := ExactSizes(sizes)), exact)
        return list(dict.fromkeys(self._trimmed(x, problem) for x in gemm_config.ranked(problem, self.arch)))

    def _trimmed(self, schedule: Schedule[GemmConfig], problem: GemmProblem) -> Schedule[GemmConfig]:
        """Drops unused stages if K is static. A dynamic K keeps them all, so that one kernel serves it."""
        config, splits = schedule
        return Schedule(config.for_k_tiles(problem.k_tiles), splits) if isinstance(self._k, int) else schedule

    @property
    def fastest_math(self) -> Math:
        return fastest_math_for(self.kernel.dtype, self.kernel.precision, self.arch)

    def compute_nanoseconds(self, sizes: Sizes) -> float:
        size_class, config, splits, _ = self.select(SizeGuards(sizes))
        problem = self._problem(size_class, ExactSizes(sizes))
        return estimated_nanoseconds(problem, self.arch, config, host_expr.evaluate(splits, sizes))

    @cached_property
    def _spanning(self) -> SpanningGroups | None:
        groups = self.kernel.groups
        return SpanningGroups(self.kernel, groups) if groups and not groups.fits_a_tile else None

    def _emitters(self, size_class: SizeClass) -> _Emitters:
        return self.cached(size_class, lambda: _Emitters(self, size_class))

    def _problem(self, size_class: SizeClass, sizes: SizeGuards) -> GemmProblem:
        """At the top of each extent's bucket. What is legal there is legal below."""
        kernel, emitters = self.kernel, self._emitters(size_class)
        a, b, tile_k = emitters.tiled.a, emitters.tiled.b, emitters.tiled.tile_k
        is_small_m = sizes.at_most(self._m, gemm_config.GEMV_TILE_M)
        gemv = emitters.gemv if is_small_m else None
        batch, n = sizes.upper_bound(self._batch), sizes.upper_bound(self._n, _TILE_GRANULE)
        m = sizes.upper_bound(self._m, 1 if is_small_m else _TILE_GRANULE)
        k = sizes.upper_bound(self._k, min(tile_k, gemv.tile_k) if gemv else tile_k)
        is_lean = not size_class.wide and not any(needed_operand_sums(kernel))
        group, shuffles = (1, 1), 0.0
        if (groups := kernel.groups) and groups.fits_a_tile:
            group = evaluate(groups.height, {}), evaluate(groups.width, {}) * kernel.parts[0].interleave
            shuffles = self.cached("shuffles", lambda: shuffles_per_element(kernel, groups))
        return GemmProblem(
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
            group_shuffles=shuffles,
            norm=emitters.norm.problem if emitters.norm else None,
            supports_wgmma=emitters.sm90.can_implement and self.fastest_math is not Math.SPLIT_TF32,
            has_int8_blocks=emitters.int8_blocks is not None,
            gemv=GemvProblem(k_tiles=ceil_div(k, gemv.tile_k), math=gemv.math) if gemv else None,
            persistent=emitters.persistent_problem,
        )

    def _words(self, emitters: _Emitters, config: GemmConfig, splits: HostExpr) -> Text:
        mainloop = emitters.mainloop(config)
        words = mainloop.words(config)
        if config.is_persistent and emitters.tma_stores:
            words.append("TMA stores")
        math = mainloop.math if isinstance(mainloop, MainloopGemv) else config.math(self.fastest_math)
        if math is Math.TF32 and self.kernel.precision != "tf32":
            words.append(f"as its weights do not fit {self.kernel.precision}")
        text: Text = (", ".join(words), *(() if splits == 1 else (", split-K ", splits, " ways")))
        if self.kernel.groups:
            text += (", groups reduced across tiles" if self._spanning else ", groups reduced in the tile",)
        return (*text, ", norm folded in") if self.kernel.norm else text

    def _write(
        self,
        builder: KernelBuilder,
        emitters: _Emitters,
        config: GemmConfig,
        group_threads: GroupThreads | None,
    ) -> KernelFunction:
        kernel = self.kernel
        builder.include("mma/tiles", "mma/warp_mma", "gemm/epilogue/epilogue")
        # A loader locates its vectors before the mainloop waits for the previous kernel.
        operands = walk(x for work in kernel.operand_work for x in work.scalars)
        is_indirect = any(isinstance(x, Read) and x.dependencies for x in operands)
        sizes = declare_sizes(builder, {"M": extent_of(kernel.m), "N": extent_of(kernel.n)})
        mainloop = emitters.mainloop(config).emit(builder, config)
        body = [
            *(["grid_dependency_wait();"] if is_indirect else []),
            *sizes,
            *mainloop.loaders,
            f"using Output = {self._output_type(emitters, config)};",
            *(emitters.norm.lines(builder, config) if emitters.norm else ()),
            *self._finish(builder, emitters, config, group_threads),
            *mainloop.run,
        ]
        bounds = f"{config.block_threads}, 1"
        return builder.finish(
            kernel.kind, bounds, body, mainloop.prelude, cluster=config.cluster, places_wait=True
        )

    def _output_type(self, emitters: _Emitters, config: GemmConfig) -> str:
        """A persistent block's stages stay in use, so it stages a whole tile only if reductions need one."""
        rows, columns, threads, owners = config.tile_m, config.tile_n, config.threads, "BlockThreads"
        if config.is_persistent:
            if emitters.tma_stores:
                return emitters.tma_stores.output_type
            if not self.kernel.reduces:
                rows, columns, threads = _SUBTILE
            owners = f"Consumers<{threads}>"
        shape = f"{rows}, {columns}, {threads}, {flag(emitters.epilogues.column_major)}"
        return f"OutputTile<{TYPES[self.kernel.acc_dtype]}, {shape}, {owners}>"

    def _finish(
        self,
        builder: KernelBuilder,
        emitters: _Emitters,
        config: GemmConfig,
        group_threads: GroupThreads | None,
    ) -> list[str]:
        if config.is_persistent and emitters.tma_stores:
            return emitters.tma_stores.lines(builder)
        if self._spanning and group_threads:
            then = self._spanning.lines(builder, config, group_threads)
            return emitters.epilogues.lines(builder, self._spanning.kept, then)
        if self.kernel.groups:
            return tile_group_lines(builder, self.kernel, self.kernel.groups, config)
        return emitters.epilogues.lines(builder)
