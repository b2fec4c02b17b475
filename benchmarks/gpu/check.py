"""python -m benchmarks gpu"""

import math
import sys
import time
from functools import partial
from pathlib import Path

import click

from benchmarks import options
from benchmarks.gpu import trials
from benchmarks.gpu.cases import trials_by_part
from benchmarks.gpu.isolation import Job, run_each
from benchmarks.gpu.results import LACK_OF_TIME, Result, report
from onnxfuse._support.files import write_whole

_SECONDS_ON_A_GPU = 560
_SECONDS_FOR_A_KERNEL, _SECONDS_FOR_A_MODEL = 120, 240


def jobs_by_part(
    device: str, arch: str | None, parts: tuple[str, ...], only: tuple[str, ...]
) -> dict[str, list[Job]]:
    table = {
        name: x for name, x in trials_by_part(small=device != "cuda").items() if name in (parts or [name])
    }
    cases = options.selected((x.case for part in table.values() for x in part), only)
    jobs = {
        name: [
            Job(
                name=x.case.name,
                run=partial(trials.run_trial, x, device, arch),
                seconds=_SECONDS_FOR_A_MODEL if x.case.workload.is_whole_model else _SECONDS_FOR_A_KERNEL,
            )
            for x in part
            if x.case in cases
        ]
        for name, part in table.items()
    }
    first_use = Job(name="verdicts", run=partial(trials.first_use, arch), seconds=_SECONDS_FOR_A_MODEL)
    return {name: x for name, x in {"first use": [first_use] * (device == "cuda"), **jobs}.items() if x}


@click.command(short_help="Check every kernel family on a GPU, and time it beside PyTorch.")
@click.option("--device", type=click.Choice(["cuda", "emulator"]), default="cuda", show_default=True)
@click.option("--arch", help="The architecture to compile for. [default: the one that a session chooses]")
@click.option(
    "--part",
    "parts",
    multiple=True,
    type=click.Choice(list(trials_by_part(small=True))),
    help="Run this part. Repeat for more.",
)
@options.ONLY
@click.option(
    "--seconds",
    type=click.FloatRange(min=0),
    help=f"The time budget. [default: {_SECONDS_ON_A_GPU} on a GPU, and none on the emulator]",
)
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    help="Keep results.json and report.txt up to date in this folder.",
)
def gpu(
    device: str,
    arch: str | None,
    parts: tuple[str, ...],
    only: tuple[str, ...],
    seconds: float | None,
    out: Path | None,
) -> None:
    """Check every kernel family on a GPU, and time it beside cuBLAS, SDPA and torch.compile.

    It builds its own models and needs no network. The parts run in order until the budget is spent, and the
    report names what was left out. The status is 1 if a result is wrong or a speed is under its bound.
    docs/benchmarks.md has the method.

    On the emulator the same cases run at small sizes, without PyTorch and without timings.
    """
    start, jobs = time.monotonic(), jobs_by_part(device, arch, parts, only)
    if seconds is None:
        seconds = _SECONDS_ON_A_GPU if device == "cuda" else math.inf
    title = device
    if device == "cuda":
        try:
            import torch  # once, for all the forked jobs; this does not initialize CUDA
        except ImportError as error:
            raise click.UsageError("Timing on a GPU needs PyTorch.") from error
        title += f", PyTorch {torch.__version__}"
    if out:
        try:
            out.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise click.FileError(str(out), error.strerror) from error

    # Until a job ends it counts as skipped, so the files are true whenever this process is stopped.
    results = {
        part: {x.name: Result(x.name, skipped=LACK_OF_TIME) for x in own} for part, own in jobs.items()
    }
    for part, own in jobs.items():
        for result in run_each(own, start + seconds):
            results[part][result.name], elapsed = result, time.monotonic() - start
            print(f"{elapsed:5.0f} s  {result.name}: {result.verdict}", file=sys.stderr, flush=True)
            so_far = {name: list(x.values()) for name, x in results.items()}
            text = f"{title}, {elapsed:.0f} s\n\n{report(so_far)}\n"
            if out:
                options.write_json(out / "results.json", so_far)
                write_whole(out / "report.txt", text.encode())
    print(text, end="")
    sys.exit(int(any(x.problems or x.is_slow for part in so_far.values() for x in part)))
