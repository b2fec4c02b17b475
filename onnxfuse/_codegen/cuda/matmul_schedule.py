"""The tiles of the matmul template, and the time estimate that chooses among them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from onnxfuse._codegen.cuda.target import Target
from onnxfuse._codegen.cuda.template import ceil_div
from onnxfuse._codegen.launch import COUNTERS, PACKED_ROW_BYTES

SLAB_BYTES = PACKED_ROW_BYTES


@dataclass(frozen=True)
class Tiling:
    rows: int
    columns: int
    warps_down: int
    warps_across: int
    stages: int

    @property
    def threads(self) -> int:
        return 32 * self.warps_down * self.warps_across

    @property
    def sums_per_thread(self) -> int:
        return self.rows * self.columns // self.threads

    def for_slabs(self, slabs: int) -> "Tiling":
        return replace(self, stages=min(self.stages, max(slabs, 2)))

    def shared_bytes(self, sum_bytes: int) -> int:
        pipeline = self.stages * (self.rows + self.columns) * SLAB_BYTES
        return max(pipeline, (self.rows + 8) * (self.columns + 8) * sum_bytes)


TILINGS = (
    Tiling(128, 256, 2, 4, 3),
    Tiling(128, 128, 2, 2, 3),
    Tiling(128, 128, 2, 4, 3),
    Tiling(128, 64, 2, 2, 3),
    Tiling(64, 128, 2, 2, 3),
    Tiling(64, 64, 2, 2, 3),
    Tiling(64, 64, 2, 2, 4),
    Tiling(64, 64, 2, 4, 6),
    Tiling(32, 64, 2, 2, 6),
    Tiling(32, 32, 2, 2, 6),
    Tiling(16, 64, 1, 4, 6),
    Tiling(16, 32, 1, 2, 8),
)


@dataclass(frozen=True)
class Problem:
    batch: int
    rows: int
    columns: int
    slabs: int
    math: str
    sum_bytes: int
    plain: bool  # both operands arrive 16 bytes at a time and are read with ldmatrix
    epilogue: int  # instructions per result

    def tiles(self, tiling: Tiling) -> int:
        return self.batch * ceil_div(self.rows, tiling.rows) * ceil_div(self.columns, tiling.columns)


def candidates(problem: Problem, target: Target) -> Iterator[tuple[Tiling, int]]:
    """Each legal tiling, with each useful number of blocks to share a tile's depth."""
    for tiling in TILINGS:
        most_sums = 128 if problem.plain and problem.math != "Exact" else 256 // problem.sum_bytes
        if tiling.sums_per_thread > most_sums or tiling.shared_bytes(problem.sum_bytes) > target.shared_bytes:
            continue
        yield tiling, 1
        tiles = problem.tiles(tiling)
        # No split may be left without a slab.
        splits = {
            ceil_div(problem.slabs, ceil_div(problem.slabs, n)) for n in (2, 3, 4, 6, 8, 12, 16, 32, 64)
        }
        for count in sorted(splits - {1}):
            if tiles * count <= min(4 * target.multiprocessors, COUNTERS):
                yield tiling, count


def estimated_cycles(problem: Problem, tiling: Tiling, splits: int, target: Target) -> float:
    blocks = ceil_div(problem.tiles(tiling) * splits, target.multiprocessors)
    area, edge = tiling.rows * tiling.columns, tiling.rows + tiling.columns
    slab = max(area / (4 if problem.math == "Exact" else 16), edge * 4, 150)
    joining = 3000 + splits * area / 12 if splits > 1 else 0
    return blocks * (ceil_div(problem.slabs, splits) * slab + area / 8) + joining


def choose(problem: Problem, target: Target) -> tuple[Tiling, int]:
    return min(candidates(problem, target), key=lambda choice: estimated_cycles(problem, *choice, target))
