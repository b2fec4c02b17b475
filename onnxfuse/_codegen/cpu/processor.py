"""The processor that kernels are written for."""

from collections.abc import Collection
from dataclasses import dataclass

MOST_TERMS = 1024  # elements of one row, in one block of a product's depth
# Of the rows of a left operand's copy. The odd cache line keeps them in different sets of the cache.
PITCH = MOST_TERMS + 16

_AVX512 = {"__AVX512F__", "__AVX512BW__", "__AVX512DQ__", "__AVX512VL__"}


@dataclass(frozen=True)
class Processor:
    name: str  # of its instruction set
    lanes: int  # of 32 bits, in a vector register
    tile_rows: int
    panel: int  # columns of a tile; with its rows, as many as the registers hold
    cache_bytes: int  # of one core's second level
    threads: int

    @property
    def flags(self) -> list[str]:
        """For the C compiler."""
        wide = ["-mprefer-vector-width=512"] if self.name == "AVX-512" else []
        return ["-fwrapv", "-fno-strict-aliasing", "-fno-trapping-math", "-Wno-psabi", "-pipe", *wide]

    @property
    def definitions(self) -> list[str]:
        constants = {"LANES": self.lanes, "TILE_ROWS": self.tile_rows, "PANEL": self.panel, "PITCH": PITCH}
        return [f"#define {name} {value}" for name, value in constants.items()]


def processor_with(macros: Collection[str], cache_bytes: int, threads: int) -> Processor:
    """`macros` are those that the compiler predefines for it."""
    if _AVX512.issubset(macros):
        return Processor("AVX-512", 16, 6, 64, cache_bytes, threads)
    if "__AVX2__" in macros and "__FMA__" in macros:
        return Processor("AVX2", 8, 6, 16, cache_bytes, threads)
    if "__aarch64__" in macros:
        return Processor("NEON", 4, 6, 16, cache_bytes, threads)
    return Processor("128-bit vectors", 4, 4, 8, cache_bytes, threads)
