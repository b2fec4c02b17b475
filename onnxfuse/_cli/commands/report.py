"""onnxfuse report"""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING

import click

from onnxfuse._cli import outputs, terminal
from onnxfuse._cli.parameters import BASELINE, DEVICE, PATH, QUIET
from onnxfuse._cli.status import Status
from onnxfuse._report import storage
from onnxfuse._report.baseline import Regression, compare_reports, regression_lines
from onnxfuse._report.digest import is_for_cpu
from onnxfuse._report.explain import explanation
from onnxfuse._report.render.lines import Line, plain_text
from onnxfuse._report.render.markdown import report_markdown
from onnxfuse._report.render.text import report_lines
from onnxfuse._report.render.wording import counted
from onnxfuse._report.schema import Report
from onnxfuse._support.errors import InputError
from onnxfuse._support.json_files import json_bytes

if TYPE_CHECKING:
    from onnxfuse._optimize.describe import Description
    from onnxfuse._optimize.platform import Platform

_FORMATS_BY_SUFFIX = {".json": "json", ".md": "markdown", ".html": "html"}


@click.command(short_help="Show what was fused, what was not, and why.")
@click.argument("source", metavar="[MODEL]", type=PATH, required=False)
@click.option(
    "--format",
    "form",
    type=click.Choice(["text", "json", "markdown", "html"]),
    help="[default: text; with -o, json for .json, markdown for .md and html for .html]",
)
@click.option("-o", "--output", type=PATH, metavar="FILE", help="Write the report here, not to stdout.")
@click.option("--explain", metavar="NODE", help="Say only where this node went, and why it went no further.")
@click.option("--plan", is_flag=True, help="Print the execution plan instead: buffers, launches and guards.")
@click.option(
    "--kernels", type=PATH, metavar="DIR", help="Write each kernel to DIR as a self-contained .cu or .c."
)
@click.option(
    "--device",
    type=DEVICE,
    help="What to count for. [default: that of the saved report, else as for optimize]",
)
@click.option("--arch", metavar="ARCH", help="The GPU architecture to plan for. [default: sm_80]")
@click.option("--gpu", metavar="NAME", help="The GPU that the HTML roofline starts with, such as H100.")
@BASELINE
@click.option("--schema", is_flag=True, help="Print the JSON Schema of a report instead.")
@QUIET
def report(
    source: Path | None,
    form: str | None,
    output: Path | None,
    explain: str | None,
    plan: bool,
    kernels: Path | None,
    device: str | None,
    arch: str | None,
    gpu: str | None,
    baseline: Path | None,
    schema: bool,
) -> Status:
    """Show what was fused, what was not, and why.

    MODEL is a fused model, a saved report, or a plain model, for which this is a dry run. Without
    it, the newest report in the current folder is shown.

    \b
    Example:
      onnxfuse report model.fused.onnx --format html -o report.html
      onnxfuse report --explain layer.0/attention/self/Softmax
    """
    if schema:
        if output is not None:
            outputs.check_output(
                output, outputs.protected([source, source and storage.model_beside(source)], [baseline])
            )
        _deliver(json_bytes(storage.report_schema()).decode(), output)
        return Status.FINE
    form = form or _FORMATS_BY_SUFFIX.get(output.suffix.lower() if output else "", "text")
    if (explain is not None or plan) and form != "text":
        raise InputError(f"{'--plan' if plan else '--explain'} answers in text, not in {form}")
    if explain is not None and plan:
        raise InputError("--explain and --plan each replace the report: choose one")
    if gpu is not None and form != "html":
        raise InputError(f"--gpu is for the roofline of the html format, and this is {form}")
    if source is None:
        source = storage.newest_report(Path())
        terminal.note(f"Showing {source}")
    saved = storage.read_report(source) if storage.looks_like_report(source) else None
    model = source if saved is None else storage.model_beside(source)
    if output is not None:
        # A saved report's model is as much an input as the report, whether or not it is read.
        outputs.check_output(output, outputs.protected([model], [source, baseline]))
    regression = None if baseline is None else _regression(model, saved, baseline)

    sources: dict[str, str] = {}
    lines: list[Line] = []
    own = saved and saved["assumptions"]
    is_as_saved = own and device in (None, own.get("device", "cuda")) and arch in (None, own["arch"])
    if saved is not None and kernels is None and not plan and is_as_saved:
        content = saved
        if form == "html" and model.is_file():
            with contextlib.suppress(InputError):  # the page says which sources it lacks
                sources = _describe(model, _platform(None, None, saved), saved).kernels
    else:
        if saved is not None and not model.is_file():
            raise InputError(
                f"--plan, --kernels, --device and --arch need a model, "
                f"and {source} has none beside it: name one"
            )
        if is_as_saved:
            platform = _platform(None, None, saved)
        else:
            platform = _platform(device or (gpu and "cuda"), arch, saved or _report_beside(model))
        described = _describe(model, platform, saved)
        content, sources = described.report, described.kernels
        lines += described.plan_lines() if plan else ()
    if gpu is not None and is_for_cpu(content):
        raise InputError("--gpu is for a GPU's roofline, and these figures are for cpu: add --device cuda")
    if kernels is not None:
        _write_kernels(sources, ".c" if is_for_cpu(content) else ".cu", kernels, model)

    verdict = list(regression_lines(regression)) if regression else []
    if form == "text":
        if not plan:
            lines = list(report_lines(content)) if explain is None else explanation(content, explain)
        _deliver([*lines, "", *verdict] if verdict else lines, output)
    else:
        _deliver(_rendered(form, content, sources, gpu, regression), output)
    if output is not None or form != "text":
        (terminal.note if regression and regression.passed else terminal.alert)(*verdict)
    return Status.MISMATCH if regression and not regression.passed else Status.FINE


def _rendered(
    form: str, content: Report, sources: dict[str, str], gpu: str | None, regression: Regression | None
) -> str:
    if form == "html":
        from onnxfuse._report.render.html import report_html

        return report_html(content, sources, gpu)
    return report_markdown(content, regression) if form == "markdown" else json_bytes(content).decode()


def _deliver(rendered: str | list[Line], output: Path | None) -> None:
    if output is None:
        terminal.show(*(rendered.removesuffix("\n").split("\n") if isinstance(rendered, str) else rendered))
    else:
        outputs.write_output(
            output, (rendered if isinstance(rendered, str) else plain_text(rendered)).encode()
        )
        terminal.note(f"Wrote {output}")


def _regression(model: Path, saved: Report | None, baseline: Path) -> Regression:
    if saved is None:
        from onnxfuse._optimize.describe import compare_with_baseline

        with terminal.progress(f"Comparing {model} with {baseline}"):
            return compare_with_baseline(model, baseline)
    from onnxfuse._target_api.target import same_hardware

    earlier = storage.read_report(baseline)
    theirs, own = earlier["assumptions"], saved["assumptions"]
    if theirs["shapes"] != own["shapes"] or not same_hardware(theirs["arch"], own["arch"]):
        raise InputError(f"{baseline} was counted for other shapes or another device: name the model itself")
    return compare_reports(saved, earlier, str(baseline))


def _report_beside(model: Path) -> Report | None:
    with contextlib.suppress(InputError):
        return storage.read_report(storage.report_path(model))
    return None


def _platform(device: str | None, arch: str | None, saved: Report | None) -> "Platform":
    from onnxfuse._optimize.platform import gpu_platform, platform_for, platform_of

    if arch is None:
        return platform_of(saved["assumptions"]) if saved and device is None else platform_for(device)
    if device in ("cpu", "auto"):
        raise InputError(f"--arch is a GPU's, so it cannot go with --device {device}")
    return gpu_platform(arch, device or "cuda")


def _describe(model: Path, platform: "Platform", saved: Report | None) -> "Description":
    from onnxfuse._optimize import describe

    # The cpu device's fp32 says nothing of the model's own precision.
    precision = saved["assumptions"]["precision"] if saved and not is_for_cpu(saved) else None
    with terminal.progress(f"Planning {model}"):
        return describe(model, platform, precision, saved["assumptions"]["shapes"] if saved else None)


def _write_kernels(sources: dict[str, str], suffix: str, folder: Path, model: Path) -> None:
    with outputs.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    files = {folder / f"{name}{suffix}": source for name, source in sources.items()}
    inputs = list(outputs.protected([model]))
    for path in files:
        outputs.check_output(path, inputs)
    for path, source in files.items():
        outputs.write_output(path, source.encode())
    terminal.note(f"Wrote {counted(len(files), 'kernel')} to {folder}")
