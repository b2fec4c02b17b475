"""NVRTC, the C compiler, and the on-disk cache of what they build."""

from onnxfuse._toolchain.c_compiler import (
    build_shared_library,
    find_c_compiler,
    load_shared_library,
    predefined_macros,
)
from onnxfuse._toolchain.cache import cache_folder
from onnxfuse._toolchain.errors import CompileError
from onnxfuse._toolchain.interrupts import INTERRUPTS_HEADER, interruptible
from onnxfuse._toolchain.nvrtc import CompiledKernel, compile_cuda, nvrtc_version

__all__ = [
    "INTERRUPTS_HEADER",
    "CompileError",
    "CompiledKernel",
    "build_shared_library",
    "cache_folder",
    "compile_cuda",
    "find_c_compiler",
    "interruptible",
    "load_shared_library",
    "nvrtc_version",
    "predefined_macros",
]
