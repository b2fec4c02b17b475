"""The machine's peaks, in every thread: independent FMAs on registers alone, and reads of memory."""

import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from onnxfuse._targets.cpu.codegen.builder import header
from onnxfuse._targets.cpu.target import CpuTarget
from onnxfuse._toolchain import build_shared_library

CHAINS, STEPS = 12, 4_000_000
STREAMS = 4  # one does not fill a core's bandwidth
LOOP = f"""
f32 multiply_and_add(f32 factor) {{
  vf32 acc[{CHAINS}], a = splat_f32(factor);
  UNROLLED for (int i = 0; i < {CHAINS}; ++i) acc[i] = splat_f32(factor + i);
  for (int step = 0; step < {STEPS}; ++step)
    UNROLLED for (int i = 0; i < {CHAINS}; ++i) acc[i] = multiply_add(a, acc[i], a);
  UNROLLED for (int i = 1; i < {CHAINS}; ++i) acc[0] += acc[i];
  return acc[0][0];
}}

f32 read_memory(const f32* from, Index count) {{
  vf32 acc[{STREAMS}] = {{0}};
  for (Index at = 0; at < count / {STREAMS}; at += LANES)
    UNROLLED for (int i = 0; i < {STREAMS}; ++i) acc[i] += load_f32(from + i * count / {STREAMS} + at, LANES);
  UNROLLED for (int i = 1; i < {STREAMS}; ++i) acc[0] += acc[i];
  return acc[0][0];
}}
"""


def _library() -> ctypes.CDLL:
    arch = CpuTarget.of_host().arch
    source = "\n".join([*arch.definitions(arch.tiles[0]), header("interface.h"), header("vectors.h"), LOOP])
    return ctypes.CDLL(str(build_shared_library({"peak.c": source}, arch.flags)))


def fma_loop(threads: int) -> tuple[Callable[[], None], int]:
    """A function to time, and its FLOPs."""
    loop, pool = _library().multiply_and_add, ThreadPoolExecutor(threads)

    def run() -> None:
        list(pool.map(loop, [ctypes.c_float(0.5)] * threads))

    return run, 2 * CpuTarget.of_host().arch.lanes * CHAINS * STEPS * threads


def read_loop(threads: int, megabytes: int) -> tuple[Callable[[], None], int]:
    """A function to time, and the bytes that it reads."""
    loop, pool = _library().read_memory, ThreadPoolExecutor(threads)
    parts = np.ones((threads, -(-megabytes // threads) * 2**18), np.float32)

    def run() -> None:
        list(pool.map(lambda x: loop(ctypes.c_void_p(x.ctypes.data), ctypes.c_int64(x.size)), parts))

    return run, parts.nbytes
