"""Builds CUTLASS's kernels with nvcc, from the sources in NVIDIA's nvidia-cutlass package."""

import importlib.metadata
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from onnxfuse._toolchain.cache import cached_binary

PACKAGE = "nvidia-cutlass"
_INCLUDES = ("include", "tools/util/include", "examples/88_hopper_fmha")
# Those of CUTLASS's own release build.
_FLAGS = (
    "-std=c++17",
    "-O3",
    "-DNDEBUG",
    "--expt-relaxed-constexpr",
    "-gencode=arch=compute_90a,code=sm_90a",
)
# CUTLASS's element type, and the elements in a k-tile of 128 bytes.
_ELEMENTS = {"fp16": ("half_t", 64), "tf32": ("tfloat32_t", 32), "fp8": ("float_e4m3_t", 128)}


class Peer(NamedTuple):
    """One instantiation."""

    description: str
    source: str  # a file beside this one
    macros: dict[str, int | str]
    flags: tuple[str, ...] = ()

    def cubin(self) -> Path:
        """A build takes about a minute, so it is kept in the kernel cache."""
        source = Path(__file__).with_name(self.source)
        flags = [*_FLAGS, *self.flags, *(f"-D{name}={value}" for name, value in self.macros.items())]
        key = [source.read_text(), flags, versions()]
        return cached_binary("cuda", key, lambda: (_build(source, flags), {})).path


def gemm(element: str, tile_m: int, tile_n: int, cluster: int, is_cooperative: bool) -> Peer:
    """Two consumers share a tile in the cooperative kernel, and each has its own in the ping-pong one."""
    name, tile_k = _ELEMENTS[element]
    schedule = "Cooperative" if is_cooperative else "Pingpong"
    return Peer(
        description=f"{tile_m}x{tile_n}x{tile_k} {schedule.lower()}, cluster of {cluster}",
        source="gemm.cu",
        macros={
            "ELEMENT": name,
            "TILE_M": tile_m,
            "TILE_N": tile_n,
            "TILE_K": tile_k,
            "CLUSTER": cluster,
            "SCHEDULE": f"KernelTmaWarpSpecialized{schedule}",
            "EPILOGUE": "TmaWarpSpecialized" + "Cooperative" * is_cooperative,
        },
    )


def attention(queries: int, keys: int, head_dim: int, consumers: int, is_causal: bool) -> Peer:
    return Peer(
        description=f"{queries}x{keys}x{head_dim}, {consumers} consumers",
        source="attention.cu",
        macros={
            "QUERIES": queries,
            "KEYS": keys,
            "HEAD": head_dim,
            "CONSUMERS": consumers,
            "MASK": "CausalFusion" if is_causal else "DefaultFusion",
        },
        flags=("--use_fast_math",),  # as the example is built
    )


def versions() -> str:
    compiler = subprocess.check_output(["nvcc", "--version"], text=True).partition(", V")[2].split()[0]
    return f"CUTLASS {importlib.metadata.version(PACKAGE)}, nvcc {compiler}"


def _build(source: Path, flags: list[str]) -> bytes:
    root = importlib.metadata.distribution(PACKAGE).locate_file("cutlass_library/source")
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder) / "kernel.cubin"
        includes = [f"-I{root}/{x}" for x in _INCLUDES]
        subprocess.run(["nvcc", "-cubin", *flags, *includes, source, "-o", cubin], check=True)
        return cubin.read_bytes()
