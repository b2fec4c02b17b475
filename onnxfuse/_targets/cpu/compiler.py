"""Compiles a session's kernels, with only those microkernels that they call."""

import _ctypes
import ctypes
import functools
import re
import weakref
from collections.abc import Sequence
from typing import NamedTuple

from onnxfuse._targets.cpu.arch import CpuArch
from onnxfuse._targets.cpu.codegen.builder import header, microkernel_source
from onnxfuse._toolchain import CompileError, Source, load_libraries

_BODY_START = "#define KERNEL_ARGS"


class CompiledKernel(NamedTuple):
    library: ctypes.CDLL
    tile: int
    microkernels: list[ctypes.CDLL]  # each has some entries of that micro-tile's table


def compile_kernels(texts: Sequence[str], arch: CpuArch) -> list[CompiledKernel | CompileError]:
    kernels = list(map(split, texts))
    called = [_microkernels_of(x, arch) for x in kernels]
    sources = list(dict.fromkeys([*kernels, *(x for own in called for x in own)]))
    libraries = dict(zip(sources, load_libraries(sources, arch.flags), strict=True))
    # Each is unloaded with the last plan that launches it, since a process can map only so many libraries.
    for own in (libraries[x] for x in set(kernels)):
        if isinstance(own, ctypes.CDLL):
            weakref.finalize(own, _ctypes.dlclose, own._handle).atexit = False

    def library(source: Source) -> ctypes.CDLL:
        if isinstance(found := libraries[source], CompileError):
            raise found
        return found

    def compiled(kernel: Source, own: list[Source]) -> CompiledKernel | CompileError:
        try:
            return CompiledKernel(library(kernel), _tile_of(kernel), list(map(library, own)))
        except CompileError as error:
            return error

    return list(map(compiled, kernels, called))


def split(text: str) -> Source:
    headers, start, rest = text.partition(_BODY_START)
    return Source(headers, start + rest)


def _tile_of(kernel: Source) -> int:
    return int(kernel.headers.partition("#define MICRO_TILE_ID ")[2].split(maxsplit=1)[0])


def _microkernels_of(kernel: Source, arch: CpuArch) -> list[Source]:
    """As a linker would find them: by the names that the kernel uses."""
    parts = sorted(set(_part_names().findall(kernel.body)))
    return [_microkernels(arch, _tile_of(kernel), part) for part in parts]


@functools.cache
def _part_names() -> re.Pattern[str]:
    (types,) = re.findall(r"enum \{([^}]*)\} GemmType;", header("interface.h"))
    return re.compile(rf"\b({'|'.join(re.findall(r'GEMM_[A-Z0-9_]+', types))}|(?<=->)transpose)\b")


@functools.cache
def _microkernels(arch: CpuArch, tile: int, part: str) -> Source:
    wanted = "GEMM_TYPES" if part == "transpose" else part
    source = microkernel_source(arch, arch.tiles[tile], "table")
    return Source(f"#define ONLY {wanted}\n{source}\n", "const Index table_bytes = sizeof table;\n")
