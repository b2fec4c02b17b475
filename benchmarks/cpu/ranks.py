"""python -m benchmarks ranks"""

import sys
from pathlib import Path

import click

import onnxfuse
from benchmarks import options
from benchmarks.workloads.case import Case, StoredModel
from onnxfuse._bench.bench import Options, benchmark
from onnxfuse._bench.measured_report import measured_report
from onnxfuse._report.profile import Profile

_ESTIMATED, _MEASURED = 3, 5


@click.command(short_help="Check the report's estimated ranks against measured ones.")
@click.argument("zoo", type=options.FOLDER)
@click.argument("names", nargs=-1)
@click.option("--threads", type=click.IntRange(1), help="[default: one for each core]")
def ranks(zoo: Path, names: tuple[str, ...], threads: int | None) -> None:
    """For each model of ZOO, or those named, print the measured ranks of the three ops estimated costliest.

    The status is 1 if one of them is not among the five costliest.
    """
    worst = 0
    for name in names or sorted(x.parent.name for x in zoo.glob("*/model.onnx")):
        instance = Case(name, StoredModel(zoo / name)).instance()
        session = onnxfuse.InferenceSession(instance.model, "cpu", threads=threads)
        result = benchmark(session, instance.model, instance.feeds, Options(0.5, threads, tolerance=None))
        measured = Profile(measured_report(instance.model, session, result))
        estimated = Profile(measured.report, measured.roofline)
        order = [x.ops for x in measured.layers]
        found = [order.index(x.ops) + 1 for x in estimated.layers[:_ESTIMATED]]
        ratio = measured.nanoseconds / estimated.nanoseconds
        print(
            f"{name}: ranks {found} of {len(order)}; the run takes {ratio:.2f} times its estimate", flush=True
        )
        worst = max(worst, *found)
    sys.exit(int(worst > _MEASURED))
