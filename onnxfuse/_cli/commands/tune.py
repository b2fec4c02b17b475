"""onnxfuse tune"""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from onnxfuse._cli import outputs, terminal
from onnxfuse._cli.parameters import PATH, SECONDS, timing_options
from onnxfuse._cli.rank_files import load_unsplit
from onnxfuse._report.render.wording import counted
from onnxfuse._support.errors import InputError
from onnxfuse._support.json_files import json_bytes

if TYPE_CHECKING:
    from onnxfuse._tuning.tune import Tuner


@click.command(short_help="Find the fastest schedules on this GPU.")
@click.argument("model", type=PATH)
@click.option("-o", "--output", type=PATH, metavar="FILE", help="[default: MODEL's name, .tuning.json]")
@click.option(
    "--budget", type=SECONDS, default=120, show_default=True, metavar="SECONDS", help="When to stop trying."
)
@timing_options
def tune(
    model: Path,
    output: Path | None,
    budget: float,
    shapes: dict[str, tuple[int, ...]],
    data: Path | None,
    precision: str | None,
    arch: str | None,
) -> None:
    """Time other schedules for MODEL's kernels on this GPU, and write those that win to a tuning file.

    A schedule is tuned for the input shapes it was timed at. Run again with other shapes to add them
    to the file. Load it with InferenceSession(..., tuning=FILE), or with --tuning.

    \b
    Example:
      onnxfuse tune model.fused.onnx --shape input_ids=8x128 --budget 300
    """
    from onnxfuse import InferenceSession
    from onnxfuse._bench.inputs import feeds_to_time
    from onnxfuse._plan.tuning import Tuning
    from onnxfuse._plan.tuning_file import is_for, read_tuning_file, tuning_in
    from onnxfuse._tuning.tune import Tuner

    with terminal.progress(f"Opening {model}"):
        load_unsplit(model, "tune")
        session = InferenceSession(model, "cuda", precision, arch=arch)
        output = output or outputs.beside(model, ".tuning.json")
        outputs.check_output(output, outputs.protected([model], [data]))
        earlier = read_tuning_file(output) if output.is_file() and output.stat().st_size else None
        data_sets = feeds_to_time(model, session, shapes, data)
    with terminal.progress_bar("Tuning", budget) as on_progress:
        tuner = Tuner(model, session, data_sets, tuning_in(earlier) if earlier else Tuning(), on_progress)
        own = tuner.file()
        if earlier and not is_for(earlier, own["arch"], own["precision"]):
            raise InputError(
                f"{output} is for {earlier['arch']} at {earlier['precision']}, and this run is for "
                f"{own['arch']} at {own['precision']}: name another file with -o"
            )
        tuner.run(budget)
    for complaint in tuner.wrong:
        terminal.complain("warning", f"dropped for its wrong results: {complaint}")
    outputs.write_output(output, json_bytes(tuner.file()))
    terminal.tell(*_summary(tuner), f"Wrote {output}")


def _summary(tuner: "Tuner") -> Iterator[str]:
    tuning, schedules, anchors = tuner.tuning, tuner.schedules, tuner.anchors
    tried = f"{schedules.tried:,} of {counted(schedules.of, 'other schedule')}"
    yield f"Tried {tried} on {tuner.file()['gpu']}; the file has {len(tuning.schedules):,}."
    for before, after in tuner.microseconds:
        yield f"Time in kernels: {before:,.1f} us untuned, {after:,.1f} us tuned."
    if anchors is None:
        yield "No anchor was tried in ONNX Runtime, whose CUDA provider is not active."
    else:
        tried = f"{anchors.tried:,} of {counted(anchors.of, 'anchor')}"
        yield f"Tried {tried} in ONNX Runtime, which keeps {len(tuning.left_to_onnx_runtime):,}."
