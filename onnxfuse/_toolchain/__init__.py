"""NVRTC, the C compiler, and the on-disk cache of what they build."""

from onnxfuse._toolchain.c_compiler import (
    build_shared_library,
    find_c_compiler,
    load_shared_library,
    predefined_macros,
)
from onnxfuse._toolchain.cache import cache_folder, cached_binary
from onnxfuse._toolchain.errors import CompileError
from onnxfuse._toolchain.interrupts import INTERRUPTS_HEADER, interruptible
from onnxfuse._toolchain.nvrtc import CompiledKernel, compile_cuda, nvrtc_release, nvrtc_version
from onnxfuse._toolchain.portable import Platform, Unit, link_library, platform_named
from onnxfuse._toolchain.unity import Source, load_libraries

__all__ = [
    "INTERRUPTS_HEADER",
    "CompileError",
    "CompiledKernel",
    "Platform",
    "Source",
    "Unit",
    "build_shared_library",
    "cache_folder",
    "cached_binary",
    "compile_cuda",
    "find_c_compiler",
    "interruptible",
    "link_library",
    "load_libraries",
    "load_shared_library",
    "nvrtc_release",
    "nvrtc_version",
    "platform_named",
    "predefined_macros",
]
