"""onnxfuse report"""

from pathlib import Path

import click

from onnxfuse._cli import outputs, terminal
from onnxfuse._cli.parameters import BASELINE, DEVICE, PATH, QUIET
from onnxfuse._cli.report_source import Hardware, Source
from onnxfuse._cli.status import Status
from onnxfuse._report import storage
from onnxfuse._report.baseline import Regression, compare_reports, regression_lines
from onnxfuse._report.comparison import compare
from onnxfuse._report.digest import is_for_cpu
from onnxfuse._report.estimate import roofline_for
from onnxfuse._report.explain import explanation
from onnxfuse._report.profile import Profile
from onnxfuse._report.render.lines import Line, plain_text
from onnxfuse._report.render.markdown import comparison_markdown, report_markdown
from onnxfuse._report.render.text import comparison_lines, report_lines
from onnxfuse._report.render.wording import counted
from onnxfuse._report.schema import Report
from onnxfuse._support.errors import InputError
from onnxfuse._support.json_files import json_bytes

_FORMATS_BY_SUFFIX = {".json": "json", ".md": "markdown", ".html": "html"}


@click.command(short_help="Show where the time goes, and what would save most.")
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
@click.option("--gpu", metavar="NAME", help="The GPU to estimate the times for, such as H100.")
@click.option(
    "--against", type=PATH, metavar="OLD", help="Show what has changed since this model or report, op by op."
)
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
    against: Path | None,
    baseline: Path | None,
    schema: bool,
) -> Status:
    """Show where the time goes, what would save most, and what was not fused.

    MODEL is a fused model, a saved report, or a plain model, for which this is a dry run. Without
    it, the newest report in the current folder is shown. Times are estimates until bench has run.

    \b
    Example:
      onnxfuse report model.fused.onnx --format html -o report.html
      onnxfuse report new.fused.onnx --against old.fused.report.json --format markdown
      onnxfuse report --explain layer.0/attention/self/Softmax
    """
    if schema:
        if output is not None:
            outputs.check_output(
                output,
                outputs.protected([source, source and storage.model_beside(source)], [against, baseline]),
            )
        _deliver(json_bytes(storage.report_schema()).decode(), output)
        return Status.FINE
    form = form or _FORMATS_BY_SUFFIX.get(output.suffix.lower() if output else "", "text")
    if (explain is not None or plan) and form != "text":
        raise InputError(f"{'--plan' if plan else '--explain'} answers in text, not in {form}")
    if (explain is not None) + plan + (against is not None) > 1:
        raise InputError("--explain, --plan and --against each replace the report: choose one")
    if against is not None and form == "json":
        raise InputError("--against answers in text, markdown or html, not in json")
    if source is None:
        source = storage.newest_report(Path())
        terminal.note(f"Showing {source}")
    own, older, hardware = Source(source), Source(against) if against else None, Hardware(device, arch, gpu)
    if output is not None:
        # A saved report's model is as much an input as the report, whether or not it is read.
        outputs.check_output(
            output,
            outputs.protected([own.model, older.model if older else None], [source, against, baseline]),
        )
    regression = None if baseline is None else _regression(own.model, own.saved, baseline)

    lines: list[Line] = []
    described = earlier = None
    if own.saved is not None and kernels is None and not plan and hardware.is_that_of(own.saved):
        content, sources = own.saved, own.kernels() if form == "html" else {}
    else:
        described, earlier = own.beside(older, hardware) if older else (own.described(hardware), None)
        content, sources = described.report, described.kernels
        lines += described.plan_lines() if plan else ()
    if gpu is not None and is_for_cpu(content):
        raise InputError("--gpu is a GPU's name, and these figures are for cpu: add --device cuda")
    if kernels is not None:
        _write_kernels(sources, ".c" if is_for_cpu(content) else ".cu", kernels, own.model)

    roofline = None if gpu is None else roofline_for(content["assumptions"], gpu)
    profile, commands, name = Profile(content, roofline), own.commands(content, described), content["model"]
    comparison = compare(content, earlier or older.like(content), str(against), roofline) if older else None
    verdict = list(regression_lines(regression)) if regression else []
    if form == "json":
        _deliver(json_bytes(content).decode(), output)
    elif form == "html":
        from onnxfuse._report.render.html import report_html

        _deliver(report_html(profile, commands, sources, comparison), output)
    elif form == "markdown" and comparison:
        _deliver(comparison_markdown(name, comparison, regression), output)
    elif form == "markdown":
        _deliver(report_markdown(profile, commands, regression), output)
    else:
        if explain is not None:
            lines = explanation(profile, commands, explain)
        elif not plan:
            lines = list(
                comparison_lines(name, comparison) if comparison else report_lines(profile, commands)
            )
        _deliver([*lines, "", *verdict] if verdict else lines, output)
    if output is not None or form != "text":
        (terminal.note if regression and regression.passed else terminal.alert)(*verdict)
    return Status.MISMATCH if regression and not regression.passed else Status.FINE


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
