"""The estimate of an attention kernel's time. Nothing in it was fitted to our own kernels."""

from onnxfuse._plan_ir.host_expr import ceil_div
from onnxfuse._targets.cuda import cost_model
from onnxfuse._targets.cuda.arch import GpuArch
from onnxfuse._targets.cuda.arithmetic import Math
from onnxfuse._targets.cuda.codegen.attention.problem import AttentionConfig, AttentionLoop, AttentionProblem

_SOFTMAX_INSTRUCTIONS, _TILE_NANOSECONDS, _STEP_NANOSECONDS = 7, 1500, 400  # per score; per tile; per step
# The shares of the peak at which this estimate meets FlashAttention-3's ablation (Shah et al., 2024,
# table 2). At head size 128 that reached 661 TFLOP/s, and 570 without warp specialization.
_WGMMA_SHARES = {AttentionLoop.SPECIALIZED: 0.97, AttentionLoop.WGMMA: 0.86}


def estimated_nanoseconds(
    problem: AttentionProblem, arch: GpuArch, keys: int, config: AttentionConfig, splits: int
) -> float:
    """A step takes its GEMMs' time plus its softmax's, and only other blocks hide its latency."""
    scores, warps = config.queries * config.keys, config.threads // 32
    flops = 2 * scores * (problem.head_dim * config.column_warps + problem.columns(config))
    math = config.math(problem.fastest_math)
    share = _WGMMA_SHARES.get(config.loop, 0.63 if math is Math.SIMT else arch.mma_share)
    busy = flops / (share * cost_model.peak_flops_per_nanosecond(arch, math))
    if math is Math.SPLIT_TF32:
        elements = flops / 2 * (1 / config.warp_queries + 1 / config.warp_keys)
        splitting = cost_model.issue_nanoseconds(arch, cost_model.SPLITTING_INSTRUCTIONS * elements)
        busy = cost_model.overlapped(busy, splitting)
    busy += cost_model.issue_nanoseconds(
        arch, scores * (_SOFTMAX_INSTRUCTIONS + 2 * problem.score_loads(config))
    )
    busy *= arch.multiprocessors * max(4 / warps, 1)
    blocks = ceil_div(problem.tiles(config) * splits, arch.multiprocessors)
    registers = min(96 + int(problem.registers(config)), 255)
    resident = arch.resident_blocks(config.threads, registers, problem.shared_bytes(config, arch))
    waves = blocks if config.is_specialized else ceil_div(blocks, resident)
    steps = ceil_div(ceil_div(keys, config.keys), splits)
    working = steps * cost_model.overlapped(blocks * busy, waves * _STEP_NANOSECONDS)
    return working + (waves + (splits > 1)) * _TILE_NANOSECONDS
