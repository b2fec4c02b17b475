"""The records that the choice of a GEMM kernel works on: the problem, and a config that tiles it."""

import enum
from dataclasses import dataclass, replace
from typing import NamedTuple

from onnxfuse._plan_ir.host_expr import Number, ceil_div, maximum, minimum, round_up
from onnxfuse._targets.cuda.arithmetic import INT8_MMA_K, Math
from onnxfuse._targets.cuda.weights import PACKED_ROW_BYTES

K_TILE_BYTES = PACKED_ROW_BYTES
GEMV_LOADS_IN_FLIGHT = 8  # per lane
WARPGROUP_THREADS = 128
_MBARRIER_BYTES = 8
_SUBTILE_BYTES = 32 * 1024  # a persistent block stages its output here: two TMA boxes for each consumer warp
_SWIZZLE_BYTES = 1024  # the alignment of a stage


class Mainloop(enum.StrEnum):
    """The values are part of the tuning file's format."""

    MMA = "mma"  # mma.sync, or SIMT
    SPLIT_MMA = "split_mma"  # mma.sync on split tf32 operands
    INT8_BLOCKS = "int8_blocks"  # mma.sync on the codes of operands that are quantized in blocks along K
    WGMMA = "wgmma"
    GEMV = "thin"
    # Persistent and warp-specialized, with two consumer warpgroups.
    COOPERATIVE = "cooperative"  # they share each tile
    PING_PONG = "ping_pong"  # they take alternate tiles
    SPLIT_WGMMA = "split_wgmma"  # cooperative, on split tf32 operands


@dataclass(frozen=True, kw_only=True)
class GemmConfig:
    """A block's tile, warps and pipeline. A GEMV has no stages, and its `warps_m` warps split K.

    The warps are those that share a tile. A persistent block has more.
    """

    tile_m: int
    tile_n: int
    warps_m: int
    warps_n: int
    stages: int
    mainloop: Mainloop = Mainloop.MMA
    cluster: int = 1  # blocks that share the loads of B

    def __post_init__(self) -> None:
        """The templates would compile a config that breaks these rules, and compute the wrong elements."""
        warp_m, warp_n = self.tile_m // self.warps_m, self.tile_n // self.warps_n
        rules = {
            "tile_m, warps_m and warps_n are powers of two": _are_powers_of_two(
                self.tile_m, self.warps_m, self.warps_n
            ),
            "only persistent blocks form clusters, of 2": self.cluster in (1, 1 + self.is_persistent),
        }
        if self.is_persistent:
            warps = 4 if self.mainloop is Mainloop.PING_PONG else 8
            rules[f"{warps} warps take whole rows"] = (self.warps_m, self.warps_n) == (warps, 1)
            rules["each warpgroup takes 64 or 128 rows"] = warp_m in (16, 32)
            rules["tile_n is 64, 128, 192 or 256"] = self.tile_n in (64, 128, 192, 256)
            rules["there are at least 3 stages"] = self.stages >= 3
        elif self.mainloop is Mainloop.WGMMA:
            rules["each warpgroup takes 64 whole rows"] = self.warps_m >= 4 and (warp_m, self.warps_n) == (
                16,
                1,
            )
            rules["tile_n is 32, 64, 128, 192 or 256"] = self.tile_n in (32, 64, 128, 192, 256)
            rules["there are at least 3 stages"] = self.stages >= 3
        else:
            rules["tile_n is a power of two"] = _are_powers_of_two(self.tile_n)
            if self.mainloop is not Mainloop.GEMV:
                rules["each warp takes at least 16x16"] = min(warp_m, warp_n) >= 16
                rules["there are at least 2 stages"] = self.stages >= 2
        if broken := [rule for rule, holds in rules.items() if not holds]:
            raise ValueError(f"{self} breaks the rule that {broken[0]}")

    def settings(self) -> dict[str, int | str]:
        """These keys and values are part of the tuning file's format."""
        return {
            "rows": self.tile_m,
            "columns": self.tile_n,
            "warps_down": self.warps_m,
            "warps_across": self.warps_n,
            "stages": self.stages,
            "loop": self.mainloop.value,
            **({"cluster": self.cluster} if self.cluster > 1 else {}),
        }

    def math(self, fastest: Math) -> Math:
        """The arithmetic of this config, where the types and the precision allow `fastest`."""
        if self.mainloop is Mainloop.INT8_BLOCKS:
            return Math.BYTE
        return fastest if self.splits_operands else fastest.unsplit

    @property
    def splits_operands(self) -> bool:
        return self.mainloop in (Mainloop.SPLIT_MMA, Mainloop.SPLIT_WGMMA)

    @property
    def is_persistent(self) -> bool:
        return self.mainloop in (Mainloop.COOPERATIVE, Mainloop.PING_PONG, Mainloop.SPLIT_WGMMA)

    @property
    def threads(self) -> int:
        return 32 * self.warps_m * self.warps_n

    @property
    def warp_shape(self) -> str:
        """As template arguments."""
        return f"{self.tile_m // self.warps_m}, {self.tile_n // self.warps_n}"

    @property
    def block_threads(self) -> int:
        return 3 * WARPGROUP_THREADS if self.is_persistent else self.threads

    @property
    def acc_per_thread(self) -> int:
        return self.tile_m * self.tile_n // self.threads

    def tiles(self, batch: Number, m: Number, n: Number) -> Number:
        """In whole clusters."""
        return batch * ceil_div(m, self.tile_m * self.cluster) * self.cluster * ceil_div(n, self.tile_n)

    def blocks(self, tiles: Number, splits: Number, multiprocessors: int) -> Number:
        """For each split of K."""
        if not self.is_persistent:
            return tiles
        return minimum(tiles, maximum(multiprocessors // self.cluster // splits, 1) * self.cluster)

    def iterations(self, k_tiles: Number) -> Number:
        """The mainloop's trip count without split-K, given its own k-tiles."""
        if self.mainloop is Mainloop.INT8_BLOCKS:
            return ceil_div(k_tiles, 4)  # which are of float32
        if self.mainloop is not Mainloop.GEMV:
            return k_tiles
        return ceil_div(k_tiles, self.warps_m * max(8 * GEMV_LOADS_IN_FLIGHT // self.tile_n, 1))

    def for_k_tiles(self, k_tiles: int) -> "GemmConfig":
        """Drops the stages that a short K would never fill, since they only lower the occupancy."""
        stages = max(k_tiles, 3 if self.mainloop is Mainloop.WGMMA else 2)
        return replace(self, stages=stages) if stages < self.stages and not self.is_persistent else self

    def tile_bytes(self, acc_bytes: int) -> int:
        """The shared memory of the pipeline's stages, or of the output tile that reuses it."""
        output = self._output_bytes(acc_bytes)
        if self.mainloop is Mainloop.GEMV:
            return output + self.warps_m * self.tile_m * (self.tile_n + 4) * acc_bytes
        return max(self.stages * self.stage_bytes, output)

    @property
    def stage_bytes(self) -> int:
        """wgmma reads a split B's corrections from a tile of their own, and int8 blocks have their scales."""
        if self.mainloop is Mainloop.INT8_BLOCKS:
            return (self.tile_m + self.tile_n) * (K_TILE_BYTES + 4 * K_TILE_BYTES // INT8_MMA_K)
        return (self.tile_m + self.tile_n * (1 + (self.mainloop is Mainloop.SPLIT_WGMMA))) * K_TILE_BYTES

    def staging_bytes(self, acc_bytes: int, reduces: bool) -> int:
        """A persistent block's shared memory for its output. Reductions take a whole tile."""
        return round_up(self._output_bytes(acc_bytes), _SWIZZLE_BYTES) if reduces else _SUBTILE_BYTES

    def shared_bytes(self, acc_bytes: int, reduces: bool = False) -> int:
        if self.is_persistent:
            stages = self.stages * (self.stage_bytes + 3 * _MBARRIER_BYTES)
            return self.staging_bytes(acc_bytes, reduces) + stages
        mbarriers = self.stages if self.mainloop is Mainloop.WGMMA else 0
        return self.tile_bytes(acc_bytes) + mbarriers * _MBARRIER_BYTES

    def _output_bytes(self, acc_bytes: int) -> int:
        return (self.tile_m + 8) * (self.tile_n + 8) * acc_bytes


def _are_powers_of_two(*numbers: int) -> bool:
    return all(x.bit_count() == 1 for x in numbers)


class GemvProblem(NamedTuple):
    """The GEMV mainloop has its own k-tile and arithmetic."""

    k_tiles: int
    math: Math


class PersistentProblem(NamedTuple):
    """What matters to the persistent GEMM alone. Pairs are for A and B."""

    by_tma: tuple[bool, bool]
    is_computed: tuple[bool, bool]  # it passes through the producer's registers
    a_in_registers: bool
    stores_by_tma: bool
    reduces: bool


class NormProblem(NamedTuple):
    """A folded norm's work, for each row."""

    latency: int  # in nanoseconds, to finish its statistics
    partial_bytes: int  # which each of its tiles loads
    result_bytes: int  # which its tiles load and store between them


class GemmProblem(NamedTuple):
    batch: int
    m: int
    n: int
    k_tiles: int
    k_tile_fill: float  # the fraction of a k-tile that K fills, if K is shorter than one
    fastest_math: Math
    is_fp8: bool
    acc_bytes: int
    copies: tuple[int, int]  # copy instructions per 16 bytes of A and of B
    has_plain_loaders: bool  # they need so few registers that 128 are left for accumulators
    is_copied: bool  # both operands are copied unchanged, in 16-byte vectors
    epilogue_instructions: int  # per output element
    group: tuple[int, int]  # the rows and columns that must lie in one tile
    group_shuffles: float  # that a thread waits for, per accumulator, to reduce those
    norm: NormProblem | None
    supports_wgmma: bool
    has_int8_blocks: bool
    gemv: GemvProblem | None
    persistent: PersistentProblem | None

    def tiles(self, config: GemmConfig) -> int:
        return config.tiles(self.batch, self.m, self.n)

    def iterations(self, config: GemmConfig) -> int:
        is_gemv = config.mainloop is Mainloop.GEMV
        return config.iterations(self.gemv.k_tiles if self.gemv and is_gemv else self.k_tiles)

    def acc_registers(self, config: GemmConfig) -> int:
        """Per thread. Promotion takes a second set of accumulators."""
        promotes = self.is_fp8 or config.splits_operands
        return config.acc_per_thread * (2 if promotes else 1)
