"""Time windowed collectives beside blocking ones, and beside what the default picks.

    mpiexec -n 2 python scripts/rank_benchmark.py [ZOO/bert ...] [--device cpu|cuda] [--timeline]
    python scripts/rank_benchmark.py --estimate

The variants take turns in one run, and a time is that of the slowest rank. Each ratio is to blocking, with
its quartiles. "noise" is a second session of the blocking model.
"""

import argparse
import itertools
import statistics
import time
from pathlib import Path

import onnxfuse
from benchmarks.distributed.estimate import estimate_lines
from benchmarks.distributed.timeline import KEY, duration, timeline_lines
from benchmarks.workloads.tensor_parallel import block_cases, transformer_cases
from onnxfuse._bench.inputs import disagreement, named_outputs, on_device
from onnxfuse._distributed.world import world

VARIANTS = {"blocking": "never", "windowed": "always", "default": "auto", "noise": "never"}
LEAST_ROUNDS = 12


def opened(case, device):
    sessions, shapes = {}, {name: x.shape for name, x in case.feeds.items()}
    for name, windows in VARIANTS.items():
        fused = onnxfuse.optimize(case.model, shapes=shapes, windows=windows).model
        sessions[name] = onnxfuse.InferenceSession(fused, device)
    expected, *others = (named_outputs(x, x.run(None, case.feeds)) for x in sessions.values())
    for outputs in others:
        if problem := disagreement(outputs, expected, sessions["blocking"]._arithmetic):
            raise SystemExit(f"{case.name}: the variants disagree: {problem}")
    return sessions


def seconds_in_turns(sessions, feeds, seconds):
    joined, rounds, names = world(), {name: [] for name in sessions}, list(sessions)
    for number in itertools.count():
        if number >= LEAST_ROUNDS and sum(map(sum, rounds.values())) > seconds:
            return rounds
        for name in names[number % len(names) :] + names[: number % len(names)]:
            sessions[name].run(None, feeds)  # brings its weights back into the caches
            start = time.perf_counter()
            sessions[name].run(None, feeds)
            rounds[name].append(joined.communicator.allreduce(time.perf_counter() - start, joined.mpi.MAX))


def ratio_words(times, blocking):
    low, median, high = statistics.quantiles([x / y for x, y in zip(times, blocking, strict=True)], n=4)
    return f"{median:.2f} ({low:.2f} to {high:.2f})"


def median_timeline(session, feeds):
    streams, runs = session._engine.executor.streams, []
    for _ in range(LEAST_ROUNDS):
        streams.timeline = []
        session.run(None, feeds)
        runs.append(streams.timeline)
    return sorted(runs, key=duration)[len(runs) // 2]


def case_lines(case, options):
    sessions = opened(case, options.device)
    feeds = on_device(sessions["blocking"], case.feeds)
    rounds = seconds_in_turns(sessions, feeds, options.seconds)
    blocking = rounds.pop("blocking")
    ratios = ", ".join(f"{name} {ratio_words(x, blocking)}" for name, x in rounds.items())
    yield f"{case.name}: blocking {1e3 * statistics.median(blocking):.2f} ms, {ratios}"
    if options.timeline:
        runs = {name: median_timeline(sessions[name], feeds) for name in ("blocking", "windowed")}
        for name, events in runs.items():
            yield from timeline_lines(name, events, max(map(duration, runs.values())))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folders", nargs="*", type=Path, help="each with a model.onnx and a test_data_set_0")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--tokens", type=int, nargs="*", default=[8, 128, 2048], help="of the single blocks")
    parser.add_argument("--seconds", type=float, default=4, help="to time each case for")
    parser.add_argument("--timeline", action="store_true", help="also draw a run of rank 0, on cpu")
    parser.add_argument(
        "--estimate", action="store_true", help="only print the cost model's figures for GPUs"
    )
    options = parser.parse_args()
    if options.estimate:
        print(*estimate_lines(), sep="\n")
        return
    if options.timeline and options.device != "cpu":
        parser.error("--timeline is for cpu; on a GPU use Nsight Systems")
    if (ranks := world().ranks).size < 2:
        parser.error("start it with mpiexec -n 2")
    cases = itertools.chain(
        block_cases(ranks, options.tokens), *(transformer_cases(ranks, x) for x in options.folders)
    )
    for line in itertools.chain(
        [KEY] * options.timeline, (x for case in cases for x in case_lines(case, options))
    ):
        if not ranks.own:
            print(line, flush=True)
