"""Runs both sides of one case, and makes sure that they computed the same."""

from dataclasses import dataclass

import numpy as np

from benchmarks.triton.cases import is_memory_bound
from benchmarks.triton.ours import our_side
from benchmarks.triton.peer import peer_side
from benchmarks.triton.side import Figures, Side, count
from benchmarks.workloads.attention import Attention
from benchmarks.workloads.case import Case
from onnxfuse._targets.cuda.arch import arch_named

_SAMPLED_TILES = 2
_MOST_DISAGREEMENT = 1e-2  # of the largest result; Triton truncates to tf32


@dataclass
class Comparison:
    case: str
    arch: str
    schedule: str
    is_memory_bound: bool
    ours: Figures
    triton: Figures

    @property
    def instruction_ratio(self) -> float:
        return self.ours.cost / self.triton.cost

    @property
    def sector_ratio(self) -> float:
        return self.ours.sectors / self.triton.sectors


def compare(case: Case, arch: str) -> Comparison:
    instance = case.instance()
    model, feeds, gpu = instance.model, instance.feeds, arch_named(arch)
    ours, launch = our_side(instance, case.precision, arch)
    y = np.zeros([x.dim_value for x in model.graph.output[0].type.tensor_type.shape.dim], case.float_type)
    peer = peer_side(case.workload, instance.weights | feeds, y, launch, gpu)
    our_tiles = peer_tiles = (
        None if is_memory_bound(case) else list(range(min(_SAMPLED_TILES, launch.grid[0])))
    )
    if isinstance(case.workload, Attention):
        # The middle of the first head, which ours goes through backwards.
        tiles = case.workload.length // launch.config.queries
        peer_tiles = sorted({tiles // 2, (tiles - 1) // 2})
        our_tiles = [tiles - 1 - x for x in peer_tiles]
    figures = count(ours, gpu, our_tiles), count(peer, gpu, peer_tiles)
    _require_agreement(case, *(_result(side, y.dtype) for side in (ours, peer)))
    return Comparison(case.name, arch, launch.description, is_memory_bound(case), *figures)


def _result(side: Side, dtype: np.dtype) -> np.ndarray:
    return side.machine.read(side.output.address, side.output.nbytes).view(dtype).astype(np.float32)


def _require_agreement(case: Case, ours: np.ndarray, theirs: np.ndarray) -> None:
    is_written = ~np.isnan(theirs)
    if not is_written.any() or (np.isnan(ours) == is_written).any():
        raise AssertionError(f"{case.name}: the two sides did not write the same results")
    if np.nanmax(np.abs(ours - theirs)) > _MOST_DISAGREEMENT * np.nanmax(np.abs(theirs)):
        raise AssertionError(f"{case.name}: the two sides disagree")
