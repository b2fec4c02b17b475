"""The CPU that kernels are generated for: its vector width, micro-tile shapes, cache and threads."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from onnxfuse._plan_ir.host_expr import HostExpr
from onnxfuse._symbolic.expression import Dim
from onnxfuse._target_api.library import CACHE_BYTES, THREADS

MAX_KC = 1024  # in elements
# The leading dimension of a packed operand. One cache line of padding maps its rows to different sets.
PACK_LD = MAX_KC + 16

_AVX512 = {"__AVX512F__", "__AVX512BW__", "__AVX512DQ__", "__AVX512VL__"}
# For each family of CPUs that kernels differ on, the macros that tell it. Reports keep these names.
FAMILIES: dict[str, set[str]] = {
    "AVX-512": _AVX512,
    "AMD AVX-512": _AVX512 | {"__SSE4A__"},
    "AVX2": {"__AVX2__", "__FMA__"},
    "NEON": {"__aarch64__"},
    "other": set(),
}
# What a family's members may have in addition, and the macros of which any tells it.
FEATURES = {
    "VNNI": ("__AVX512VNNI__", "__AVXVNNI__"),
    "dot products": ("__ARM_FEATURE_DOTPROD",),
    "BF16": ("__AVX512BF16__",),
}


class MicroTile(NamedTuple):
    """The MR x NR accumulators that a microkernel keeps in registers."""

    mr: int
    nr: int  # also the width of a B panel
    relative_cost: float = 1  # measured, for each accumulator


@dataclass(frozen=True)
class CpuArch:
    name: str  # of the instruction set
    lanes: int  # 32-bit lanes in a vector register
    tiles: tuple[MicroTile, ...]  # the first is used if N is symbolic
    cache_bytes: int  # one core's L2
    threads: int
    is_portable: bool = False  # for a built library, which learns its cache and threads only when it runs
    features: tuple[str, ...] = ()  # those of FEATURES that kernels use

    @property
    def has_bf16(self) -> bool:
        return "BF16" in self.features

    @property
    def sums_bytes_in_16_bits(self) -> bool:
        return self.lanes >= 8 and "VNNI" not in self.features

    @property
    def run_threads(self) -> HostExpr:
        return THREADS if self.is_portable else self.threads

    def cache_share(self, percent: int) -> HostExpr:
        """In bytes."""
        return (CACHE_BYTES if self.is_portable else self.cache_bytes) * percent // 100

    @property
    def flags(self) -> list[str]:
        """For the C compiler."""
        flags = ["-fwrapv", "-fno-strict-aliasing", "-fno-trapping-math", "-Wno-psabi", "-pipe"]
        flags += ["-mprefer-vector-width=512"] if self.name == "AVX-512" else []
        return [*flags, "-DIS_PORTABLE"] if self.is_portable else flags

    def tile_for(self, widths: Sequence[Dim], multiple: int = 0) -> MicroTile:
        """The cheapest micro-tile, with each of `widths` padded to whole panels. NR divides `multiple`."""
        known = [x for x in widths if isinstance(x, int)]
        tiles = (x for x in self.tiles if multiple % x.nr == 0)
        return min(tiles, key=lambda tile: tile.relative_cost * sum(x + -x % tile.nr for x in known))

    def definitions(self, tile: MicroTile) -> list[str]:
        constants = {
            "LANES": self.lanes,
            "PACK_LD": PACK_LD,
            "MICRO_TILE_ID": self.tiles.index(tile),
            "MR": tile.mr,
            "NR": tile.nr,
        }
        return [f"#define {name} {value}" for name, value in constants.items()]


def arch_with(macros: Collection[str], cache_bytes: int, threads: int) -> CpuArch:
    """The architecture for which the C compiler predefines `macros`."""
    is_amd = "__SSE4A__" in macros  # only AMD has SSE4a
    features = [name for name, own in FEATURES.items() if any(x in macros for x in own)]
    # Intel's vdpbf16ps is slower than its float32 FMA.
    used = tuple(x for x in features if x != "BF16" or (is_amd and _AVX512.issubset(macros)))
    arch = partial(CpuArch, cache_bytes=cache_bytes, threads=threads, features=used)
    if _AVX512.issubset(macros):
        # The costs were measured on a Zen 4 and on a Xeon.
        wide, middle, tall = (1, 1.05, 1.2) if is_amd else (1.04, 1, 1.1)
        tiles = (
            MicroTile(mr=6, nr=64, relative_cost=wide),
            MicroTile(mr=8, nr=48, relative_cost=middle),
            MicroTile(mr=12, nr=32, relative_cost=tall),
            MicroTile(mr=12, nr=16, relative_cost=1.5),
        )
        return arch(name="AVX-512", lanes=16, tiles=tiles)
    if "__AVX2__" in macros and "__FMA__" in macros:
        return arch(
            name="AVX2", lanes=8, tiles=(MicroTile(mr=6, nr=16), MicroTile(mr=4, nr=24, relative_cost=1.1))
        )
    if "__aarch64__" in macros:
        return arch(name="NEON", lanes=4, tiles=(MicroTile(mr=6, nr=16),))
    return arch(name="128-bit vectors", lanes=4, tiles=(MicroTile(mr=4, nr=8),))
