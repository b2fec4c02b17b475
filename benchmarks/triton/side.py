"""One side of a comparison: a compiled kernel with its arguments, and what running it counts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks import sass
from onnxfuse._emulator import Machine, Pointer, TensorMap
from onnxfuse._targets.cuda.arch import GpuArch

UNWRITTEN = 0xFF  # every byte of it makes a NaN


@dataclass
class Side:
    machine: Machine
    ptx: str
    cubin: Path
    grid: tuple[int, int, int]
    threads: int
    shared_bytes: int
    arguments: list[Pointer | TensorMap | np.generic]
    output: Pointer
    owner: object = None  # of the memory
    unrounded_cubin: Path | None = None  # the same kernel without its rounding to tf32


@dataclass
class Figures:
    loop_instructions: int  # in one trip
    is_a_loop: bool
    cost: float  # SASS instructions for the same work as on the other side, tf32 rounding aside
    cost_with_rounding: float
    sectors: int
    operand_moves: float  # how many times over the largest operand is moved, if all the blocks ran
    bank_conflicts: int  # in loops that multiply, or anywhere in a memory-bound kernel
    registers: int
    spill_bytes: int
    occupancy: float  # the share of a multiprocessor's warps
    waves: float


def count(side: Side, arch: GpuArch, tiles: Sequence[int] | None) -> Figures:
    """Runs the blocks of `tiles`, with all their splits. With None it runs all, as a memory-bound kernel."""
    machine, (tiles_x, splits, _) = side.machine, side.grid
    blocks = tiles and [tile + split * tiles_x for tile in tiles for split in range(splits)]
    machine.fill(side.output.address, side.output.nbytes, UNWRITTEN)
    profile = machine.profile(
        machine.load(side.ptx), side.grid, (side.threads,), side.arguments, side.shared_bytes, blocks
    )
    work_of = sass.multiply_adds if tiles else sass.loaded_bytes
    work = 1 if tiles else sass.bytes_loaded_in(profile.executions)
    loop, unrounded = (
        sass.main_loop(sass.disassemble(x), work_of) for x in (side.cubin, side.unrounded_cubin or side.cubin)
    )
    pointers = {place: x for place, x in enumerate(side.arguments) if isinstance(x, Pointer) and x.nbytes}
    largest = max(x.nbytes for x in pointers.values())
    registers, spill_bytes = sass.resources(side.cubin)
    resident = arch.resident_blocks(side.threads, registers, side.shared_bytes)
    counted = [x for x in profile.loops if x.tensor_core_instructions] if tiles else [profile.total]
    return Figures(
        loop.instructions,
        loop.is_a_loop,
        work * unrounded.instructions / unrounded.work,
        work * loop.instructions / loop.work,
        profile.total.global_sectors,
        max(32 * profile.sectors[place] / largest for place, x in pointers.items() if x.nbytes == largest),
        sum(x.bank_conflicts for x in counted),
        registers,
        spill_bytes,
        resident * side.threads / 32 / arch.most_warps,
        math.prod(side.grid) / max(resident * arch.multiprocessors, 1),
    )
