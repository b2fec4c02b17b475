"""Results go to stdout, everything else to stderr. No text is ever read as markup."""

import contextlib
import contextvars
import io
import logging
import os
import shutil
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TextIO

from rich.console import Console
from rich.text import Text

from onnxfuse._report.render.lines import Line, Pieces, wrapped
from onnxfuse._report.render.wording import printable
from onnxfuse._support.errors import OnnxfuseError

_quiet = contextvars.ContextVar("quiet", default=False)
# In a log there is no spinner, so work says what it is doing this often.
_SECONDS_UNSAID = 15


def be_quiet() -> None:
    _quiet.set(True)


def is_quiet() -> bool:
    return _quiet.get()


def show(*lines: Line) -> None:
    try:
        _write(sys.stdout, lines)
    except OSError as error:
        raise OnnxfuseError(f"cannot write to standard output: {error.strerror}") from error


def stream(pieces: Iterable[str]) -> None:
    """Shows text as it comes, and ends its line. Of the control characters, only newlines and tabs stay."""
    has_begun = False
    try:
        for piece in pieces:
            print("".join(x if x in "\n\t" else printable(x) for x in piece), end="", flush=True)
            has_begun = True
    except OSError as error:
        _close(sys.stdout)
        if not isinstance(error, BrokenPipeError):
            raise OnnxfuseError(f"cannot write to standard output: {error.strerror}") from error
    finally:
        if has_begun:
            show("")


def tell(*lines: Line) -> None:
    """A summary of work that went well."""
    if not is_quiet():
        show(*lines)


def note(*lines: Line) -> None:
    if not is_quiet():
        alert(*lines)


def alert(*lines: Line) -> None:
    # With stderr gone there is nowhere left to say so.
    with contextlib.suppress(OSError):
        _write(sys.stderr, lines)


def complain(severity: str, message: str) -> None:
    one_line = " ".join(filter(None, map(str.strip, message.split("\n"))))
    alert([(f"{severity}: ", "bold red" if severity == "error" else "yellow"), (one_line, "")])


@contextlib.contextmanager
def progress(activity: str) -> Iterator[Callable[[str], None]]:
    """Shows a spinner and a clock while the block runs. Yields a function that takes the present step."""
    if not _is_watched():
        with _logged_progress(activity) as on_step:
            yield on_step
        return
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn("line"), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as spinner:
        task = spinner.add_task(printable(activity))
        yield lambda step: spinner.update(task, description=printable(f"{activity}: {step}"))


@contextlib.contextmanager
def _logged_progress(activity: str) -> Iterator[Callable[[str], None]]:
    line, is_done = activity, threading.Event()

    def on_step(step: str) -> None:
        nonlocal line
        line = f"{activity}: {step}"

    def say() -> None:
        while not is_done.wait(_SECONDS_UNSAID):
            alert(f"{line}...")

    if is_quiet():
        is_done.set()
    (speaker := threading.Thread(target=say, daemon=True)).start()
    try:
        yield on_step
    finally:
        is_done.set()
        speaker.join()


def _is_watched() -> bool:
    return not is_quiet() and sys.stderr is not None and sys.stderr.isatty()


@contextlib.contextmanager
def progress_bar(activity: str, total: float) -> Iterator[Callable[[float], None]]:
    """Yields a function that takes how much of `total` is done."""
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, disable=not _is_watched()) as bar:
        task = bar.add_task(activity, total=total)
        yield lambda done: bar.update(task, completed=done)


@contextlib.contextmanager
def prepared() -> Iterator[None]:
    """Escape what the terminal's encoding lacks, and print logged warnings as our own."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    handler, loud = _WarningPrinter(logging.WARNING), _quiet.set(False)
    logging.getLogger().addHandler(handler)
    try:
        yield
    finally:
        logging.getLogger().removeHandler(handler)
        _quiet.reset(loud)


class _WarningPrinter(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        complain("warning", record.getMessage())


def _write(stream: TextIO | None, lines: tuple[Line, ...]) -> None:
    if stream is None:
        return
    try:
        width = _width(stream)
        console = Console(
            file=stream, soft_wrap=True, color_system=None if os.environ.get("NO_COLOR") else "auto"
        )
        stream.write(
            "".join(_rendered(console, row) + "\n" for line in lines for row in wrapped(line, width))
        )
        stream.flush()
    except OSError as error:
        _close(stream)
        # A reader that has seen enough, as `head` has, must not change the exit status.
        if not isinstance(error, BrokenPipeError):
            raise


def _close(stream: TextIO) -> None:
    """Python would try the unwritten text again on exit, and print a traceback."""
    with open(os.devnull, "w") as nowhere:  # noqa: PTH123
        os.dup2(nowhere.fileno(), stream.fileno())


def _width(stream: TextIO) -> int | None:
    """A pipe gets each line whole, for grep, unless COLUMNS asks. Beside LINES it is readline's."""
    is_asked = "COLUMNS" in os.environ and "LINES" not in os.environ
    return shutil.get_terminal_size().columns if stream.isatty() or is_asked else None


def _rendered(console: Console, pieces: Pieces) -> str:
    if console.color_system is None:
        return "".join(text for text, _ in pieces)
    with console.capture() as capture:
        console.print(Text.assemble(*pieces), end="")
    return capture.get()
