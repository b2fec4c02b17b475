"""python -m benchmarks distributed"""

import functools
import itertools
import statistics
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import click

import onnxfuse
from benchmarks import internals, options
from benchmarks.distributed.estimate import estimate_lines
from benchmarks.distributed.timeline import KEY, duration, timeline_lines
from benchmarks.figures import ratio
from benchmarks.workloads.case import Case, Instance, StoredModel
from benchmarks.workloads.graph import Feeds
from benchmarks.workloads.tensor_parallel import COLLECTIVES, FeedForwardShard, TransformerShard
from onnxfuse._bench.inputs import disagreement, named_outputs, on_device
from onnxfuse._bench.interleaving import interleaved_rounds
from onnxfuse._distributed.mpi_streams import Event
from onnxfuse._distributed.world import world
from onnxfuse._ops.registry import Ranks

_VARIANTS = {"blocking": "never", "windowed": "always", "default": "auto", "noise": "never"}
_LEAST_ROUNDS = 12


@click.command(short_help="Time overlapped collectives beside blocking ones.")
@click.argument("folders", nargs=-1, type=options.FOLDER)
@click.option("--device", type=click.Choice(["cpu", "cuda"]), default="cpu", show_default=True)
@click.option(
    "--tokens",
    multiple=True,
    default=[8, 128, 2048],
    show_default=True,
    help="Of the feed-forward blocks. Repeat for more.",
)
@click.option("--seconds", default=4.0, show_default=True, help="For each case.")
@click.option("--timeline", is_flag=True, help="Also draw a run of rank 0, on cpu.")
@click.option("--estimate", is_flag=True, help="Only print the cost model's figures for GPUs. Needs no MPI.")
def distributed(
    folders: tuple[Path, ...],
    device: str,
    tokens: tuple[int, ...],
    seconds: float,
    timeline: bool,
    estimate: bool,
) -> None:
    """Time windowed collectives beside blocking ones, and beside what the default picks.

    Start it with mpiexec. It times feed-forward blocks, and the transformer in each of FOLDERS. The variants
    are interleaved, and a time is that of the slowest rank. Each ratio is to blocking, with its quartiles.
    "noise" is a second session of the blocking model.
    """
    if estimate:
        print(*estimate_lines(), sep="\n")
        return
    if timeline and device != "cpu":
        raise click.UsageError("--timeline is for cpu. On a GPU, use Nsight Systems.")
    if (ranks := world().ranks).size < 2:
        raise click.UsageError("Start it with mpiexec -n 2.")
    lines = (
        x for case in _cases(ranks, tokens, folders) for x in _case_lines(case, device, seconds, timeline)
    )
    for line in itertools.chain([KEY] * timeline, lines):
        if not ranks.own:
            print(line, flush=True)


def _cases(ranks: Ranks, all_tokens: Sequence[int], folders: Sequence[Path]) -> Iterator[Case]:
    for collectives, tokens in itertools.product(COLLECTIVES, all_tokens):
        yield Case(f"{collectives}, {tokens} tokens", FeedForwardShard(collectives, ranks, tokens))
    for folder, option in itertools.product(folders, ("", " --sequence")):
        yield Case(folder.name + option, TransformerShard(StoredModel(folder), ranks, bool(option)))


def _case_lines(case: Case, device: str, seconds: float, draws_timeline: bool) -> Iterator[str]:
    instance = case.instance()
    sessions = _open_variants(case.name, instance, device)
    feeds = on_device(sessions["blocking"], instance.feeds)
    rounds = []
    for times in interleaved_rounds(
        {name: functools.partial(_turn, x, feeds) for name, x in sessions.items()}
    ):
        rounds.append(times)
        # Every rank has the same times, so all stop together.
        if len(rounds) >= _LEAST_ROUNDS and sum(sum(x.values()) for x in rounds) > seconds:
            break
    ratios = ", ".join(f"{name} {ratio(rounds, name, 'blocking'):.2f}" for name in list(sessions)[1:])
    yield f"{case.name}: blocking {1e3 * statistics.median(x['blocking'] for x in rounds):.2f} ms, {ratios}"
    if draws_timeline:
        runs = {name: _median_timeline(sessions[name], feeds) for name in ("blocking", "windowed")}
        for name, events in runs.items():
            yield from timeline_lines(name, events, max(map(duration, runs.values())))


def _open_variants(name: str, instance: Instance, device: str) -> dict[str, onnxfuse.InferenceSession]:
    sessions = {}
    for variant, windows in _VARIANTS.items():
        fused = onnxfuse.optimize(instance.model, shapes=instance.shapes, windows=windows).model
        sessions[variant] = onnxfuse.InferenceSession(fused, device)
    expected, *others = (named_outputs(x, x.run(None, instance.feeds)) for x in sessions.values())
    for outputs in others:
        if problem := disagreement(outputs, expected, internals.arithmetic_of(sessions["blocking"])):
            raise SystemExit(f"{name}: the variants disagree: {problem}")
    return sessions


def _turn(session: onnxfuse.InferenceSession, feeds: Feeds) -> float:
    """The slowest rank's seconds for one run."""
    group = world()
    session.run(None, feeds)  # brings its weights back into the caches
    start = time.perf_counter()
    session.run(None, feeds)
    return group.communicator.allreduce(time.perf_counter() - start, group.mpi.MAX)


def _median_timeline(session: onnxfuse.InferenceSession, feeds: Feeds) -> Sequence[Event]:
    runs = [internals.timeline_of_a_run(session, feeds) for _ in range(_LEAST_ROUNDS)]
    return sorted(runs, key=duration)[len(runs) // 2]
