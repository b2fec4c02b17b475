"""Lines for a terminal, and folding them to its width."""

import math
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from rich.cells import cell_len

from onnxfuse._report.render.wording import printable

# Plain text, or pieces of it with a rich style each.
Pieces = list[tuple[str, str]]


class Prose(NamedTuple):
    """A line that may be folded. What does not fit goes on under the start of `text`."""

    lead: Pieces
    text: str
    style: str = ""
    is_list: bool = False  # then it is folded at its commas, where that will do


Line = str | Pieces | Prose

_LEAST_ROOM = 24


def folded(line: Line, width: int | None) -> Iterator[Pieces]:
    """With every control character spelled out. A long name stays whole, so that it can be copied."""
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
        "".join(text for text, _ in row).rstrip() + "\n" for line in lines for row in folded(line, width)
    )
