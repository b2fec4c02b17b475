"""Exit statuses, and the one line that each kind of failure gets."""

import enum
import errno
import os
import traceback

import click

from onnxfuse._cli import terminal
from onnxfuse._support.errors import InputError, OnnxfuseError


class Status(enum.IntEnum):
    FINE = 0
    MISMATCH = 1
    UNUSABLE = 2
    FAULT = 3
    INTERRUPTED = 130


def report_failure(error: Exception, about: object = None) -> Status:
    """Print `error`, naming `about` unless it already does, and give the exit status it calls for."""
    if os.environ.get("ONNXFUSE_TRACEBACK", "") not in ("", "0"):
        terminal.alert(*"".join(traceback.format_exception(error)).splitlines())
    message, status = explain(error)
    if about is not None and str(about) not in message:
        message = f"{about}: {message}"
    terminal.complain("error", message)
    return status


def explain(error: Exception) -> tuple[str, Status]:
    match error:
        case click.UsageError(ctx=click.Context(command_path=command)):
            return f"{error.format_message()} See '{command} --help'.", Status.UNUSABLE
        case click.ClickException():
            return error.format_message(), Status.UNUSABLE
        case InputError():
            return str(error), Status.UNUSABLE
        case OSError(errno=errno.ENAMETOOLONG):
            return f"the file name is too long: {error.filename}", Status.UNUSABLE
        case OnnxfuseError() | OSError():
            return str(error), Status.FAULT
        case MemoryError():
            return f"out of memory. {error}", Status.FAULT
    return (
        f"unexpected {type(error).__name__}: {error} (a bug in onnxfuse; ONNXFUSE_TRACEBACK=1 shows where)",
        Status.FAULT,
    )
