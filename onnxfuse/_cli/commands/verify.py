"""onnxfuse verify"""

import dataclasses
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from onnxfuse._cli import outputs, terminal
from onnxfuse._cli.parameters import (
    ARCH,
    BASELINE,
    DATA,
    MIN_COSINE,
    PATH,
    QUIET,
    RANK_TIMEOUT,
    STORED_PRECISION,
    TUNING,
    parse_tolerances,
    shape_option,
)
from onnxfuse._cli.rank_files import joined_world, require_rank_field
from onnxfuse._cli.status import Status, explain, report_failure
from onnxfuse._support.errors import InputError, UnavailableError
from onnxfuse._support.files import for_rank, is_rank_pattern

if TYPE_CHECKING:
    from onnxfuse._cli.verification_files import Verdict
    from onnxfuse._verify.results import Verification

REPRODUCERS = Path("onnxfuse-reproducers")
_STANDARD_OUTPUT = Path("-")
_FOR_ONE_MODEL = ("against", "data", "record", "baseline", "tuning")


@click.command(short_help="Run a model on our kernels and check its outputs.")
@click.argument("target", metavar="MODEL|FOLDER", type=PATH)
@click.option(
    "--against", type=PATH, metavar="ORIGINAL", help="Compare with this model in unoptimized ONNX Runtime."
)
@DATA
@shape_option("Generate inputs, with this one of this shape.")
@click.option(
    "--seed", type=click.IntRange(0, 2**32), metavar="N", help="Generate inputs from this seed. [default: 0]"
)
@click.option(
    "--record",
    type=PATH,
    metavar="DIR",
    help="Add the inputs and the original's outputs to DIR, as golden data.",
)
@click.option(
    "--rtol", multiple=True, metavar="[OUTPUT=]X", callback=parse_tolerances, help="The relative tolerance."
)
@click.option(
    "--atol",
    multiple=True,
    metavar="[OUTPUT=]X",
    callback=parse_tolerances,
    help="The absolute tolerance, with nothing added.",
)
@click.option(
    "--min-cosine", type=MIN_COSINE, metavar="X", help="Judge each example of each output by its cosine."
)
@click.option(
    "--device",
    type=click.Choice(["cuda", "emulator", "cpu", "auto"]),
    help="Where to run. [default: cuda with a GPU, else emulator]",
)
@STORED_PRECISION
@ARCH
@TUNING
@BASELINE
@click.option("--junit", type=PATH, metavar="FILE", help="Write the results as JUnit XML too.")
@click.option(
    "--json",
    "json_path",
    type=PATH,
    metavar="FILE",
    help="Write them as JSON too, or with - to stdout instead.",
)
@click.option(
    "--reproducers",
    type=PATH,
    default=REPRODUCERS,
    show_default=True,
    metavar="DIR",
    help="Where a wrong fused op's reproducer goes.",
)
@click.option("--diagnose/--no-diagnose", default=True, help="Whether to look for the cause of a mismatch.")
@RANK_TIMEOUT
@QUIET
def verify(
    target: Path,
    rtol: list[tuple[str | None, float]],
    atol: list[tuple[str | None, float]],
    min_cosine: float | None,
    junit: Path | None,
    json_path: Path | None,
    rank_timeout: float | None,
    **options: Any,
) -> Status:
    """Run MODEL, fused or plain, on our kernels and check its outputs.

    They are compared with golden data, or with ORIGINAL. With neither, they are compared with MODEL
    itself in ONNX Runtime, on generated inputs. The fused file must work in stock ONNX Runtime too.
    It says what it did not exercise. On a mismatch it names the first wrong fused op or
    simplification. FOLDER stands for every .onnx file below it. Under mpiexec, {rank} in a name
    stands for each rank's number.

    A built model, or the folder that `onnxfuse build` wrote, runs in stock ONNX Runtime with its
    library. It needs ORIGINAL or golden data.

    \b
    Example:
      onnxfuse verify model.fused.onnx --against model.onnx --junit results.xml
      onnxfuse verify deploy --against model.onnx
    """
    from onnxfuse._cli.verification_files import verdicts_json, verdicts_junit
    from onnxfuse._cli.verification_text import tally_line
    from onnxfuse._verify.data.golden_data import find_models
    from onnxfuse._verify.tolerance import Setting

    prints_text = json_path != _STANDARD_OUTPUT
    if is_rank_pattern(target):
        junit, json_path = _join_ranks(junit, json_path, rank_timeout, options)
    models = [target] if is_rank_pattern(target) else find_models(target)
    if len(models) > 1 and (name := next((x for x in _FOR_ONE_MODEL if options[x]), None)):
        raise InputError(f"--{name} is for one model, and {target} holds {len(models)}: name one")
    _check_destinations([x for x in (junit, prints_text and json_path) if x], models, options)
    cosines: list[tuple[str | None, float]] = [(None, min_cosine)] if min_cosine else []
    given = [("rtol", rtol), ("atol", atol), ("min_cosine", cosines)]
    options["tolerances"] = [
        Setting(output, key, x, is_flag=True) for key, pairs in given for output, x in pairs
    ]
    verdicts = list(verify_each(models, options, prints_text))
    statuses = Counter(x.status for x in verdicts)
    if len(models) > 1 and prints_text and (max(statuses) or not terminal.is_quiet()):
        terminal.show("", tally_line(statuses))
    if junit:
        outputs.write_output(junit, verdicts_junit(verdicts))
    if not prints_text:
        terminal.show(*verdicts_json(verdicts).decode().splitlines())
    elif json_path:
        outputs.write_output(json_path, verdicts_json(verdicts))
    return max(statuses)


def verify_each(
    models: Sequence[Path], options: dict[str, Any], prints_text: bool = True
) -> Iterator["Verdict"]:
    from onnxfuse._cli.verification_files import Verdict

    for number, model in enumerate(models, 1):
        start, place = time.monotonic(), f" ({number} of {len(models)})" * (len(models) > 1)
        try:
            verification = _verify_one(model, place, {**options, "others": models}, prints_text)
        except Exception as error:
            status = report_failure(error, about=model if len(models) > 1 else None)
            yield Verdict(model, status, time.monotonic() - start, explain(error)[0])
            # One bad model does not hide the others, but what the machine lacks is the same for all.
            if isinstance(error, UnavailableError):
                return
        else:
            yield Verdict(
                model,
                Status.FINE if verification.passed else Status.MISMATCH,
                time.monotonic() - start,
                verification,
            )


def _verify_one(model: Path, place: str, options: dict[str, Any], prints_text: bool) -> "Verification":
    from onnxfuse._cli.verification_text import diagnosis_lines, verification_lines
    from onnxfuse._verify.verify_model import reach_verdict

    with terminal.progress(f"Verifying {model}{place}") as on_step, outputs.writing(options.get("record")):
        verification, diagnose = reach_verdict(model, on_step, **options)
    if prints_text and not (verification.is_unremarkable and terminal.is_quiet()):
        terminal.show(*verification_lines(verification))
    if diagnose is None:
        return verification
    with terminal.progress("Looking for the cause") as on_step:
        diagnosis = diagnose(on_step)
    if prints_text:
        terminal.show("", *diagnosis_lines(diagnosis))
    return dataclasses.replace(verification, diagnosis=diagnosis)


def _join_ranks(
    junit: Path | None, json_path: Path | None, timeout: float | None, options: dict[str, Any]
) -> list[Path | None]:
    """Returns this rank's two files."""
    if options["record"]:
        raise InputError("--record takes the unsplit model")
    for option, path in (("--junit", junit), ("--json", json_path)):
        if path:
            require_rank_field(path, option)
    joined = joined_world(timeout)
    options["rank_timeout"] = joined.timeout
    return [path and for_rank(path, joined.ranks.own) for path in (junit, json_path)]


def _check_destinations(files: list[Path], models: Sequence[Path], options: dict[str, Any]) -> None:
    if len({x.resolve() for x in files}) < len(files):
        raise InputError("--junit and --json name the same file")
    if options["record"] and options["record"].exists() and not options["record"].is_dir():
        raise InputError(f"cannot record to {options['record']}: it is not a folder")
    for path in files:
        data = [options[x] for x in ("data", "record", "baseline", "tuning")]
        outputs.check_output(path, outputs.protected([*models, options["against"]], data))
