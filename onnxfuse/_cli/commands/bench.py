"""onnxfuse bench"""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from onnxfuse._cli import outputs, terminal
from onnxfuse._cli.folders import built_model_at
from onnxfuse._cli.parameters import PATH, SECONDS, TUNING, timing_options
from onnxfuse._cli.rank_files import load_unsplit
from onnxfuse._cli.status import Status
from onnxfuse._report.render.wording import aligned, counted, printable, shape_text, shapes_text
from onnxfuse._report.storage import bench_report_path, read_report
from onnxfuse._support.errors import InputError, OnnxfuseError
from onnxfuse._support.json_files import json_bytes

if TYPE_CHECKING:
    from onnxfuse._bench.bench import Benchmark
    from onnxfuse._bench.interleaving import Spread
    from onnxfuse._runtime.session import InferenceSession


@click.command(short_help="Time a model beside ONNX Runtime.")
@click.argument("model", type=PATH)
@click.option("--against", type=PATH, metavar="ORIGINAL", help="The model for ONNX Runtime. [default: MODEL]")
@click.option(
    "--device",
    type=click.Choice(["cuda", "cpu", "auto"]),
    default="auto",
    help="[default: cuda with a GPU, else cpu]",
)
@timing_options
@TUNING
@click.option(
    "--threads", type=click.IntRange(1, 4096), metavar="N", help="The most CPU threads for either side."
)
@click.option("--seconds", type=SECONDS, default=5, show_default=True, help="How long to time for.")
@click.option("--json", "json_path", type=PATH, metavar="FILE", help="Write all the figures here too.")
def bench(
    model: Path,
    against: Path | None,
    device: str,
    shapes: dict[str, tuple[int, ...]],
    data: Path | None,
    precision: str | None,
    arch: str | None,
    tuning: Path | None,
    threads: int | None,
    seconds: float,
    json_path: Path | None,
) -> Status:
    """Time MODEL, fused or plain, in turns with ORIGINAL in ONNX Runtime, and each of its kernels.

    On a GPU the other side is ONNX Runtime's CUDA provider, with bound buffers and a CUDA graph, and
    its TensorRT provider if that is installed. The exit status is 1 if their outputs differ from ours.
    MODEL may also be a built model or its folder, which runs in ONNX Runtime with its library.

    \b
    Example:
      onnxfuse bench model.fused.onnx --against model.onnx --shape input_ids=8x128
    """
    from onnxfuse import InferenceSession
    from onnxfuse._bench.bench import FORMAT_VERSION, Options, benchmark, benchmark_built
    from onnxfuse._bench.inputs import feeds_to_time
    from onnxfuse._fusion.format.file_format import is_fused
    from onnxfuse._optimize.calibration_record import calibrated_tolerance
    from onnxfuse._verify.built.files import load_built
    from onnxfuse._verify.built.session import BuiltSession
    from onnxfuse._verify.tolerance import settings_of

    if (built := built_model_at(model)) and not against:
        raise InputError(f"{model} is built, so name the model to time it beside with --against")
    model, original = built or model, against or model
    is_original_fused = is_fused(load_unsplit(original, "bench"))
    build = load_built(built, device, precision, arch=arch, tuning=tuning) if built else None
    calibrated = calibrated_tolerance(build.model if build else load_unsplit(model, "bench"))
    options = Options(seconds, threads, None if calibrated and not data else settings_of(calibrated))
    if json_path is not None:
        outputs.check_output(json_path, outputs.protected([model, against], [data, tuning]))
    if is_original_fused:
        terminal.complain(
            "warning", f"ONNX Runtime gets {original}, which is fused; --against names the original"
        )
    if options.tolerance is None:
        terminal.complain("warning", f"{model} was calibrated, so its outputs are compared only on --data")
    with terminal.progress(f"Timing {model}"):
        if build:
            stock = BuiltSession(build, threads)
            data_sets = feeds_to_time(original, stock, shapes, data)
            results = [benchmark_built(stock, original, x, options) for x in data_sets]
        else:
            session = InferenceSession(model, device, precision, threads, arch=arch, tuning=tuning)
            data_sets = feeds_to_time(model, session, shapes, data)
            results = [benchmark(session, original, x, options) for x in data_sets]
    for number, result in enumerate(results):
        terminal.show(*[""] * bool(number), *_lines(model, result))
    if not build and results[0].kernels:
        _keep_times(model, session, results[0], [model, against], [data, tuning, json_path])
    if json_path is not None:
        content = {"format_version": FORMAT_VERSION, "model": model.name, "against": original.name}
        outputs.write_output(
            json_path, json_bytes(content | {"runs": list(map(dataclasses.asdict, results))})
        )
        terminal.note(f"Wrote {json_path}")
    return (
        Status.MISMATCH
        if any(x.disagreement for result in results for x in result.latencies)
        else Status.FINE
    )


def _keep_times(
    model: Path,
    session: "InferenceSession",
    result: "Benchmark",
    models: list[Path | None],
    others: list[Path | None],
) -> None:
    from onnxfuse._bench.measured_report import measured_report

    path = bench_report_path(model)
    try:
        outputs.check_output(path, outputs.protected(models, others))
        if path.exists() and "measurement" not in read_report(path):
            raise InputError(f"{path} is another model's report")
        outputs.write_output(path, json_bytes(measured_report(model, session, result)))
        terminal.note(f"Wrote {path}, so onnxfuse report now shows these times")
    except OnnxfuseError as error:  # the model may lie where nothing can be written
        terminal.complain("warning", f"the times were not kept for onnxfuse report: {error}")


def _lines(model: Path, result: "Benchmark") -> Iterator[str]:
    from onnxfuse._cli.verification_text import work_text

    def cells(spread: "Spread", style: str) -> list[str]:
        return [format(spread.median, style), f"{spread.low:{style}} to {spread.high:{style}}"]

    yield f"{model} on {result.device} ({result.hardware}), {result.precision}: {shapes_text(result.shapes)}"
    work = work_text(result.launches, result.library_calls)
    yield f"{work}, {counted(result.fallback_nodes, 'node')} in ONNX Runtime"
    rows = [
        [x.name, *cells(x.microseconds, ",.1f"), *cells(x.over_ours, ".2f"), ""] for x in result.latencies
    ]
    yield from ["", *aligned([["", "median us", "10% to 90%", "over ours", "10% to 90%", ""], *rows])]
    yield from (
        f"Our outputs differ from those of {x.name}: {x.disagreement}"
        for x in result.latencies
        if x.disagreement
    )
    steps = [
        (x.launches * x.microseconds, x.node, x.launches, shape_text(x.extents), x.schedule)
        for x in result.kernels
    ]
    steps += (
        (x.microseconds, x.nodes[0], 1, "", f"{counted(len(x.nodes), 'node')} in ONNX Runtime")
        for x in result.fallbacks
    )
    if total := sum(x[0] for x in steps):
        rows = [
            [printable(node), loops, str(count), f"{time / count:,.1f}", f"{time / total:.1%}", schedule]
            for time, node, count, loops, schedule in sorted(steps, reverse=True)
        ]
        yield from [
            "",
            *aligned([["node", "loops", "launches", "us each", "share", "schedule"], *rows]),
        ]
