"""The cuda device's part in a built library: each architecture's cubins and PTX, and their launcher."""

import itertools
import json
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from importlib import resources

from onnxfuse._plan_ir.launches import KernelSource
from onnxfuse._support.cores import thread_count
from onnxfuse._support.errors import UnavailableError
from onnxfuse._targets.cuda.arch import Family, GpuArch, arch_named
from onnxfuse._targets.cuda.first_use.verdicts import checked_gpu
from onnxfuse._targets.cuda.runtime import device, driver, tensor_maps
from onnxfuse._targets.cuda.target import CudaTarget
from onnxfuse._toolchain import CompiledKernel, Unit, nvrtc_version

# Every GPU from Ampere on can run one of them. sm_86 has the least shared memory, which its PTX needs too.
_DEFAULT_ARCHS = ("sm_80", "sm_86", "sm_90")
_MOST_COMPILERS, _KERNELS_PER_UNIT = 16, 16
_RUNTIME = ("driver.c", "gpu.c", "workspaces.c", "launch.c", "library.c")
_IMAGE_TYPE = """\
typedef struct {
  const char *name, *cubin, *ptx;
  int index_bits, is_dependent;
} KernelImage;"""
_TARGET_TYPE = """\
typedef struct {
  int capability, is_exact;  // an exact target has instructions that later GPUs lack, and so no PTX
  int shared_bytes;          // that its schedules may use
  int kernel_count;
  const KernelImage* const* kernels;
} CudaTarget;"""


def gpus_to_build_for(archs: Sequence[str], checker: str | None) -> list[GpuArch]:
    """By default this machine's GPU, or else `_DEFAULT_ARCHS`. The latest architecture comes first.

    A library has no first-use check, so it gets only the families that have passed on this machine's GPU.
    """
    named = [arch_named(x) for x in archs]
    nvrtc_version()  # names the missing extra before any planning
    try:
        local = device.local_gpu()
    except UnavailableError:
        local, named = None, named or list(map(arch_named, _DEFAULT_ARCHS))

    def trusted(gpu: GpuArch) -> GpuArch:
        is_local = local and local.capability == gpu.capability
        gpu = checked_gpu(gpu.arch, checker) if is_local else replace(gpu, distrusted=frozenset(Family))
        if not _is_exact(gpu) or gpu.has_wgmma:
            return gpu
        logging.getLogger("onnxfuse").warning(
            "%s is built as sm_%d, since its own kernels have not passed their check on this machine",
            *(gpu.arch, gpu.capability),
        )
        return replace(gpu, arch=f"sm_{gpu.capability}")

    found = {x.arch: x for x in map(trusted, named or filter(None, [local]))}
    return sorted(found.values(), key=lambda x: (x.capability, _is_exact(x)), reverse=True)


@dataclass(frozen=True)
class CudaLibrary:
    gpus: Sequence[GpuArch]  # the latest architecture first
    progress: Callable[[str], None]

    # An If waits for the GPU, and makes ONNX Runtime refuse to capture a graph.
    branches_freely = False

    @property
    def targets(self) -> list[CudaTarget]:
        return list(map(CudaTarget, self.gpus))

    def units(self, kernels: Sequence[Sequence[KernelSource]]) -> list[Unit]:
        images = self._images(
            [(x, kernel) for x, own in zip(self.targets, kernels, strict=True) for kernel in own]
        )
        groups = (images[x : x + _KERNELS_PER_UNIT] for x in range(0, len(images), _KERNELS_PER_UNIT))
        declarations, rows = list[str](), list[str]()
        for gpu, own in zip(self.gpus, kernels, strict=True):
            symbols = [_symbol(gpu, x) for x in own]
            declarations += (f"extern const KernelImage {x};" for x in symbols)
            table = f"(const KernelImage* const[]){{{''.join(f'&{x}, ' for x in symbols)}0}}"
            rows.append(
                f"  {{{gpu.capability}, {_is_exact(gpu):d}, {gpu.shared_bytes}, {len(own)}, {table}}},"
            )
        runtime = resources.files(__package__).joinpath("runtime")
        source = [
            "#include <stdlib.h>",
            "#include <string.h>",
            '#include "library.h"',
            *(f"#define {name} {value}" for name, value in self._constants().items()),
            _IMAGE_TYPE,
            _TARGET_TYPE,
            *declarations,
            "static const CudaTarget TARGETS[] = {",
            *rows,
            "};",
            *(runtime.joinpath(x).read_text(encoding="utf-8") for x in _RUNTIME),
        ]
        return [*(Unit("\n".join([_IMAGE_TYPE, *x])) for x in groups), Unit("\n".join(source))]

    def _constants(self) -> dict[str, int | str]:
        major, minor = nvrtc_version()
        return {
            "NVRTC_VERSION": 1000 * major + 10 * minor,
            "TARGET_NAMES": json.dumps(", ".join(x.arch for x in reversed(self.gpus))),
            "OLDEST_CAPABILITY": device.OLDEST_CAPABILITY,
            "POINTER_ALIGNMENT": device.POINTER_ALIGNMENT,
            "PROGRAMMATIC_EDGES_SINCE": driver.PROGRAMMATIC_EDGES_SINCE,
            "LAST_FAULTY_DRIVER": tensor_maps.LAST_FAULTY_DRIVER,
            "SMALL_TENSOR_BYTES": tensor_maps.SMALL_TENSOR_BYTES,
            "FAULTY_BIT": tensor_maps.FAULTY_BIT,
        }

    def _images(self, kernels: Sequence[tuple[CudaTarget, KernelSource]]) -> list[str]:
        done = itertools.count(1)

        def compile_kernel(target: CudaTarget, kernel: KernelSource) -> str:
            compiled = target.compile(kernel.source)
            self.progress(f"Compiled {next(done)} of {len(kernels)} kernels")
            return _image(target.arch, kernel, compiled)

        pool = ThreadPoolExecutor(min(thread_count(None), _MOST_COMPILERS))
        try:
            return list(pool.map(lambda x: compile_kernel(*x), kernels))
        finally:
            pool.shutdown(cancel_futures=True)


def _is_exact(gpu: GpuArch) -> bool:
    return gpu.arch.endswith("a")


def _symbol(gpu: GpuArch, kernel: KernelSource) -> str:
    return f"{kernel.name}_{gpu.arch}"


def _image(gpu: GpuArch, kernel: KernelSource, compiled: CompiledKernel) -> str:
    """The definition of a `KernelImage`. PTX is ASCII, for which JSON's strings are C's too."""
    symbol, cubin = _symbol(gpu, kernel), "\\x" + compiled.cubin.hex(" ").replace(" ", "\\x")
    ptx = "0" if _is_exact(gpu) else json.dumps(compiled.ptx)
    return (
        f'static _Alignas(16) const char {symbol}_cubin[] = "{cubin}";\n'
        f'const KernelImage {symbol} = {{"{kernel.name}", {symbol}_cubin, {ptx}, '
        f"{kernel.index_bits}, {device.waits_for_its_predecessor(compiled):d}}};"
    )
