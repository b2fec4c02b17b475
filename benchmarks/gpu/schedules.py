"""python -m benchmarks schedules"""

import dataclasses
import multiprocessing
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import numpy as np

from benchmarks import options
from benchmarks.workloads.attention import Attention
from benchmarks.workloads.case import Case
from benchmarks.workloads.convolution import Convolution
from benchmarks.workloads.gemm import GeluGemm
from benchmarks.workloads.reference import relative_error
from onnxfuse import InferenceSession
from onnxfuse._target_api.device import Span
from onnxfuse._toolchain import compile_cuda

_LAUNCHES, _REPLAYS = 4, 3
_POOL_BYTES = 2**29
# Size, input channels, output channels, kernel, stride.
_CONVOLUTIONS = [
    (224, 3, 64, 7, 2),
    (56, 64, 64, 3, 1),
    (56, 64, 256, 1, 1),
    (56, 256, 64, 1, 1),
    (28, 128, 128, 3, 1),
    (28, 128, 512, 1, 1),
    (28, 512, 128, 1, 1),
    (14, 256, 256, 3, 1),
    (14, 256, 1024, 1, 1),
    (14, 1024, 256, 1, 1),
    (7, 512, 512, 3, 1),
    (7, 512, 2048, 1, 1),
    (7, 2048, 512, 1, 1),
]
_WEIGHTS = [(384, 384), (768, 768), (3072, 768), (768, 3072)]


def all_cases() -> Iterator[Case]:
    workloads: list[Any] = [Convolution(batch, *layer) for layer in _CONVOLUTIONS for batch in (1, 32)]
    workloads += [GeluGemm(m, *weight) for weight in _WEIGHTS for m in (1, 128, 512, 4096)]
    workloads += [GeluGemm(4096, 4096, 4096), GeluGemm(64, 128, 32768)]
    workloads += [Attention(batch, 12, 128, head, True) for batch in (1, 32) for head in (32, 64)]
    workloads += [Attention(batch, 16, 1024, head) for batch in (1, 4) for head in (64, 128)]
    for workload in workloads:
        few = getattr(workload, "m", 0) in (128, 4096) or getattr(workload, "length", 0) == 128
        for arithmetic in ("tf32", "fp16", "fp32")[: 3 if few else 2]:
            yield Case(f"{workload} {arithmetic}", workload, arithmetic)


def compile_all(case: Case, arch: str) -> None:
    """Fills the kernel cache, in a process that never touches the GPU."""
    instance = case.instance()
    session = InferenceSession(instance.model, "emulator", case.precision, arch=arch)
    stage, sizes = session._engine.first_stage(session._inputs.checked(instance.feeds))
    (generator,) = (step.twins.generator for step in stage.steps)
    for source in {
        call.code.source for x in generator.candidates(sizes) for call in generator.calls(sizes, x)
    }:
        compile_cuda(source, arch)


def time_all(case: Case, arch: str, pools: dict[np.dtype, Any]) -> Iterator[dict[str, Any]]:
    instance = case.instance()
    session, pool = (
        InferenceSession(instance.model, "cuda", case.precision, arch=arch),
        pools[case.float_type],
    )
    (expected,) = session.run(None, instance.feeds)
    with session._after_a_run(instance.feeds) as (executor, ((stage, sizes, _, values),)):
        (twins,) = (step.twins for step in stage.steps)
        for rank, choice in enumerate(twins.generator.candidates(sizes)):
            prepared = executor.place(stage.plan(sizes, {twins: choice}))
            executor.spoil_arena()
            (found,) = executor.run(prepared, values, to_host=True).values()
            (call,), (command,) = prepared.plan.calls, prepared.placed.commands
            weights = {memory.address for memory in executor._weights.values()}
            commands = [_reading_from(pool, command, weights, turn) for turn in range(_LAUNCHES)]
            compiled, batch = (
                compile_cuda(call.code.source, arch),
                executor.device.batch(commands, prepared.plan),
            )
            yield {
                "case": case.name,
                "settings": choice.settings(),
                "is_default": rank == 0,
                "agrees": relative_error([found], [expected]) < case.tolerance,
                "registers": compiled.registers,
                "spill_bytes": compiled.spill_bytes,
                "microseconds": _microseconds(executor.device, batch, pool) / _LAUNCHES,
            }


def _reading_from(pool: Any, command: Any, weights: set[int], turn: int) -> Any:
    """The same launch on weights that no other launch has brought into the cache."""
    moved = Span(pool.data.ptr + turn * _POOL_BYTES // (2 * _LAUNCHES), 0)
    return dataclasses.replace(
        command, buffers=tuple(moved if x.address in weights else x for x in command.buffers)
    )


def _microseconds(device: Any, batch: Any, pool: Any) -> float:
    cuda = device.cupy.cuda
    batch.run()
    batch.run()
    events = [(cuda.Event(), cuda.Event()) for _ in range(_REPLAYS)]
    for start, end in events:
        with device.stream:
            pool[-pool.size // 4 :].view(np.int32).max()  # pushes the weights out of L2
        start.record(device.stream)
        batch.run()
        end.record(device.stream)
    device.synchronize()
    return 1000 * statistics.median(cuda.get_elapsed_time(*pair) for pair in events)


@click.command(short_help="Time every legal schedule on a GPU.")
@click.option("--arch", help="sm_90a for Hopper's own kernels. [default: the GPU's own]")
@options.ONLY
@options.JSON
def schedules(arch: str | None, only: tuple[str, ...], json_file: Path | None) -> None:
    """Time every legal GEMM and attention schedule on a GPU, and see how close the default choice comes.

    The shapes are those of BERT, MiniLM and ResNet-50. Every schedule must give the same answer. Weights are
    read from DRAM and activations from L2, as inside a model. The GEMM's cost model is fitted to these
    timings.
    """
    cases = options.selected(all_cases(), only)
    import cupy

    arch = arch or f"sm_{cupy.cuda.Device().compute_capability}"
    pools = {
        np.dtype(dtype): (
            cupy.random.standard_normal(_POOL_BYTES // np.dtype(dtype).itemsize, np.float32) / 32
        ).astype(dtype)
        for dtype in (np.float32, np.float16)
    }
    rows, ratios = [], []
    with multiprocessing.get_context("spawn").Pool() as workers:
        for case, compiling in [(case, workers.apply_async(compile_all, (case, arch))) for case in cases]:
            compiling.get()
            rows += (timed := list(time_all(case, arch, pools)))
            best, default = (
                min(timed, key=lambda row: row["microseconds"]),
                next(row for row in timed if row["is_default"]),
            )
            ratios.append(default["microseconds"] / best["microseconds"])
            print(f"{case.name}: the default takes {ratios[-1]:.2f} times the best", flush=True)
            options.write_json(json_file, rows)
    wrong = [row for row in rows if not row["agrees"]]
    print(f"geometric mean {statistics.geometric_mean(ratios):.3f}; {len(wrong)} of {len(rows)} disagree")
    sys.exit(int(bool(wrong)))
