"""Which compiler a kernel's source goes to."""

import ctypes
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from onnxfuse._targets.cpu.arch import CpuArch
from onnxfuse._targets.cpu.runtime.cores import thread_count
from onnxfuse._targets.generate import Hardware
from onnxfuse._toolchain import CompiledKernel, CompileError, compile_cuda, load_shared_library

_MOST_COMPILERS = 16


def compile_for(hardware: Hardware, source: str) -> CompiledKernel | ctypes.CDLL:
    if isinstance(hardware, CpuArch):
        return load_shared_library({"kernel.c": source}, hardware.flags)
    return compile_cuda(source, hardware.arch)


def compile_all(
    hardware: Hardware, sources: Mapping[str, str]
) -> dict[str, CompiledKernel | ctypes.CDLL | CompileError]:
    def attempt(source: str) -> CompiledKernel | ctypes.CDLL | CompileError:
        try:
            return compile_for(hardware, source)
        except CompileError as error:
            return error

    with ThreadPoolExecutor(min(thread_count(None), _MOST_COMPILERS)) as pool:
        try:
            results = pool.map(attempt, sources.values())
        except RuntimeError:  # once the main thread has returned, a pool takes no work
            results = map(attempt, sources.values())
        return dict(zip(sources, results, strict=True))
