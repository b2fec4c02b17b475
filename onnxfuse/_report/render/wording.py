"""Numbers and untrusted names, as text for a terminal."""

from collections.abc import Mapping, Sequence


def printable(text: str) -> str:
    """Spell out control characters, so that a name from a model cannot drive the terminal."""
    return "".join(
        character if character.isprintable() else character.encode("unicode_escape").decode("ascii")
        for character in text
    )


def counted(count: int, noun: str) -> str:
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}{'es' if noun.endswith('ch') else 's'}"


def quantity(amount: int, unit: str) -> str:
    """1234567 and "B" give "1.2 MB"."""
    if amount < 1000:
        return f"{amount} {unit}"
    power = next((power for power in range(1, 5) if round(amount / 1000**power, 1) < 1000), 5)
    return f"{amount / 1000**power:.1f} {'kMGTP'[power - 1]}{unit}"


def duration(nanoseconds: float) -> str:
    """With three digits: 1234567 gives "1.23 ms"."""
    rounded = float(f"{nanoseconds:.3g}")
    size, unit = next(x for x in ((1e9, "s"), (1e6, "ms"), (0, "us")) if rounded >= x[0])
    value = rounded / (size or 1e3)
    return f"{value:,.{0 if value >= 100 or not value else 1 if value >= 10 else 2}f} {unit}"


def percent(share: float) -> str:
    if 0 < share < 0.0005:
        return "<0.1%"
    return f"{share:.1%}" if 0 < share < 0.0995 else f"{share:.0%}"


def shape_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def shapes_text(shapes: Mapping[str, Sequence[int]], at_most: int = 6) -> str:
    """In the syntax of `--shape`. A decoder has dozens of inputs, so the rest are only counted."""
    listed = [f"{name}={shape_text(shape)}" for name, shape in shapes.items()]
    if len(listed) > at_most:
        listed[at_most - 1 :] = [f"and {len(listed) - at_most + 1} more"]
    return ", ".join(listed) or "no inputs"


def tolerance_text(stated: Mapping[str, object]) -> str:
    names = {"min_cosine": "cosine", "rtol": "rtol", "atol": "atol"}
    return " and ".join(f"{name} of {stated[key]}" for key, name in names.items() if key in stated)


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """A table whose first and last columns are text, and the others figures."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:-1], widths[1:]), row[-1]] for row in rows)
    return ["  ".join(cells).rstrip() for cells in lines]
