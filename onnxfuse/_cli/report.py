"""onnxfuse report"""

from pathlib import Path

import click

from onnxfuse._cli import outputs, terminal
from onnxfuse._cli.parameters import PATH
from onnxfuse._errors import InputError
from onnxfuse._json_files import json_bytes
from onnxfuse._report import storage
from onnxfuse._report.schema import Report
from onnxfuse._report.text import report_text
from onnxfuse._report.wording import counted


@click.command(short_help="Show what was fused, what was not, and why.")
@click.argument("source", metavar="[MODEL]", type=PATH, required=False)
@click.option("--format", "form", type=click.Choice(["text", "json"]), default="text", show_default=True)
@click.option("-o", "--output", type=PATH, metavar="FILE", help="Write the report here, not to stdout.")
@click.option("--kernels", type=PATH, metavar="DIR", help="Write each kernel to DIR as a self-contained .cu.")
@click.option("--arch", metavar="ARCH", help="The GPU architecture to plan for. [default: sm_80]")
def report(
    source: Path | None, form: str, output: Path | None, kernels: Path | None, arch: str | None
) -> None:
    """Show what was fused, what was not, and why.

    MODEL is a fused model, a saved report, or a plain model, for which this is a dry run. Without
    it, the newest report in the current folder is shown.

    \b
    Example:
      onnxfuse report model.fused.onnx --kernels kernels/
    """
    if source is None:
        source = storage.newest_report(Path())
        terminal.note(f"Showing {source}")
    saved = storage.read_report(source) if storage.looks_like_report(source) else None
    model = source if saved is None else _model_beside(source)
    if output is not None:
        # A saved report's model is as much an input as the report, whether or not it is read.
        outputs.check_output(output, [source])
        outputs.check_output(output, outputs.files_of_model(model) if model.is_file() else [])

    if saved is not None and kernels is None and arch in (None, saved["assumptions"]["arch"]):
        content = saved
    else:
        if saved is not None and not model.is_file():
            raise InputError(f"--kernels and --arch need a model, and {source} has none beside it: name one")
        content, sources = _describe(model, arch, saved)
        if kernels is not None:
            _write_kernels(sources, kernels, model)

    rendered = json_bytes(content).decode() if form == "json" else report_text(content)
    if output is None:
        terminal.show(*rendered.splitlines())
    else:
        outputs.write_output(output, rendered.encode())
        terminal.note(f"Wrote {output}")


def _model_beside(saved_report: Path) -> Path:
    return saved_report.with_name(saved_report.name.removesuffix(".report.json") + ".onnx")


def _describe(model: Path, arch: str | None, saved: Report | None) -> tuple[Report, dict[str, str]]:
    from onnxfuse._optimize import ARCHITECTURES, describe

    if arch is not None and arch not in ARCHITECTURES:
        raise InputError(f"--arch {arch} is not one of {', '.join(ARCHITECTURES)}")
    with terminal.progress(f"Planning {model}"):
        if saved is None:
            description = describe(model, arch=arch or "sm_80")
        else:
            assumed = saved["assumptions"]
            shapes = {name: tuple(shape) for name, shape in assumed["shapes"].items()}
            description = describe(model, arch or assumed["arch"], assumed["precision"], shapes)
    return description.report, description.kernels


def _write_kernels(sources: dict[str, str], folder: Path, model: Path) -> None:
    with outputs.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    files = {folder / f"{name}.cu": source for name, source in sources.items()}
    inputs = list(outputs.files_of_model(model))
    for path in files:
        outputs.check_output(path, inputs)
    for path, source in files.items():
        outputs.write_output(path, source.encode())
    terminal.note(f"Wrote {counted(len(files), 'kernel')} to {folder}")
