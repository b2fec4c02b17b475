"""The processor's peak: independent FMAs on registers alone, in every thread."""

import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from onnxfuse._targets.cpu.codegen.builder import header
from onnxfuse._targets.cpu.target import CpuTarget
from onnxfuse._toolchain import build_shared_library

CHAINS, STEPS = 12, 4_000_000
LOOP = f"""
f32 multiply_and_add(f32 factor) {{
  vf32 acc[{CHAINS}], a = splat_f32(factor);
  UNROLLED for (int i = 0; i < {CHAINS}; ++i) acc[i] = splat_f32(factor + i);
  for (int step = 0; step < {STEPS}; ++step)
    UNROLLED for (int i = 0; i < {CHAINS}; ++i) acc[i] = multiply_add(a, acc[i], a);
  UNROLLED for (int i = 1; i < {CHAINS}; ++i) acc[0] += acc[i];
  return acc[0][0];
}}
"""


def fma_loop(threads: int) -> tuple[Callable[[], None], int]:
    """A function to time, and its FLOPs."""
    arch = CpuTarget.of_host().arch
    source = "\n".join([*arch.definitions(arch.tiles[0]), header("interface.h"), header("vectors.h"), LOOP])
    loop = ctypes.CDLL(str(build_shared_library({"peak.c": source}, arch.flags))).multiply_and_add
    pool = ThreadPoolExecutor(threads)

    def run() -> None:
        list(pool.map(loop, [ctypes.c_float(0.5)] * threads))

    return run, 2 * arch.lanes * CHAINS * STEPS * threads
