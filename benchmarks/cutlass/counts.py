"""python -m benchmarks cutlass"""

import importlib.util
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from benchmarks import internals, options, sass
from benchmarks.cutlass import peer
from benchmarks.workloads.attention import Attention
from benchmarks.workloads.case import Case
from benchmarks.workloads.gemm import Fp8Gemm, PlainGemm
from onnxfuse import InferenceSession
from onnxfuse._report.render.wording import aligned
from onnxfuse._toolchain import compile_cuda, nvrtc_version

_ARCH = "sm_90a"
CASES = [
    Case("gemm fp16", PlainGemm(4096, 4096, 4096), "fp16"),
    Case("gemm tf32", PlainGemm(4096, 4096, 4096), "tf32"),
    Case("gemm fp8", Fp8Gemm(4096, 4096, 4096), "tf32"),
    Case("attention head 128 fp16", Attention(2, 16, 4096, 128), "fp16"),
    Case("attention head 64 fp16", Attention(2, 16, 4096, 64), "fp16"),
    Case("attention head 64 length 3072 fp16", Attention(2, 16, 3072, 64), "fp16"),  # three consumers
    Case("attention head 256 fp16", Attention(2, 16, 4096, 256), "fp16"),
    Case("attention head 128 causal fp16", Attention(2, 16, 4096, 128, is_causal=True), "fp16"),
]


@dataclass
class Count:
    """One trip of a consumer's main loop."""

    kernel: str
    instructions: int
    tensor_core_instructions: int
    multiply_adds: int
    spill_bytes: int


@dataclass
class Comparison:
    case: str
    ours: Count
    cutlass: Count

    @property
    def ratio(self) -> float:
        """For equal multiply-adds, so that narrower tensor-core instructions gain nothing."""
        ours, theirs = self.ours, self.cutlass
        return ours.instructions * theirs.multiply_adds / (theirs.instructions * ours.multiply_adds)


def count(kernel: str, cubin: Path, show_sass: bool = False) -> Count:
    loop = sass.main_loop(sass.disassemble(cubin), sass.multiply_adds)
    if show_sass:
        print(kernel, *(f"{x.address:7} {x.guard:>5} {x.opcode} {x.operands}" for x in loop.body), sep="\n")
    return Count(
        kernel=kernel,
        instructions=loop.instructions,
        tensor_core_instructions=sum(bool(sass.multiply_adds(x.opcode)) for x in loop.body),
        multiply_adds=loop.work,
        spill_bytes=sass.resources(cubin)[1],
    )


def our_kernel(case: Case) -> tuple[str, Path, peer.Peer]:
    """The description and the cubin of the kernel that an H100 gets, and CUTLASS's for the same tile."""
    instance = case.instance()
    session = InferenceSession(instance.model, "emulator", case.precision, arch=_ARCH)
    (kernel,) = internals.planned_kernels(session, instance.feeds)
    (launch,) = kernel.launches()
    cubin = compile_cuda(launch.kernel.source, _ARCH).cubin_path
    return kernel.describe(launch), cubin, _peer(case, kernel.candidates[0].config)


def _peer(case: Case, config: Any) -> peer.Peer:
    workload = case.workload
    if isinstance(workload, Attention):
        consumers = config.query_warps // 4
        return peer.attention(config.queries, config.keys, workload.head_dim, consumers, workload.is_causal)
    element = "fp8" if isinstance(workload, Fp8Gemm) else case.arithmetic
    return peer.gemm(element, config.tile_m, config.tile_n, config.cluster, is_cooperative=config.warps_m > 4)


def table(comparisons: list[Comparison]) -> str:
    rows = [["case", "side", "SASS", "wgmma", "SASS per wgmma", "spills", "ratio", "kernel"]]
    for x in comparisons:
        for name, side, ratio in (("ours", x.ours, f"{x.ratio:.2f}"), ("CUTLASS", x.cutlass, "")):
            figures = (side.instructions, side.tensor_core_instructions)
            each = f"{side.instructions / side.tensor_core_instructions:.2f}"
            rows.append([x.case, name, *map(str, figures), each, str(side.spill_bytes), ratio, side.kernel])
    return "\n".join(aligned(rows))


@click.command(short_help="Count our Hopper main loops' instructions beside CUTLASS's.")
@click.option("--sass", "show_sass", is_flag=True, help="Print the instructions that were counted.")
@options.ONLY
@options.JSON
def cutlass(show_sass: bool, only: tuple[str, ...], json_file: Path | None) -> None:
    """Count SASS instructions per tensor-core instruction in our Hopper main loops and in CUTLASS's.

    It needs nvcc and the packages nvidia-cutlass and triton, but no GPU, and times nothing. Each of CUTLASS's
    kernels takes about a minute to build, once. The status is 1 if one of our loops is the longer.
    """
    cases = options.selected(CASES, only)
    if not (shutil.which("nvcc") and all(map(importlib.util.find_spec, ("cutlass_library", "triton")))):
        raise click.UsageError(f"This needs nvcc on the PATH, and `pip install {peer.PACKAGE} triton`.")
    comparisons = []
    for case in cases:
        description, cubin, theirs = our_kernel(case)
        ours = count(description, cubin, show_sass)
        comparisons.append(
            Comparison(
                case=case.name, ours=ours, cutlass=count(theirs.description, theirs.cubin(), show_sass)
            )
        )
    options.write_json(json_file, comparisons)
    print(f"{peer.versions()}; ours by NVRTC {'.'.join(map(str, nvrtc_version()))}\n{table(comparisons)}")
    missed = [
        f"missed: {x.case} has {x.ratio:.3f} times the instructions" for x in comparisons if x.ratio > 1
    ]
    print(*missed, sep="\n")
    sys.exit(int(bool(missed)))
