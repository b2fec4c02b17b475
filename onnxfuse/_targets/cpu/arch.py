"""The processor that kernels are written for."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from onnxfuse._symbolic.expression import Dim

MOST_TERMS = 1024  # elements of one row, in one block of a product's depth
# Of the rows of an operand's copy. The odd cache line keeps them in different sets of the cache.
PITCH = MOST_TERMS + 16

_AVX512 = {"__AVX512F__", "__AVX512BW__", "__AVX512DQ__", "__AVX512VL__"}


class Tile(NamedTuple):
    """Sums that the registers hold."""

    rows: int
    panel: int  # its columns
    slowness: float = 1  # for each sum, as measured


@dataclass(frozen=True)
class CpuArch:
    name: str  # of its instruction set
    lanes: int  # of 32 bits, in a vector register
    tiles: tuple[Tile, ...]  # the first is for an unknown count of columns
    cache_bytes: int  # of one core's second level
    threads: int

    @property
    def flags(self) -> list[str]:
        """For the C compiler."""
        wide = ["-mprefer-vector-width=512"] if self.name == "AVX-512" else []
        return ["-fwrapv", "-fno-strict-aliasing", "-fno-trapping-math", "-Wno-psabi", "-pipe", *wide]

    def tile_for(self, columns: Sequence[Dim], multiple: int = 0) -> Tile:
        """Each of the counts of `columns` is padded to whole panels. Those must divide `multiple`."""
        known = [x for x in columns if isinstance(x, int)]
        tiles = (x for x in self.tiles if multiple % x.panel == 0)
        return min(tiles, key=lambda tile: tile.slowness * sum(x + -x % tile.panel for x in known))

    def definitions(self, tile: Tile) -> list[str]:
        constants = {
            "LANES": self.lanes,
            "PITCH": PITCH,
            "TILE_NUMBER": self.tiles.index(tile),
            "TILE_ROWS": tile.rows,
            "PANEL": tile.panel,
        }
        return [f"#define {name} {value}" for name, value in constants.items()]


def arch_with(macros: Collection[str], cache_bytes: int, threads: int) -> CpuArch:
    """`macros` are those that the compiler predefines for it."""
    if _AVX512.issubset(macros):
        # Only AMD has SSE4a. The slownesses are a Zen 4's, or else a Xeon's.
        wide, middle, tall = (1, 1.05, 1.2) if "__SSE4A__" in macros else (1.04, 1, 1.1)
        tiles = Tile(6, 64, wide), Tile(8, 48, middle), Tile(12, 32, tall)
        return CpuArch("AVX-512", 16, tiles, cache_bytes, threads)
    if "__AVX2__" in macros and "__FMA__" in macros:
        return CpuArch("AVX2", 8, (Tile(6, 16),), cache_bytes, threads)
    if "__aarch64__" in macros:
        return CpuArch("NEON", 4, (Tile(6, 16),), cache_bytes, threads)
    return CpuArch("128-bit vectors", 4, (Tile(4, 8),), cache_bytes, threads)
