"""Folders for temporary files, which do not outlive their process for long, however it ends.

A process holds a lock in each of its folders, and the system releases that when the process dies. Whoever
next makes a scratch folder in the same place removes those whose lock is free.
"""

import contextlib
import os
import re
import secrets
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from onnxfuse._support.errors import ExhaustedError

_NAME = re.compile(r"\.onnxfuse-[0-9a-f]{16}\.tmp")
_LOCK = ".lock"


@contextlib.contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """A new folder in `parent` that only this user can enter. It is removed with all that is left in it."""
    _remove_abandoned(parent)
    process = os.getpid()
    while True:
        folder, lock = parent / f".onnxfuse-{secrets.token_hex(8)}.tmp", None
        try:
            folder.mkdir(0o700)
            # Until it is locked, another process may take it for abandoned.
            with contextlib.suppress(FileNotFoundError, BlockingIOError):
                lock = _locked(folder, is_own=True)
            if lock is not None and (folder / _LOCK).exists():
                yield folder
                return
        finally:
            if lock is not None:
                os.close(lock)
            if os.getpid() == process:  # and not a forked child
                shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def temporary_folder() -> Iterator[Path]:
    """A scratch folder in the system's place for them. A failure to write there names that place."""
    try:
        with scratch_folder(Path(tempfile.gettempdir())) as folder:
            yield folder
    except OSError as error:
        place = tempfile.tempdir or os.environ.get("TMPDIR", "")
        raise ExhaustedError(
            f"cannot write to the temporary folder {place} ({error.strerror}): "
            "make room there, or set TMPDIR to another"
        ) from error


def _locked(folder: Path, is_own: bool) -> int:
    """The descriptor that holds the lock. On a file system without locks, only the owner gets one."""
    if sys.platform == "win32":
        return os.open(folder / _LOCK, os.O_RDWR | os.O_CREAT)
    import fcntl

    lock = os.open(folder / _LOCK, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if isinstance(error, BlockingIOError) or not is_own:
            os.close(lock)
            raise
    return lock


def _remove_abandoned(parent: Path) -> None:
    if sys.platform == "win32":
        return
    with contextlib.suppress(OSError):
        for folder in [parent / name for name in os.listdir(parent) if _NAME.fullmatch(name)]:  # noqa: PTH208
            with contextlib.suppress(OSError):
                if not folder.is_symlink() and folder.stat().st_uid == os.geteuid():
                    lock = _locked(folder, is_own=False)
                    shutil.rmtree(folder, ignore_errors=True)
                    os.close(lock)
                    folder.rmdir()  # on NFS, where the open lock has kept it
