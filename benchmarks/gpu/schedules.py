"""python -m benchmarks schedules"""

import functools
import multiprocessing
import statistics
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np

from benchmarks import internals, options
from benchmarks.workloads.attention import Attention
from benchmarks.workloads.case import Case
from benchmarks.workloads.convolution import Convolution
from benchmarks.workloads.gemm import GeluGemm
from benchmarks.workloads.reference import relative_error
from onnxfuse import InferenceSession, UnavailableError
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


class WeightPool(NamedTuple):
    """Random values on the GPU, far more than L2 holds. Launches read their weights from its first half."""

    address: int
    nbytes: int
    flush_l2: Callable[[], object]  # reads its last quarter, on the current stream


def weight_pool(dtype: np.dtype) -> WeightPool:
    import cupy

    values = (cupy.random.standard_normal(_POOL_BYTES // dtype.itemsize, np.float32) / 32).astype(dtype)
    return WeightPool(
        values.data.ptr, values.nbytes, lambda: values[-values.size // 4 :].view(np.int32).max()
    )


def compile_all(case: Case, arch: str) -> None:
    """Fills the kernel cache, in a process that never touches the GPU."""
    instance = case.instance()
    session = InferenceSession(instance.model, "emulator", case.precision, arch=arch)
    (kernel,) = internals.planned_kernels(session, instance.feeds)
    for source in {launch.kernel.source for x in kernel.candidates for launch in kernel.launches(x)}:
        compile_cuda(source, arch)


def time_all(case: Case, arch: str, pool: WeightPool) -> Iterator[dict[str, Any]]:
    instance = case.instance()
    session = InferenceSession(instance.model, "cuda", case.precision, arch=arch)
    expected = session.run(None, instance.feeds)
    (kernel,) = internals.planned_kernels(session, instance.feeds)
    for number, schedule in enumerate(kernel.candidates):
        run = functools.partial(internals.run_with_schedule, session, instance.feeds, kernel, schedule)
        (launch,), error, times = kernel.launches(schedule), relative_error(run(), expected), []
        run(functools.partial(_time, pool, times))
        compiled = compile_cuda(launch.kernel.source, arch)
        yield {
            "case": case.name,
            "settings": schedule.settings(),
            "is_default": number == 0,
            "agrees": error < case.tolerance,
            "registers": compiled.registers,
            "spill_bytes": compiled.spill_bytes,
            "microseconds": statistics.median(times),
        }


def _time(pool: WeightPool, times: list[float], run: Any) -> None:
    """Adds a launch's microseconds in each replay. Each launch reads weights that are not in L2."""
    device, cuda = run.device, run.device.cupy.cuda
    places = [pool.address + x * pool.nbytes // (2 * _LAUNCHES) for x in range(_LAUNCHES)]
    replay = internals.with_other_weights(run, places)
    replay()
    replay()  # builds the CUDA graph
    events = [(cuda.Event(), cuda.Event()) for _ in range(_REPLAYS)]
    for start, end in events:
        with device.stream:
            pool.flush_l2()
        start.record(device.stream)
        replay()
        end.record(device.stream)
    device.synchronize()
    times += (1000 * cuda.get_elapsed_time(*pair) / _LAUNCHES for pair in events)


@click.command(short_help="Time every legal schedule on a GPU.")
@click.option("--arch", help="The architecture to compile for. [default: the one that a session chooses]")
@options.ONLY
@options.JSON
def schedules(arch: str | None, only: tuple[str, ...], json_file: Path | None) -> None:
    """Time every legal GEMM and attention schedule on a GPU, and see how close the default choice comes.

    The shapes are those of BERT, MiniLM and ResNet-50. Every schedule must give the same answer. Weights are
    read from DRAM and activations from L2, as inside a model. The GEMM's cost model is fitted to these
    timings.
    """
    cases = options.selected(all_cases(), only)
    try:
        arch = internals.checked_gpu(arch).arch
    except UnavailableError as error:
        raise click.ClickException(str(error)) from error
    pools = {dtype: weight_pool(dtype) for dtype in {x.float_type for x in cases}}
    rows, ratios = [], []
    with multiprocessing.get_context("spawn").Pool() as workers:
        for case, compiling in [(case, workers.apply_async(compile_all, (case, arch))) for case in cases]:
            compiling.get()
            rows += (timed := list(time_all(case, arch, pools[case.float_type])))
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
