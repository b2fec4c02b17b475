"""Our kernel for a case, as a session would launch it."""

import re
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from benchmarks import internals
from benchmarks.triton.side import Side
from benchmarks.workloads.case import Instance
from onnxfuse._codegen.generator import Schedule
from onnxfuse._targets.cuda.arch import Family
from onnxfuse._targets.cuda.codegen.gemm.operands import OperandTile
from onnxfuse._toolchain import compile_cuda

# Triton's kernels here have one role and one tile to a block. These are counted beside CUTLASS's instead.
_SPECIALIZED = (Family.PERSISTENT_GEMM, Family.SPECIALIZED_ATTENTION)


class LaunchConfig(NamedTuple):
    """What Triton's kernel is to copy from ours."""

    config: Any  # the GEMM's, the attention's or the reduction's
    splits: int
    grid: tuple[int, ...]
    threads: int
    description: str


def our_side(instance: Instance, precision: str, arch: str) -> tuple[Side, LaunchConfig]:
    session = internals.session_without(_SPECIALIZED, instance.model, "emulator", precision, arch)
    (kernel,) = internals.planned_kernels(session, instance.feeds)
    # Triton's tiles are powers of two, so where the default is not, the next candidate is compared.
    schedule = next((x for x in kernel.candidates if getattr(x.config, "tile_n", 1).bit_count() == 1), None)
    (launch,), found = kernel.launches(schedule), []
    internals.run_with_schedule(
        session, instance.feeds, kernel, schedule, lambda run: found.extend(internals.emulator_arguments(run))
    )
    (arguments, output), compiled = found, compile_cuda(launch.kernel.source, arch)
    config, splits = schedule or (kernel.default_config, 1)
    description = kernel.describe(launch)
    side = Side(
        machine=internals.emulator_of(session),
        ptx=compiled.ptx,
        cubin=compiled.cubin_path,
        grid=launch.grid,
        threads=launch.threads,
        shared_bytes=launch.shared_bytes,
        arguments=arguments,
        output=output,
        owner=session,
        unrounded_cubin=_without_rounding(instance, arch, schedule) if "tf32" in description else None,
    )
    return side, LaunchConfig(
        config=config, splits=splits, grid=launch.grid, threads=launch.threads, description=description
    )


def _without_rounding(instance: Instance, arch: str, schedule: Schedule[Any] | None) -> Path:
    """Triton lets the tensor cores truncate."""
    session = internals.session_without(_SPECIALIZED, instance.model, "emulator", "tf32", arch)
    (kernel,) = internals.planned_kernels(session, instance.feeds)
    with mock.patch.object(OperandTile, "is_rounded", True):
        (launch,) = kernel.launches(schedule)
    return compile_cuda(re.sub(r'asm\("cvt\.rna?\.tf32.*', "", launch.kernel.source), arch).cubin_path
