"""Results go to stdout, everything else to stderr. No text is ever read as markup."""

import contextlib
import io
import logging
import os
import sys
from collections.abc import Callable, Iterator
from typing import TextIO

from rich.console import Console
from rich.text import Text

from onnxfuse._errors import OnnxfuseError
from onnxfuse._report.wording import printable

# Plain text, or pieces of it with a rich style each.
Line = str | list[tuple[str, str]]


def show(*lines: Line) -> None:
    try:
        _write(sys.stdout, lines)
    except OSError as error:
        raise OnnxfuseError(f"cannot write to standard output: {error.strerror}") from error


def note(*lines: Line) -> None:
    # With stderr gone there is nowhere left to say so.
    with contextlib.suppress(OSError):
        _write(sys.stderr, lines)


def complain(severity: str, message: str) -> None:
    one_line = " ".join(filter(None, map(str.strip, message.split("\n"))))
    note([(f"{severity}: ", "bold red" if severity == "error" else "yellow"), (one_line, "")])


@contextlib.contextmanager
def progress(activity: str) -> Iterator[None]:
    """Show a spinner while the block runs, if a person is watching."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield
        return
    with Console(stderr=True).status(Text(printable(activity)), spinner="line"):
        yield


@contextlib.contextmanager
def progress_bar(activity: str, total: float) -> Iterator[Callable[[float], None]]:
    """Yields a function that takes how much of `total` is done."""
    from rich.progress import Progress

    is_watched = sys.stderr is not None and sys.stderr.isatty()
    with Progress(console=Console(stderr=True), transient=True, disable=not is_watched) as bar:
        task = bar.add_task(activity, total=total)
        yield lambda done: bar.update(task, completed=done)


@contextlib.contextmanager
def prepared() -> Iterator[None]:
    """Escape what the terminal's encoding lacks, and print logged warnings as our own."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    handler = _WarningPrinter(logging.WARNING)
    logging.getLogger().addHandler(handler)
    try:
        yield
    finally:
        logging.getLogger().removeHandler(handler)


class _WarningPrinter(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        complain("warning", record.getMessage())


def _write(stream: TextIO | None, lines: tuple[Line, ...]) -> None:
    if stream is None:
        return
    try:
        stream.write("".join(_rendered(stream, line) + "\n" for line in lines))
        stream.flush()
    except OSError as error:
        # Python would try the unwritten text again on exit, and print a traceback.
        with open(os.devnull, "w") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), stream.fileno())
        # A reader that has seen enough, as `head` has, must not change the exit status.
        if not isinstance(error, BrokenPipeError):
            raise


def _rendered(stream: TextIO, line: Line) -> str:
    if isinstance(line, str):
        return printable(line)
    console = Console(file=stream, soft_wrap=True)
    with console.capture() as capture:
        console.print(Text.assemble(*((printable(text), style) for text, style in line)), end="")
    return capture.get()
