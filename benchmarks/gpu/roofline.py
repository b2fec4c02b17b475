"""python -m benchmarks roofline"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import click

from benchmarks import internals, options
from benchmarks.workloads.case import Case
from benchmarks.workloads.models import BERT_BASE, Bert, ResNet
from onnxfuse import InferenceSession, optimize
from onnxfuse._report.render.wording import aligned
from onnxfuse._support.precision import PRECISIONS

_MODELS = [Case("BERT-base", Bert(BERT_BASE, 32, 128)), Case("ResNet-50", ResNet((3, 4, 6, 3), 64, 32, 224))]
_GPUS = {"sm_80": "A100", "sm_90": "H100", "sm_90a": "H100 with sm_90a"}


@dataclass
class Estimate:
    """For each of `count` identical launches."""

    kernel: str
    count: int
    microseconds: float
    floor: float
    schedule: str


@click.command(short_help="Estimate whole models on GPUs against the roofline.")
@click.option("--precision", type=click.Choice(PRECISIONS), default="fp16", show_default=True)
@options.ONLY
@options.JSON
def roofline(precision: str, only: tuple[str, ...], json_file: Path | None) -> None:
    """Print, kernel by kernel, the cost model's estimate over the roofline's floor. Nothing is run."""
    figures = {}
    for title, found in estimates(options.selected(_MODELS, only), precision):
        figures[title] = found
        print(f"{title}\n{table(found)}\n", flush=True)
    options.write_json(json_file, figures)


def estimates(cases: list[Case], precision: str) -> Iterator[tuple[str, list[Estimate]]]:
    for case in cases:
        instance = case.instance()
        fused = optimize(instance.model, precision).model
        for arch, gpu in _GPUS.items():
            session = InferenceSession(fused, "emulator", arch=arch)
            for batch in (1, 32):
                feeds = {name: x[:batch] for name, x in instance.feeds.items()}
                found = [
                    Estimate(
                        kernel=x.title,
                        count=x.count,
                        microseconds=1e6 * x.estimated_seconds,
                        floor=1e6 * x.floor_seconds,
                        schedule=x.describe(x.launches()[0]),
                    )
                    for x in internals.planned_kernels(session, feeds)
                ]
                yield f"{case.name}, batch {batch}, {precision}, {gpu}", found


def table(found: list[Estimate]) -> str:
    """Those that lose the most time come first."""
    rows = [("kernel", "launches", "estimate us", "floor us", "ratio", "lost us", "schedule")]
    whole = Estimate(
        "all", 1, sum(x.count * x.microseconds for x in found), sum(x.count * x.floor for x in found), ""
    )
    for x in [*sorted(found, key=lambda x: x.count * (x.floor - x.microseconds)), whole]:
        launches = sum(one.count for one in found) if x is whole else x.count
        lost = x.count * (x.microseconds - x.floor)
        rows.append(
            (
                x.kernel,
                str(launches),
                f"{x.microseconds:.1f}",
                f"{x.floor:.1f}",
                f"{x.microseconds / x.floor:.1f}",
                f"{lost:.0f}",
                x.schedule,
            )
        )
    return "\n".join(aligned(rows))
