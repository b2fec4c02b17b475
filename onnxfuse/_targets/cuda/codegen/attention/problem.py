"""An attention config, and what it needs of the GPU for a given problem."""

import enum
from dataclasses import dataclass
from typing import NamedTuple

from onnxfuse._plan_ir.host_expr import Number, ceil_div
from onnxfuse._targets.cuda.arch import GpuArch
from onnxfuse._targets.cuda.arithmetic import Math
from onnxfuse._targets.cuda.codegen.mma.operands import tile_bytes

# Limits on the registers that grow with a config. Past these ptxas was seen to spill.
_MAX_REGISTERS, _MAX_REGISTERS_WITH_Q, _MAX_WARP_COLUMNS = 144, 160, 128
_MAX_CONSUMER_REGISTERS = {8: 192, 12: 128}  # by the number of consumer warps
_PROMOTED_COLUMNS = 64  # at most, in AttentionSm80
_SPECIALIZED_STAGES = ((2, 4), (2, 3), (2, 2), (1, 2))  # of Q, and of K and V; the best first


class AttentionLoop(enum.StrEnum):
    """The values are part of the tuning file's format."""

    MMA = "mma"  # mma.sync, or SIMT
    SPLIT_MMA = "split_mma"  # mma.sync on split tf32 operands
    WGMMA = "wgmma"
    SPECIALIZED = "specialized_wgmma"  # persistent, with a producer warpgroup

    @property
    def is_wgmma(self) -> bool:
        return self in (AttentionLoop.WGMMA, AttentionLoop.SPECIALIZED)


@dataclass(frozen=True, kw_only=True)
class AttentionConfig:
    """How a block's warps divide its queries, the keys of each step and the output's columns."""

    query_warps: int
    key_warps: int
    column_warps: int  # these all compute the same scores
    warp_queries: int
    warp_keys: int
    loop: AttentionLoop = AttentionLoop.MMA

    def settings(self) -> dict[str, int | str]:
        """These keys and values are part of the tuning file's format."""
        return {
            "query_warps": self.query_warps,
            "key_warps": self.key_warps,
            "column_warps": self.column_warps,
            "warp_queries": self.warp_queries,
            "warp_keys": self.warp_keys,
            "loop": self.loop.value,
        }

    def math(self, fastest: Math) -> Math:
        """The arithmetic of this config, where the types and the precision allow `fastest`."""
        return fastest if self.loop is AttentionLoop.SPLIT_MMA else fastest.unsplit

    @property
    def is_specialized(self) -> bool:
        return self.loop is AttentionLoop.SPECIALIZED

    @property
    def threads(self) -> int:
        return 32 * self.query_warps * self.key_warps * self.column_warps + 128 * self.is_specialized

    @property
    def queries(self) -> int:
        return self.query_warps * self.warp_queries

    @property
    def keys(self) -> int:
        return self.key_warps * self.warp_keys

    def tiles(self, batch: Number, queries: Number) -> Number:
        return batch * ceil_div(queries, self.queries)

    @property
    def needs_full_gpu(self) -> bool:
        return self.queries > 64


class AttentionProblem(NamedTuple):
    """What selects a config. The number of keys is left out, since it decides only the splits."""

    batch: int
    queries: int
    head_dim: int  # padded to whole MMA steps
    v_head_dim: int
    fastest_math: Math
    element_bytes: int
    loads_per_score: float  # in score_mod and weight; one that all queries share counts half
    # These matter only to a specialized config.
    loads_beside_key_terms: float = 0  # the producer makes the others
    is_masked: bool = False  # by a causal bound or by key terms
    loads_asynchronously: bool = False  # TMA takes K and V, and Q is at least a plain copy

    def tiles(self, config: AttentionConfig) -> int:
        return config.tiles(self.batch, self.queries)

    def warp_columns(self, config: AttentionConfig) -> int:
        # wgmma reads whole panels of the values.
        multiple = 64 if config.loop.is_wgmma and self.v_head_dim > 32 else 16
        return ceil_div(self.v_head_dim, multiple * config.column_warps) * multiple

    def columns(self, config: AttentionConfig) -> int:
        return config.column_warps * self.warp_columns(config)

    def partial_bytes(self, config: AttentionConfig) -> int:
        """The size of one key group's softmax state. Mirrors PartialSoftmax."""
        per_thread = config.warp_queries * (self.warp_columns(config) + 16) // 8
        return config.threads // config.key_warps * per_thread

    def score_loads(self, config: AttentionConfig) -> float:
        return self.loads_beside_key_terms if config.is_specialized else self.loads_per_score

    def stages(self, config: AttentionConfig, arch: GpuArch) -> tuple[int, int]:
        """Of Q, and of K and V."""
        if not config.is_specialized:
            return 1, 1 if arch.is_turing else 2
        fitting = (x for x in _SPECIALIZED_STAGES if self._staged_bytes(config, *x) <= arch.shared_bytes)
        return next(fitting, _SPECIALIZED_STAGES[-1])

    def shared_bytes(self, config: AttentionConfig, arch: GpuArch) -> int:
        fixup = (config.key_warps - 1) * self.partial_bytes(config)
        return max(self._staged_bytes(config, *self.stages(config, arch)), fixup)

    def _staged_bytes(self, config: AttentionConfig, query_stages: int, stages: int) -> int:
        def tile(lines: int, length: int) -> int:
            return tile_bytes(lines, length * self.element_bytes)

        queries = tile(config.queries, self.head_dim)
        stage = tile(config.keys, self.head_dim) + tile(config.keys, self.columns(config))
        if config.is_specialized:
            # Mirrors SpecializedAttention: two mbarriers for each tile, an AttentionWork, and the key terms.
            queries, stage = queries + 16 + 40, stage + 32 + 8 * config.keys
        return query_stages * queries + stages * stage

    def fits(self, config: AttentionConfig, arch: GpuArch) -> bool:
        if config.is_specialized:
            has_registers = self.registers(config) <= _MAX_CONSUMER_REGISTERS[config.query_warps]
            # Three consumers leave the producer too few for anything else.
            has_registers &= self.loads_asynchronously or config.query_warps == 8
        else:
            has_registers = (
                self.registers(config) <= _MAX_REGISTERS and self.warp_columns(config) <= _MAX_WARP_COLUMNS
            )
        return has_registers and self.shared_bytes(config, arch) <= arch.shared_bytes

    def registers(self, config: AttentionConfig) -> float:
        """Per thread: the output accumulators, the scores and the functors' loads."""
        columns, keys = self.warp_columns(config), config.warp_keys
        per_query = columns + keys * (1 + min(self.score_loads(config), 2))
        if config.is_specialized:
            # The previous step's weights, which are still in use, and what masking holds.
            per_query += keys / 2 + 32 * self.is_masked
        if config.loop is AttentionLoop.SPLIT_MMA:
            # The partial accumulators, and the split V fragments in flight.
            per_query += max(min(columns, _PROMOTED_COLUMNS), keys) + columns / 3
        rounding = max(self.head_dim, columns) * keys / 64 if self.fastest_math is Math.TF32 else 0
        return config.warp_queries * per_query / 32 + rounding

    def q_in_registers(self, config: AttentionConfig) -> bool:
        q_registers = config.warp_queries * self.head_dim * self.element_bytes // 128
        limit = (
            _MAX_CONSUMER_REGISTERS[config.query_warps] if config.is_specialized else _MAX_REGISTERS_WITH_Q
        )
        fits = q_registers <= 32 and self.registers(config) + q_registers <= limit
        return fits and self.fastest_math not in (Math.SIMT, Math.SPLIT_TF32)
