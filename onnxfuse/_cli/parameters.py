"""Parameter types that the commands share."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from onnxfuse._cli import terminal
from onnxfuse._support.kinds import KINDS
from onnxfuse._support.precision import PRECISIONS

# Whoever opens a file says what is wrong with it, in the same words as the Python interface.
PATH = click.Path(path_type=Path, readable=False)
PRECISION = click.Choice(PRECISIONS)
DEVICE = click.Choice(["cuda", "emulator", "cpu", "auto"])
STORED_PRECISION = click.option(
    "--precision", type=PRECISION, help="[default: the one stored in MODEL, else fp32]"
)
SESSION_DEVICE = click.option(
    "--device", type=DEVICE, default="auto", help="[default: cuda with a GPU, else cpu]"
)
ARCH = click.option(
    "--arch",
    metavar="ARCH",
    help="What to emulate, or sm_90 to do without Hopper's own kernels. [default: the GPU's own]",
)
TUNING = click.option("--tuning", type=PATH, metavar="FILE", help="A file from onnxfuse tune.")
DATA = click.option(
    "--data",
    type=PATH,
    metavar="PATH",
    help="Real inputs: a test_data_set folder or its parent, an .npz or an .npy.",
)
BASELINE = click.option(
    "--baseline",
    type=PATH,
    metavar="REPORT",
    help="Fail if a fusion of this saved report is lost, or launches or bytes grow.",
)
QUIET = click.option(
    "-q",
    "--quiet",
    is_flag=True,
    expose_value=False,
    is_eager=True,
    callback=lambda _, __, is_given: terminal.be_quiet() if is_given else None,
    help="Print no progress, and nothing about what went well.",
)

_MOST_SECONDS = 86400
_Command = TypeVar("_Command", bound=Callable[..., Any])


class _Number(click.FloatRange):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        return self.fail(f"{value} is not a number.", param, ctx) if math.isnan(number) else number


MIN_COSINE = _Number(0, 1, min_open=True, max_open=True)
SECONDS = _Number(0, _MOST_SECONDS, min_open=True)
RANK_TIMEOUT = click.option(
    "--rank-timeout",
    type=SECONDS,
    metavar="SECONDS",
    help="How long one rank waits for another before all give up. [default: 60 to start, then 600]",
)


def parse_shapes(
    context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]
) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    for text in texts:
        # An input's name may itself hold "=".
        name, _, sizes = text.rpartition("=")
        if not name or not re.fullmatch(r"[0-9]{1,18}(x[0-9]{1,18})*", sizes):
            raise click.BadParameter(f"{text!r} is not an input's name and sizes, such as input_ids=1x128.")
        if name in shapes:
            raise click.BadParameter(f"{name!r} is given twice.")
        shapes[name] = tuple(map(int, sizes.split("x")))
    return shapes


def shape_option(meaning: str) -> Callable[[_Command], _Command]:
    return click.option(
        "--shape", "shapes", multiple=True, metavar="NAME=1x128", callback=parse_shapes, help=meaning
    )


def parse_tolerances(
    context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]
) -> list[tuple[str | None, float]]:
    pairs = []
    for text in texts:
        name, equals, number = text.rpartition("=")
        if not re.fullmatch(r"([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?", number) or math.isinf(
            float(number)
        ):
            raise click.BadParameter(
                f"{text!r} is not a number, or an output's name and one, such as logits=1e-2."
            )
        pairs.append((name if equals else None, float(number)))
    return pairs


def parse_requirements(
    context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]
) -> dict[str, int]:
    requirements: dict[str, int] = {}
    for text in texts:
        kind, equals, count = text.partition("=")
        if kind not in KINDS or (equals and not re.fullmatch(r"[0-9]{1,9}", count)):
            raise click.BadParameter(
                f"{text!r} is not a kind and a count, such as attention=12. The kinds are {', '.join(KINDS)}."
            )
        requirements[kind] = max(int(count or 1), requirements.get(kind, 0))
    return requirements


def timing_options(command: _Command) -> _Command:
    """What to time a model on, and with which kernels."""
    options = [
        shape_option("An input's shape. Repeat for more inputs. [default: those in MODEL's report]"),
        DATA,
        STORED_PRECISION,
        ARCH,
        QUIET,
    ]
    for option in reversed(options):
        command = option(command)
    return command
