"""The processor's peak: independent multiply-adds on registers alone, in every thread."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

from onnxfuse._targets.cpu.codegen.builder import header
from onnxfuse._targets.cpu.runtime.device import CpuDevice
from onnxfuse._toolchain import build_shared_library

CHAINS, STEPS = 12, 4_000_000
LOOP = f"""
f32 multiply_and_add(f32 factor) {{
  vf32 sums[{CHAINS}], a = splat_f32(factor);
  UNROLLED for (int i = 0; i < {CHAINS}; ++i) sums[i] = splat_f32(factor + i);
  for (int step = 0; step < {STEPS}; ++step)
    UNROLLED for (int i = 0; i < {CHAINS}; ++i) sums[i] = multiply_add(a, sums[i], a);
  UNROLLED for (int i = 1; i < {CHAINS}; ++i) sums[0] += sums[i];
  return sums[0][0];
}}
"""


def arithmetic_alone(threads):
    """A function to time, and the operations that it does."""
    processor = CpuDevice(threads).target
    source = "\n".join(
        [*processor.definitions(processor.tiles[0]), header("interface.h"), header("vectors.h"), LOOP]
    )
    loop = ctypes.CDLL(str(build_shared_library({"peak.c": source}, processor.flags))).multiply_and_add
    pool = ThreadPoolExecutor(threads)

    def run():
        list(pool.map(loop, [ctypes.c_float(0.5)] * threads))

    return run, 2 * processor.lanes * CHAINS * STEPS * threads
