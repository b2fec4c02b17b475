"""The command-line options that several benchmarks share."""

import dataclasses
import json
from collections.abc import Iterable, Sequence
from pathlib import Path

import click

from benchmarks.workloads.case import Case
from onnxfuse._support.files import write_whole

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)


def _in_a_folder(context: click.Context, parameter: click.Parameter, path: Path | None) -> Path | None:
    if path and not path.parent.is_dir():
        raise click.BadParameter(f"there is no folder {path.parent}")
    return path


JSON = click.option(
    "--json",
    "json_file",
    type=click.Path(dir_okay=False, path_type=Path),
    callback=_in_a_folder,
    help="Write all figures.",
)
ONLY = click.option(
    "--only", multiple=True, metavar="SUBSTRING", help="Run the cases whose names hold it. Repeat for more."
)


def selected(cases: Iterable[Case], only: Sequence[str]) -> list[Case]:
    cases = list(cases)
    if found := [x for x in cases if any(part in x.name for part in only or [""])]:
        return found
    raise click.UsageError("No case has such a name. The cases: " + ", ".join(x.name for x in cases))


def write_json(path: Path | None, figures: object) -> None:
    if path:
        write_whole(path, json.dumps(figures, indent=1, default=dataclasses.asdict).encode())
