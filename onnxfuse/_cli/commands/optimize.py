"""onnxfuse optimize"""

import contextlib
from pathlib import Path

import click

from onnxfuse._cli import outputs, terminal
from onnxfuse._cli.commands.verify import REPRODUCERS, verify_each
from onnxfuse._cli.folders import require_file
from onnxfuse._cli.parameters import (
    DEVICE,
    MIN_COSINE,
    PATH,
    QUIET,
    parse_requirements,
    shape_option,
)
from onnxfuse._cli.rank_files import files_of, require_rank_field
from onnxfuse._cli.status import Status
from onnxfuse._report.commands import Commands
from onnxfuse._report.profile import Profile
from onnxfuse._report.render.lines import indented
from onnxfuse._report.render.text import advice_lines, summary_lines
from onnxfuse._report.requirements import unmet_requirements
from onnxfuse._report.storage import report_path
from onnxfuse._support.errors import InputError
from onnxfuse._support.files import for_rank, is_rank_pattern
from onnxfuse._support.gc import collector_paused
from onnxfuse._support.kinds import KINDS, WINDOWS
from onnxfuse._support.precision import AUTO, PRECISIONS

_WHY_THIS_DEVICE = {
    "cuda": "These are a GPU's figures. --device cpu gives this processor's.",
    "emulator": "No GPU can be used, so a GPU's kernels are emulated. --device cpu is for this processor.",
    "cpu": "The CUDA extra is not installed, so the device is cpu.",
}


@click.command(short_help="Write a fused model and its report.")
@click.argument("model", type=PATH)
@click.option(
    "-o", "--output", type=PATH, metavar="OUT", help="The fused model. [default: MODEL's name, .fused.onnx]"
)
@click.option(
    "--device",
    type=DEVICE,
    help="What the report counts for and --verify runs on. The fused model is the same for all, "
    "except with --precision auto. [default: a GPU if the CUDA extra is installed, else cpu; for auto, a GPU "
    "that is present]",
)
@click.option(
    "--precision",
    type=click.Choice([*PRECISIONS, AUTO]),
    help="How sessions compute a float32 model, unless they are told otherwise. auto finds each region's "
    "fastest format that meets a tolerance on --data. [default: fp32]",
)
@click.option(
    "--data",
    type=PATH,
    metavar="DIR",
    help="Real inputs for auto: a folder of .npz files or test_data_set folders.",
)
@click.option(
    "--min-cosine", type=MIN_COSINE, metavar="X", help="For auto: each output's least cosine with MODEL's."
)
@click.option(
    "--rtol", type=click.FloatRange(0), metavar="X", help="For auto: each element's relative tolerance."
)
@click.option(
    "--atol", type=click.FloatRange(0), metavar="X", help="For auto: each element's absolute tolerance."
)
@shape_option("An input's shape to plan and count for. It stays dynamic. Repeat for more inputs.")
@click.option(
    "--only",
    multiple=True,
    type=click.Choice(KINDS),
    metavar="KIND",
    help=f"Fuse only this kind: {', '.join(KINDS)}. Repeat for more.",
)
@click.option("--skip", multiple=True, metavar="KIND|ID", help="Leave these fusions as single-op kernels.")
@click.option(
    "--fallback",
    multiple=True,
    metavar="KIND|ID",
    help="Leave these fusions to ONNX Runtime. A fused MODEL keeps its own, unless one of these is none.",
)
@click.option(
    "--require",
    "requirements",
    multiple=True,
    metavar="KIND=COUNT",
    callback=parse_requirements,
    help="Write nothing and exit with 1 unless at least COUNT fusions of KIND get kernels.",
)
@click.option("--inline", is_flag=True, help="Write no local functions, for runtimes that reject them.")
@click.option(
    "--windows",
    type=click.Choice(WINDOWS),
    help="When a collective overlaps its GEMMs. [default: auto, which is where that pays]",
)
@click.option(
    "--ranks",
    type=click.IntRange(1, 1024),
    metavar="N",
    help="How many ranks run a tensor-parallel model. [default: what its files say]",
)
@click.option("--verify", is_flag=True, help="Then run the fused model and compare it with MODEL.")
@QUIET
def optimize(
    model: Path,
    output: Path | None,
    device: str | None,
    precision: str | None,
    data: Path | None,
    min_cosine: float | None,
    rtol: float | None,
    atol: float | None,
    shapes: dict[str, tuple[int, ...]],
    only: tuple[str, ...],
    skip: tuple[str, ...],
    fallback: tuple[str, ...],
    requirements: dict[str, int],
    inline: bool,
    windows: str | None,
    ranks: int | None,
    verify: bool,
) -> Status:
    """Fuse MODEL, and write the fused model with a JSON report beside it.

    Needs no GPU and no compiler, except for --verify and auto. With {rank} in its name, MODEL stands for
    all the files of a tensor-parallel model.

    \b
    Example:
      onnxfuse optimize model.onnx --shape input_ids=1x128 --verify
      onnxfuse optimize model.onnx --precision auto --data samples --min-cosine 0.999
    """
    _require_a_goal(precision, data, [min_cosine, rtol, atol])
    require_file(model)
    output = output or outputs.beside(model, ".fused.onnx")
    # Calibration opens one session after another, and only the collector frees them.
    pause = contextlib.nullcontext() if precision == AUTO else collector_paused(is_last_work=not verify)
    with terminal.progress(f"Optimizing {model}") as on_step, pause:
        import onnxfuse
        from onnxfuse._graph.io.load import MappedPath
        from onnxfuse._targets.registry import default_verify_device

        files = _rank_files(model, output, ranks, verify) if is_rank_pattern(model) else {model: output}
        chosen = device or (AUTO if precision == AUTO else default_verify_device() if verify else None)
        # A missing model is the better thing to complain of, and loading it will.
        if all(map(Path.exists, files)):
            _check_destinations(files, data)
        results = {
            destination: onnxfuse.optimize(
                MappedPath(source),
                device=chosen,
                precision=precision,
                shapes=shapes or None,
                only=only,
                skip=skip,
                fallback=fallback,
                inline=inline,
                windows=windows,
                ranks=(ranks or len(files)) if is_rank_pattern(model) else ranks,
                data=data,
                min_cosine=min_cosine,
                rtol=rtol,
                atol=atol,
                progress=on_step,
            )
            for source, destination in files.items()
        }
        reports = [x.report for x in results.values()]
        commands = Commands.of(reports[0], str(model), str(model))
        report = next((x for x in reports if unmet_requirements(x, requirements, commands)), reports[0])
        unmet = unmet_requirements(report, requirements, commands)
        if not unmet:
            for destination, result in results.items():
                with outputs.writing(destination):
                    result.save(destination)
    if unmet:
        terminal.show(*summary_lines(Profile(report)), *unmet, "Nothing was written.")
        return Status.MISMATCH
    counted_on = report["assumptions"]["device"]
    terminal.tell(*summary_lines(profile := Profile(report)))
    if not is_rank_pattern(model):
        terminal.tell(*advice_lines(profile, commands._replace(model=str(output))), "")
    if device is None and chosen not in ("cuda", AUTO):
        terminal.tell(indented(0, _WHY_THIS_DEVICE[counted_on]))
    terminal.tell(*(indented(0, f"Wrote {x} and {report_path(x)}") for x in results))
    if not verify:
        return Status.FINE

    terminal.tell("")
    options = {"against": model, "shapes": shapes, "device": counted_on, "reproducers": REPRODUCERS}
    options |= {"data": data, "shapes": {}} if data else {}
    (verdict,) = verify_each([output], options)
    return verdict.status


def _require_a_goal(precision: str | None, data: Path | None, tolerances: list[float | None]) -> None:
    has_tolerance = any(x is not None for x in tolerances)
    if precision != AUTO and (data or has_tolerance):
        raise InputError("--data, --min-cosine, --rtol and --atol are for --precision auto")
    if precision == AUTO and not data:
        raise InputError(
            "--precision auto needs real inputs in --data: it does not guess from generated ones"
        )
    if precision == AUTO and not has_tolerance:
        raise InputError("--precision auto needs a tolerance: --min-cosine 0.999, say, or --rtol and --atol")


def _rank_files(model: Path, output: Path, count: int | None, verify: bool) -> dict[Path, Path]:
    if verify:
        raise InputError("--verify runs in one process: afterwards, start onnxfuse verify with mpiexec")
    require_rank_field(output, "--output")
    return {path: for_rank(output, rank) for rank, path in enumerate(files_of(model, count))}


def _check_destinations(files: dict[Path, Path], data: Path | None) -> None:
    for output in files.values():
        outputs.check_output(output, files)
    # Only a file that is already there can be one of the model's, and listing those means loading it.
    existing = [path for x in files.values() for path in (x, report_path(x)) if path.exists()]
    inputs = list(outputs.protected(files, [data])) if existing else []
    for path in existing:
        outputs.check_output(path, inputs)
        if outputs.is_stream(path):
            raise InputError(f"cannot write {path}: it is not a regular file")
