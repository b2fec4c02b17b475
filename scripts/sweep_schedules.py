"""Time every legal matmul and attention schedule on a GPU, and see how close the default choice comes.

    python scripts/sweep_schedules.py [--only SUBSTRING] [--json FILE]

The shapes are those of BERT, MiniLM, ResNet-50 and a small decoder. Every schedule must give the
same answer. Weights are read from DRAM and activations from L2, as inside a model. The constants in
`matmul_schedule.py` and `attention_schedule.py` are fitted to these timings.
"""

import argparse
import dataclasses
import functools
import json
import multiprocessing
import statistics
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))

from kernel_check.cases import Case
from kernel_check.workloads import Attention, Convolution, Matmul

from onnxfuse import InferenceSession
from onnxfuse._codegen.cuda import attention_schedule, matmul_schedule
from onnxfuse._optimize import describe
from onnxfuse._runtime.devices.interface import Span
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
    workloads += [Matmul(rows, *weight) for weight in _WEIGHTS for rows in (1, 128, 512, 4096)]
    workloads += [Matmul(4096, 4096, 4096), Matmul(64, 128, 32768)]
    workloads += [Attention(batch, 12, 128, head, True) for batch in (1, 32) for head in (32, 64)]
    workloads += [Attention(batch, 16, 1024, head) for batch in (1, 4) for head in (64, 128)]
    for workload in workloads:
        few = getattr(workload, "rows", 0) in (128, 4096) or getattr(workload, "length", 0) == 128
        for arithmetic in ("tf32", "fp16", "fp32")[: 3 if few else 2]:
            yield Case(f"{workload} {arithmetic}", workload, arithmetic)


def each_choice(case: Case, attempt: Callable[[], Any]) -> Iterator[tuple[Any, Any, bool]]:
    """The problem that `attempt` meets, each candidate while it is forced, and whether it is the default."""
    module: Any = attention_schedule if isinstance(case.workload, Attention) else matmul_schedule
    with mock.patch.object(module, "choose", wraps=module.choose) as spy:
        attempt()
    problem, target = spy.call_args.args
    default = module.choose(problem, target)
    for choice in module.candidates(problem, target):
        with mock.patch.object(module, "choose", return_value=choice):
            yield problem, choice, choice == default


def compile_all(case: Case, arch: str) -> None:
    """Fills the kernel cache, in a process that never touches the GPU."""
    model = case.build()[0].model()
    attempt = functools.partial(describe, model, arch, case.precision)
    for _, choice, _ in each_choice(case, attempt):
        if not isinstance(choice, tuple) or choice[1] == 1:
            for source in attempt().kernels.values():
                compile_cuda(source, arch)


def time_all(case: Case, cupy: Any, pools: dict[np.dtype, Any]) -> Iterator[dict[str, Any]]:
    graph, feeds = case.build()
    session = InferenceSession(graph.model(), device="cuda", precision=case.precision)
    feeds = {name: cupy.asarray(values) for name, values in feeds.items()}
    (expected,) = session.run(None, feeds)
    executor, pool = session._engine.executor, pools[graph.float_type]

    def attempt() -> Any:
        executor._prepared.clear()
        return session._run(feeds, to_host=False)

    for problem, choice, is_default in each_choice(case, attempt):
        outcome = attempt()
        (found,) = outcome.values.values()
        error = float(abs(found - expected).max() / abs(expected).max())
        (launch,), (command,) = outcome.plans[0].plan.launches, outcome.plans[0].commands
        weights = {memory.address for memory in executor._weights.values()}
        commands = [_reading_from(pool, command, weights, turn) for turn in range(_LAUNCHES)]
        compiled = compile_cuda(launch.call.code.source, executor.device.target.arch)
        parts = choice if isinstance(choice, tuple) else (choice, 1)
        yield {
            "case": case.name,
            "problem": dataclasses.asdict(problem),
            "schedule": dataclasses.astuple(parts[0]),
            "splits": parts[1],
            "is_default": is_default,
            "agrees": error < case.tolerance,
            "registers": compiled.registers,
            "spill_bytes": compiled.spill_bytes,
            "microseconds": _microseconds(executor.device, commands, pool) / _LAUNCHES,
        }


def _reading_from(pool: Any, command: Any, weights: set[int], turn: int) -> Any:
    """The same launch on weights that no other launch has brought into the cache."""
    moved = Span(pool.data.ptr + turn * _POOL_BYTES // (2 * _LAUNCHES), 0)
    arguments = (moved if isinstance(x, Span) and x.address in weights else x for x in command.arguments)
    return dataclasses.replace(command, arguments=tuple(arguments))


def _microseconds(device: Any, commands: list[Any], pool: Any) -> float:
    cuda, batch = device.cupy.cuda, device.batch(commands)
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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", metavar="SUBSTRING")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every timing")
    arguments = parser.parse_args()
    cases = [case for case in all_cases() if arguments.only in case.name]
    import cupy

    arch = f"sm_{cupy.cuda.Device().compute_capability}"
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
            rows += (timed := list(time_all(case, cupy, pools)))
            best, default = (
                min(timed, key=lambda row: row["microseconds"]),
                next(row for row in timed if row["is_default"]),
            )
            ratios.append(default["microseconds"] / best["microseconds"])
            print(f"{case.name}: the default takes {ratios[-1]:.2f} times the best", flush=True)
            if arguments.json:
                arguments.json.write_text(json.dumps(rows))
    wrong = [row for row in rows if not row["agrees"]]
    print(f"geometric mean {statistics.geometric_mean(ratios):.3f}; {len(wrong)} of {len(rows)} disagree")
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main())
