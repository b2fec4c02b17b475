"""Helpers that format lines of C."""

from collections.abc import Iterable


def indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" if line else "" for line in lines]


def braced(opening: str, lines: Iterable[str], closing: str = "}") -> list[str]:
    return [f"{opening} {{".lstrip(), *indented(lines), closing]
