"""How a product is cut into tasks, and its depth into blocks."""

import functools
from typing import NamedTuple

from onnxfuse._targets.cpu.arch import MOST_TERMS, CpuArch, Tile
from onnxfuse._targets.cpu.codegen.template import ceil_div

_MOST_ROWS = 384
# For a block of the left operand: its share of the cache, and the rows that its depth must leave room for.
# The small tiles of narrow panels need more terms to pay for a call.
_BESIDE_WIDE_PANELS, _BESIDE_NARROW_PANELS = (0.3, 128), (0.25, 32)
_LOST = 0.4
_DEPTH_UNIT = 32  # a block of terms begins a vector, and a cache line
# In the time that one vector takes to be multiplied and added.
_COPYING, _FETCHING, _STREAMING, _STARTING_A_TASK = 12, 4, 32, 1000


class Problem(NamedTuple):
    batch: int
    rows: int
    panels: int
    turns: int
    elements: int  # of the depth
    element_bytes: int
    is_packed: bool
    is_left_in_place: bool


class Blocks(NamedTuple):
    rows: int
    panels: int
    elements: int
    tasks: int


@functools.lru_cache(maxsize=4096)
def choose(problem: Problem, arch: CpuArch, tile: Tile) -> Blocks:
    batch, rows, panels, turns, elements, element_bytes, is_packed, is_in_place = problem
    share, usual_rows = _BESIDE_WIDE_PANELS if tile.panel > 16 else _BESIDE_NARROW_PANELS
    room = int(arch.cache_bytes * share) // element_bytes
    # The threads have no say in this, so that they cannot change the order of a sum.
    deepest = min(max(room // min(rows, usual_rows), 256), MOST_TERMS)
    depth = max(_even_share(elements, deepest, _DEPTH_UNIT), _DEPTH_UNIT)
    tallest = min(max(room // depth, tile.rows), _MOST_ROWS)
    vectors = tile.panel * turns / arch.lanes
    is_left_kept = is_in_place and depth >= elements  # from one task to the next

    def cost(blocks: Blocks) -> float:
        per_line = max(blocks.rows + (_FETCHING if is_packed else _COPYING), _STREAMING)
        fetching_left = blocks.rows * _COPYING / arch.lanes
        if is_left_kept:
            fetching_left *= max(blocks.panels / panels, arch.threads / blocks.tasks)
        task = (blocks.panels * vectors * per_line + fetching_left) * elements + _STARTING_A_TASK
        # Threads seldom keep in step, so part of a task's time is lost at the end.
        return task * (ceil_div(blocks.tasks, arch.threads) + (arch.threads > 1) * _LOST)

    candidates = []
    for height in _shares(rows, tallest, tile.rows, arch.threads):
        # Unfinished sums must stay in the cache too.
        widest = panels if depth >= elements else max(room // 2 // (height * tile.panel * turns), 1)
        for width in _shares(panels, widest, 1, arch.threads):
            tasks = batch * ceil_div(rows, height) * ceil_div(panels, width)
            candidates.append(Blocks(height, width, depth, tasks))
    return min(candidates, key=cost)


def _even_share(count: int, most: int, unit: int) -> int:
    parts = max(ceil_div(count, max(most // unit, 1) * unit), 1)
    return ceil_div(count, parts * unit) * unit


def _shares(count: int, most: int, unit: int, threads: int) -> list[int]:
    fewest = ceil_div(count, most)
    counts = {fewest, fewest + 1, *(fewest << bit for bit in range(1, threads.bit_length() + 5))}
    counts |= {ceil_div(x, threads) * threads for x in counts}
    shares = {min(ceil_div(count, parts * size) * size, count) for parts in counts for size in (1, unit)}
    return sorted(shares, reverse=True)
