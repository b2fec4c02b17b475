"""Lines for a terminal, and wrapping them to its width.

rich's `Text.wrap` breaks or crops a word that is longer than the line, and a node's name must stay whole.
"""

import math
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from rich.cells import cell_len

from onnxfuse._report.render.wording import printable

# Plain text, or pieces of it with a rich style each.
Pieces = list[tuple[str, str]]


class Prose(NamedTuple):
    """A line that may be wrapped. What does not fit goes on under the start of `text`."""

    lead: Pieces
    text: str
    style: str = ""
    is_list: bool = False  # then it is wrapped at its commas, where possible


Line = str | Pieces | Prose

_LEAST_ROOM = 24


def wrapped(line: Line, width: int | None) -> Iterator[Pieces]:
    """The rows of `line`, with control characters escaped. A long name stays whole, for copying."""
    if not isinstance(line, Prose):
        yield [(printable(text), style) for text, style in ([(line, "")] if isinstance(line, str) else line)]
        return
    lead, text = [(printable(text), style) for text, style in line.lead], printable(line.text)
    indent = sum(cell_len(piece) for piece, _ in lead)
    rows, room = [""], max(width - indent, _LEAST_ROOM) if width else math.inf
    parts = re.split(r"(?<=,)(?= )", text) if line.is_list else [text]
    for word in (
        x for part in parts for x in ([part] if cell_len(part) <= room else re.findall(r" *[^ ]+", part))
    ):
        if rows[-1] and cell_len(rows[-1] + word) > room:
            rows.append(word.lstrip())
        else:
            rows[-1] += word
    for number, row in enumerate(rows):
        yield [*([(" " * indent, "")] if number else lead), (row, line.style)]


def indented(depth: int, text: str, style: str = "") -> Prose:
    return Prose([(" " * depth, "")], text, style)


def plain_text(lines: Iterable[Line], width: int | None = None) -> str:
    return "".join(
        "".join(text for text, _ in row).rstrip() + "\n" for line in lines for row in wrapped(line, width)
    )
