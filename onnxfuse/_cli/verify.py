"""onnxfuse verify"""

from collections import Counter
from pathlib import Path

import click

from onnxfuse._cli import terminal
from onnxfuse._cli.parameters import ARCH, PATH, PRECISION, TUNING
from onnxfuse._cli.status import Status, report_failure
from onnxfuse._errors import InputError, UnavailableError


@click.command(short_help="Run a model on our kernels and check its outputs.")
@click.argument("target", metavar="MODEL|FOLDER", type=PATH)
@click.option(
    "--against", type=PATH, metavar="ORIGINAL", help="Compare with this model in unoptimized ONNX Runtime."
)
@click.option(
    "--data", type=PATH, metavar="DIR", help="A test_data_set folder, or its parent. [default: beside MODEL]"
)
@click.option(
    "--device",
    type=click.Choice(["cuda", "emulator", "cpu", "auto"]),
    help="Where to run. [default: cuda with a GPU, else emulator]",
)
@click.option("--precision", type=PRECISION, help="[default: the one stored in MODEL, else tf32]")
@ARCH
@TUNING
def verify(
    target: Path,
    against: Path | None,
    data: Path | None,
    device: str | None,
    precision: str | None,
    arch: str | None,
    tuning: Path | None,
) -> Status:
    """Run MODEL, fused or plain, on our kernels and check its outputs.

    They are compared with golden data in ONNX's test layout, or with ORIGINAL. With neither, they
    are compared with MODEL itself in ONNX Runtime, on generated inputs. FOLDER stands for every
    .onnx file below it.

    \b
    Example:
      onnxfuse verify model.fused.onnx --against model.onnx
    """
    from onnxfuse._cli.verification_text import tally_line, verification_lines
    from onnxfuse._verify.golden_data import find_models
    from onnxfuse._verify.verify_model import verify_model

    models = find_models(target)
    if len(models) > 1 and (against or data):
        raise InputError(
            f"--against and --data are for one model, and {target} holds {len(models)}: name one"
        )
    statuses: Counter[Status] = Counter()
    for model in models:
        try:
            with terminal.progress(f"Verifying {model}"):
                verification = verify_model(
                    model,
                    against=against,
                    data=data,
                    device=device,
                    precision=precision,
                    arch=arch,
                    tuning=tuning,
                )
        except Exception as error:
            # One bad model does not hide the others, but what the machine lacks is the same for all.
            if len(models) == 1 or isinstance(error, UnavailableError):
                raise
            statuses[report_failure(error, about=model)] += 1
        else:
            terminal.show(*verification_lines(verification))
            statuses[Status.FINE if verification.passed else Status.MISMATCH] += 1
    if len(models) > 1:
        terminal.show("", tally_line(statuses))
    return max(statuses)
