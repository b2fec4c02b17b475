"""The tiles of the matmul template, and the time estimate that chooses among them."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from onnxfuse._codegen.launch import LAST_COUNTER, PACKED_ROW_BYTES, Choice
from onnxfuse._targets.cuda import cost_model
from onnxfuse._targets.cuda.arch import GPUS, GpuArch
from onnxfuse._targets.cuda.codegen.mma.operands import SPLIT_LOOP, math_in_loop
from onnxfuse._targets.cuda.codegen.template import ceil_div

SLAB_BYTES = PACKED_ROW_BYTES
_MBARRIER_BYTES = 8


@dataclass(frozen=True)
class GemmConfig:
    """A thin product's warps share out the depth, and it has no stages."""

    tile_m: int
    tile_n: int
    warps_m: int
    warps_n: int
    stages: int
    loop: Literal["mma", "split_mma", "wgmma", "thin"] = "mma"

    def settings(self) -> dict[str, int | str]:
        """These keys and values are part of the tuning file's format."""
        return {
            "rows": self.tile_m,
            "columns": self.tile_n,
            "warps_down": self.warps_m,
            "warps_across": self.warps_n,
            "stages": self.stages,
            "loop": self.loop,
        }

    @property
    def threads(self) -> int:
        return 32 * self.warps_m * self.warps_n

    @property
    def sums_per_thread(self) -> int:
        return self.tile_m * self.tile_n // self.threads

    def for_slabs(self, slabs: int) -> "GemmConfig":
        """Stages that would never be filled only keep other blocks off the multiprocessor."""
        stages = max(slabs, 3 if self.loop == "wgmma" else 2)
        return replace(self, stages=stages) if stages < self.stages else self

    def tile_bytes(self, sum_bytes: int) -> int:
        """Of the stages or of the results, which take their place."""
        results = (self.tile_m + 8) * (self.tile_n + 8) * sum_bytes
        if self.loop == "thin":
            return results + self.warps_m * self.tile_m * (self.tile_n + 4) * sum_bytes
        return max(self.stages * (self.tile_m + self.tile_n) * SLAB_BYTES, results)

    def shared_bytes(self, sum_bytes: int) -> int:
        return self.tile_bytes(sum_bytes) + (self.loop == "wgmma") * self.stages * _MBARRIER_BYTES


TILINGS = (
    GemmConfig(128, 128, 2, 2, 3),
    GemmConfig(128, 128, 2, 4, 3),
    GemmConfig(128, 64, 2, 2, 3),
    GemmConfig(64, 128, 2, 2, 3),
    GemmConfig(64, 64, 2, 2, 3),
    GemmConfig(64, 64, 2, 2, 6),
    GemmConfig(32, 64, 2, 2, 6),
    GemmConfig(32, 32, 2, 2, 8),
    GemmConfig(16, 64, 1, 4, 6),
    GemmConfig(16, 32, 1, 2, 8),
)
# Only for the longest groups, which would otherwise leave no small tile to choose.
_LONG_TILINGS = (GemmConfig(32, 128, 1, 4, 4), GemmConfig(128, 32, 4, 1, 4))
# For a multiprocessor that has room for it, but for only one block of the first tiling, as an A100's has.
_LONE_TILING = GemmConfig(128, 256, 2, 4, 3)
WGMMA_TILINGS = (
    GemmConfig(128, 256, 8, 1, 4, "wgmma"),
    GemmConfig(128, 192, 8, 1, 4, "wgmma"),
    GemmConfig(128, 128, 8, 1, 3, "wgmma"),
    GemmConfig(128, 128, 8, 1, 6, "wgmma"),
    GemmConfig(128, 64, 8, 1, 4, "wgmma"),
    GemmConfig(128, 64, 8, 1, 3, "wgmma"),
    GemmConfig(64, 128, 4, 1, 4, "wgmma"),
    GemmConfig(64, 128, 4, 1, 3, "wgmma"),
    GemmConfig(64, 64, 4, 1, 3, "wgmma"),
    GemmConfig(64, 64, 4, 1, 6, "wgmma"),
    GemmConfig(64, 32, 4, 1, 8, "wgmma"),
)
# Tensor cores take 8 rows at no cost. Without them each row is more work, so there is a kernel for one.
THIN_ROWS, THIN_EXACT_ROWS = 8, (1, 4)
THIN_COLUMNS, _THIN_WARPS, _THIN_LOADS = 32, (4, 8), 8


class Thin(NamedTuple):
    """How a thin product would go over the depth."""

    slabs: int
    is_exact: bool


class Problem(NamedTuple):
    batch: int
    rows: int
    columns: int
    slabs: int
    math: str
    sum_bytes: int
    copies: tuple[int, int]  # that 16 bytes of the left and of the right operand take
    plain: bool  # loading the operands needs so few registers that 128 are left for sums
    epilogue: int  # instructions per result
    group: tuple[int, int] = (1, 1)  # rows and columns that must lie in one tile
    takes_wgmma: bool = False
    is_copied: bool = False  # both operands reach their tiles as they are, 16 bytes at a time
    thin: Thin | None = None
    is_fp8: bool = False
    slab_share: float = 1  # that the depth fills, if it is less than one slab

    def tiles(self, tiling: GemmConfig) -> int:
        return self.batch * ceil_div(self.rows, tiling.tile_m) * ceil_div(self.columns, tiling.tile_n)

    def rounds(self, tiling: GemmConfig) -> int:
        """Of the main loop, if the depth is not split."""
        if tiling.loop != "thin":
            return self.slabs
        assert self.thin
        return ceil_div(self.thin.slabs, tiling.warps_m * max(8 * _THIN_LOADS // tiling.tile_n, 1))


def _tilings(problem: Problem, arch: GpuArch) -> Iterator[GemmConfig]:
    height, width = problem.group
    if problem.thin:
        heights = THIN_EXACT_ROWS if problem.thin.is_exact else (THIN_ROWS,)
        if rows := next((x for x in heights if x >= problem.rows), 0):
            columns = max(THIN_COLUMNS, width)
            yield from (
                GemmConfig(rows, columns, warps, 1, 0, "thin") for warps in _THIN_WARPS if columns <= 64
            )
    if problem.takes_wgmma:
        yield from (x for x in WGMMA_TILINGS if x.tile_n % width == 0)
    if arch.shared_bytes < 2 * TILINGS[0].shared_bytes(problem.sum_bytes) and not arch.is_turing:
        yield _LONE_TILING
    for tiling in TILINGS + (_LONG_TILINGS if max(height, width) > 64 else ()):
        # Its copies are not asynchronous, so more stages would hide nothing.
        yield replace(tiling, stages=2) if arch.is_turing else tiling
        if problem.math == "Split":
            yield replace(tiling, loop=SPLIT_LOOP)


def _sum_registers(problem: Problem, tiling: GemmConfig) -> int:
    """Promotion takes a second set."""
    return tiling.sums_per_thread * (2 if problem.is_fp8 or tiling.loop == SPLIT_LOOP else 1)


def _fits_registers(problem: Problem, tiling: GemmConfig) -> bool:
    # wgmma needs no registers for fragments, and TMA none for addresses.
    is_lean = problem.plain or (tiling.loop == "wgmma" and problem.is_copied)
    is_lean &= math_in_loop(problem.math, tiling.loop) != "Exact"
    if tiling.sums_per_thread > (128 if is_lean else 256 // problem.sum_bytes):
        return False
    return _sum_registers(problem, tiling) <= 128


def candidates(problem: Problem, arch: GpuArch) -> Iterator[Choice]:
    """Each legal tiling, with each useful number of blocks to share a tile's depth."""
    most_blocks = min(4 * arch.multiprocessors, LAST_COUNTER)
    height, width = problem.group
    for tiling in dict.fromkeys(_tilings(problem, arch)):
        if (
            tiling.tile_m >= height
            and tiling.tile_n >= width
            and _fits_registers(problem, tiling)
            and tiling.shared_bytes(problem.sum_bytes) <= arch.shared_bytes
        ):
            # No split may be left without work.
            tiles, rounds = problem.tiles(tiling), problem.rounds(tiling)
            splits = {ceil_div(rounds, ceil_div(rounds, n)) for n in (1, 2, 3, 4, 6, 8, 12, 16, 32, 64)}
            yield from (Choice(tiling, n) for n in sorted(splits) if n == 1 or tiles * n <= most_blocks)


# Nanoseconds on one multiprocessor of an H200, fitted to the timings of scripts/sweep_schedules.py.
# Other GPUs get them in proportion to their clocks.
_FITTED = GPUS["H200"]
_LEFT_LINE, _RIGHT_LINE, _NARROW_COPY = 1.3, 0.861, 0.5  # one slab's terms of one row or column
_LATENCY, _BLOCK = 424, 1330  # waiting for a slab; starting and ending a block
_SERIAL = 0.325  # the share of a slab's work that cannot hide its block's own wait
_RESULT, _INSTRUCTION = 0.0428, 0.00465  # in the epilogue
_JOIN, _JOIN_SUM, _PARTIAL = 1300, 5.68, 0.155  # for a split: once; per sum of a thread; per result
_EXACT_SHARE = 0.63  # of the peak of fused multiply-adds
# Not fitted: the share of the peak that published wgmma kernels reach, and less than half of _SERIAL.
_WGMMA_SHARE, _WGMMA_SERIAL = 0.85, 0.15


def estimated_nanoseconds(problem: Problem, arch: GpuArch, tiling: GemmConfig, splits: int) -> float:
    """The time of the busiest multiprocessor, which takes its blocks in waves."""
    tiling, area = tiling.for_slabs(problem.slabs), tiling.tile_m * tiling.tile_n
    slowness, rounds = _FITTED.gigahertz / arch.gigahertz, ceil_div(problem.rounds(tiling), splits)
    busy, wait = (_thin_round if tiling.loop == "thin" else _slab)(problem, arch, tiling)
    tail = slowness * area * ((_RESULT + _INSTRUCTION * problem.epilogue) / splits + _PARTIAL * (splits > 1))

    def wave(blocks: int) -> float:
        return (
            blocks and rounds * cost_model.overlapped(blocks * busy, wait) + slowness * _BLOCK + blocks * tail
        )

    sums = _sum_registers(problem, tiling)
    registers = 56 + sums if tiling.loop == "wgmma" else min(72 + sums * 3 // 2, 255)
    resident = arch.resident_blocks(tiling.threads, registers, tiling.shared_bytes(problem.sum_bytes))
    full, rest = divmod(ceil_div(problem.tiles(tiling) * splits, arch.multiprocessors), resident)
    joining = slowness * (_JOIN + splits * tiling.sums_per_thread * _JOIN_SUM) if splits > 1 else 0
    return full * wave(resident) + wave(rest) + joining


def _slab(problem: Problem, arch: GpuArch, tiling: GemmConfig) -> tuple[float, float]:
    """How long one slab keeps a multiprocessor busy, and how long it takes a block that has one to itself."""
    is_wgmma, slowness = tiling.loop == "wgmma", _FITTED.gigahertz / arch.gigahertz
    math, terms = math_in_loop(problem.math, tiling.loop), SLAB_BYTES / 4
    share = _EXACT_SHARE if math == "Exact" else _WGMMA_SHARE if is_wgmma else arch.mma_share
    if math == "Exact":
        terms *= problem.slab_share
    elif math != "Split":
        # A slab has as many terms as its type is fast, so float16's figures serve for these tensor cores.
        math, terms = "Half", SLAB_BYTES / 2
    rate = share * cost_model.peak_flops_per_nanosecond(arch, math) / arch.multiprocessors
    splitting = 0.0
    if math == "Split":
        elements = terms * (tiling.tile_m * tiling.warps_n + tiling.tile_n * tiling.warps_m)
        instructions = cost_model.SPLITTING_INSTRUCTIONS * elements + tiling.tile_m * tiling.tile_n
        splitting = cost_model.issuing_nanoseconds(arch, instructions) * arch.multiprocessors
    left, right = (1 + _NARROW_COPY * (copies - 1) for copies in problem.copies)
    busy = cost_model.overlapped(
        tiling.tile_m * tiling.tile_n * 2 * terms / rate,
        splitting,
        slowness * (tiling.tile_m * _LEFT_LINE * left + tiling.tile_n * _RIGHT_LINE * right),
    )
    return busy, _LATENCY / (tiling.stages - 1) + (_WGMMA_SERIAL if is_wgmma else _SERIAL) * busy


def _thin_round(problem: Problem, arch: GpuArch, tiling: GemmConfig) -> tuple[float, float]:
    """Likewise, for one round of every lane's loads."""
    lines = tiling.threads * _THIN_LOADS * 16 / SLAB_BYTES
    return lines * _RIGHT_LINE * _FITTED.gigahertz / arch.gigahertz, cost_model.MEMORY_NANOSECONDS


def ranked(problem: Problem, arch: GpuArch) -> list[Choice]:
    """A product that can be thin is, since no tile reads its right operand with less work."""

    def order(choice: Choice) -> tuple[bool, float]:
        loop, nanoseconds = choice.schedule.loop, estimated_nanoseconds(problem, arch, *choice)
        return loop != "thin", cost_model.ranking_nanoseconds(nanoseconds, math_in_loop(problem.math, loop))

    return sorted(candidates(problem, arch), key=order)


@functools.lru_cache(maxsize=4096)
def choose(problem: Problem, arch: GpuArch) -> Choice:
    return ranked(problem, arch)[0]
