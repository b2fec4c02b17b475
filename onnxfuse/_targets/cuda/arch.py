"""The GPU models and architectures that kernels are configured for."""

import enum
import os
from dataclasses import dataclass, replace

from onnxfuse._support.errors import InputError
from onnxfuse._support.locks import cached_property


class Family(enum.StrEnum):
    """Kernels that need Hopper's instructions. The model always runs without them too."""

    WGMMA = "wgmma"  # the single-role GEMM and attention; each family below but the last needs it
    PERSISTENT_GEMM = "persistent_gemm"
    CLUSTER_MULTICAST = "cluster_multicast"
    SPECIALIZED_ATTENTION = "specialized_attention"
    IM2COL = "im2col"
    DEPENDENT_LAUNCH = "dependent_launch"


def switched_off() -> frozenset[Family]:
    """The families that the user has ruled out."""
    names = os.environ.get("ONNXFUSE_DISTRUST", "").replace(",", " ").split()
    if unknown := [x for x in names if x not in ("all", *Family)]:
        raise InputError(
            f"ONNXFUSE_DISTRUST takes all, or any of {', '.join(Family)}, but not {unknown[0]!r}"
        )
    return frozenset(Family if "all" in names else map(Family, names))


@dataclass(frozen=True)
class GpuArch:
    """One GPU model. Rates are the dense peaks of NVIDIA's data sheets."""

    name: str
    arch: str
    multiprocessors: int
    shared_bytes: int  # the limit per block
    most_warps: int  # resident per SM
    gigahertz: float
    half_teraflops: float  # tensor cores, with float32 accumulators
    mma_share: float  # the fraction of that peak that a good mma.sync mainloop reaches
    float_teraflops: float
    gigabytes_per_second: float
    distrusted: frozenset[Family] = frozenset()  # those that have not passed their check on this machine

    @cached_property
    def capability(self) -> int:
        return int(self.arch.removeprefix("sm_").removesuffix("a"))

    @property
    def is_turing(self) -> bool:
        """Turing has no cp.async, and its tensor cores take neither tf32 nor bfloat16."""
        return self.capability < 80

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89

    @property
    def has_wgmma(self) -> bool:
        return self.arch == "sm_90a" and Family.WGMMA not in self.distrusted

    def allows(self, family: Family) -> bool:
        if family is Family.DEPENDENT_LAUNCH:
            is_able = self.capability >= 90
        else:
            is_able = (
                self.allows(Family.PERSISTENT_GEMM) if family is Family.CLUSTER_MULTICAST else self.has_wgmma
            )
        return is_able and family not in self.distrusted

    def resident_blocks(self, threads: int, registers: int, shared_bytes: int) -> int:
        """Occupancy: the blocks that fit on one SM, given the registers per thread."""
        reserved = 0 if self.is_turing else 1024
        warps, warp_registers = -(-threads // 32), -(-registers // 8) * 256
        return min(
            (self.shared_bytes + reserved) // max(shared_bytes + reserved, 1),
            4 * (16384 // warp_registers) // warps,
            self.most_warps // warps,
            32 if self.most_warps == 64 else 16,
        )


_KIB = 1024
# An architecture named without a GPU takes the rates of its first entry.
GPUS = {
    gpu.name: gpu
    for gpu in (
        GpuArch("T4", "sm_75", 40, 64 * _KIB, 32, 1.59, 65, 0.6, 8.1, 320),
        GpuArch("A100", "sm_80", 108, 163 * _KIB, 64, 1.41, 312, 0.9, 19.5, 2039),
        GpuArch("A10", "sm_86", 72, 99 * _KIB, 48, 1.70, 125, 0.9, 31.2, 600),
        GpuArch("L4", "sm_89", 58, 99 * _KIB, 48, 2.04, 121, 0.9, 30.3, 300),
        GpuArch("H100", "sm_90", 132, 227 * _KIB, 64, 1.98, 989, 0.69, 67, 3350),
        GpuArch("H200", "sm_90", 132, 227 * _KIB, 64, 1.98, 989, 0.69, 67, 4800),
        GpuArch("B200", "sm_100", 148, 227 * _KIB, 64, 1.97, 2250, 0.33, 75, 8000),
        GpuArch("RTX 5090", "sm_120", 170, 99 * _KIB, 48, 2.41, 210, 0.9, 105, 1792),
    )
}
ARCHITECTURES = ("sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_90a", "sm_100", "sm_120")
DEFAULT_ARCH = "sm_80"


def arch_named(arch: str) -> GpuArch:
    if arch not in ARCHITECTURES:
        raise InputError(f"unknown architecture {arch!r}: choose one of {', '.join(ARCHITECTURES)}")
    return replace(next(gpu for gpu in GPUS.values() if gpu.arch == arch.removesuffix("a")), arch=arch)


def arch_of_device(name: str, arch: str, multiprocessors: int, shared_bytes: int) -> GpuArch:
    """A real device, with per-SM rates from its GPU's entry or else the nearest architecture's."""
    capability = int(arch.removeprefix("sm_").removesuffix("a"))
    nearest = max(gpu.capability for gpu in GPUS.values() if gpu.capability <= capability)
    alike = [gpu for gpu in GPUS.values() if gpu.capability == nearest]
    like = next((gpu for gpu in alike if gpu.name in name), alike[0])
    share = multiprocessors / like.multiprocessors
    return replace(
        like,
        name=name,
        arch=arch,
        multiprocessors=multiprocessors,
        shared_bytes=shared_bytes,
        half_teraflops=like.half_teraflops * share,
        float_teraflops=like.float_teraflops * share,
    )
