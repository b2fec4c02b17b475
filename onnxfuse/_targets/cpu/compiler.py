"""Compiles a session's kernels, with only those microkernels that they call."""

import _ctypes
import ctypes
import functools
import weakref
from collections.abc import Sequence
from typing import NamedTuple

from onnxfuse._targets.cpu.arch import CpuArch
from onnxfuse._targets.cpu.codegen.microkernels import BODY_START, entries_called, microkernel_source, tile_of
from onnxfuse._toolchain import CompileError, Source, load_libraries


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
            return CompiledKernel(library(kernel), tile_of(kernel.headers), list(map(library, own)))
        except CompileError as error:
            return error

    return list(map(compiled, kernels, called))


def split(text: str) -> Source:
    headers, start, rest = text.partition(BODY_START)
    return Source(headers, start + rest)


def _microkernels_of(kernel: Source, arch: CpuArch) -> list[Source]:
    return [_microkernels(arch, tile_of(kernel.headers), x) for x in sorted(entries_called(kernel.body))]


@functools.cache
def _microkernels(arch: CpuArch, tile: int, entry: str) -> Source:
    source = microkernel_source(arch, tile, "table", [entry])
    return Source(f"{source}\n", "const Index table_bytes = sizeof table;\n")
