"""Compile CUDA source with NVRTC, which needs neither a GPU nor a driver."""

import contextlib
import functools
import importlib.metadata
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxfuse._support.errors import ExhaustedError, UnavailableError
from onnxfuse._support.extras import cuda_advice
from onnxfuse._toolchain.cache import Details, cached_binary
from onnxfuse._toolchain.errors import CompileError, first_complaint

# With contraction off, the source alone decides where a product is rounded, so the PTX and the cubin agree.
_OPTIONS = ("-std=c++17", "--fmad=false", "--ftz=false", "--ptxas-options=-v")

# Beside a driver NVRTC keeps a cache of its own, and a hit there skips ptxas and its report.
_NO_CACHE = "--no-cache"


@dataclass(frozen=True)
class CompiledKernel:
    """The PTX and the cubin of one compilation, and what ptxas says each thread needs."""

    ptx: str
    cubin: bytes
    cubin_path: Path  # for tools; the cache may evict it
    registers: int
    spill_bytes: int
    stack_bytes: int


def compile_cuda(source: str, arch: str) -> CompiledKernel:
    """Compile self-contained source with one `extern "C"` kernel for an architecture like "sm_80"."""
    if not re.fullmatch(r"sm_\d+[af]?", arch):
        raise CompileError(f"{arch!r} is not a GPU architecture such as sm_80")
    options = [f"-arch={arch}", *_OPTIONS]
    key = [source, options, *nvrtc_release()]
    path, cubin, details = cached_binary("cuda", key, lambda: _compile(source, options))
    return CompiledKernel(cubin=cubin, cubin_path=path, **details)


def nvrtc_version() -> tuple[int, int]:
    _, major, minor = _nvrtc().nvrtcVersion()
    return major, minor


def nvrtc_release() -> tuple[tuple[int, int], list[str]]:
    """What tells one NVRTC from another, for a cache's key."""
    return nvrtc_version(), _wheel_versions()


@functools.cache
def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()  # The library itself is loaded by the first call.
    except (ImportError, OSError, RuntimeError) as error:
        raise UnavailableError(f"NVRTC is not installed: {cuda_advice()}") from error
    return nvrtc


@functools.cache
def _wheel_versions() -> list[str]:
    """NVRTC does not report its patch level; the wheel that brought it does."""
    versions = []
    for wheel in ("nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(importlib.metadata.version(wheel))
    return versions


def _compile(source: str, options: list[str]) -> tuple[bytes, Details]:
    try:
        cubin, ptx, log = _run_nvrtc(source, [*options, _NO_CACHE])
    except CompileError as error:
        if _NO_CACHE not in error.log:
            raise
        cubin, ptx, log = _run_nvrtc(source, options)  # A release from before that cache.
    registers = _figures(r"Used (\d+) registers", log)
    if not registers:
        raise CompileError("NVRTC compiled no kernel: the source has no __global__ function", log)
    return cubin, {
        "ptx": ptx,
        "registers": max(registers),
        "spill_bytes": sum(_figures(r"(\d+) bytes spill stores", log)),
        "stack_bytes": max(_figures(r"(\d+) bytes (?:stack frame|cumulative stack size)", log), default=0),
    }


def _figures(pattern: str, log: str) -> list[int]:
    return [int(figure) for figure in re.findall(pattern, log)]


def _run_nvrtc(source: str, options: list[str]) -> tuple[bytes, str, str]:
    nvrtc = _nvrtc()
    (program,) = _succeeded(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))

    def fetch(get_size: Any, get_content: Any) -> bytes:
        (size,) = _succeeded(get_size(program))
        content = bytearray(size)
        _succeeded(get_content(program, content))
        return bytes(content)

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        log = _text(fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog))
        if status == nvrtc.nvrtcResult.NVRTC_ERROR_OUT_OF_MEMORY:
            raise ExhaustedError("NVRTC ran out of memory")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise CompileError(f"NVRTC failed: {first_complaint(log or status.name)}", log)
        cubin = fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
        return cubin, _text(fetch(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _succeeded(returned: tuple[Any, ...]) -> tuple[Any, ...]:
    if int(returned[0]) != 0:
        raise CompileError(f"NVRTC failed: {returned[0].name}")
    return returned[1:]


def _text(content: bytes) -> str:
    return content.rstrip(b"\0").decode(errors="replace")
