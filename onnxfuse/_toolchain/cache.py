"""The on-disk cache of binaries.

An entry is a binary and a JSON record beside it. The binary is named by the hash of its own bytes and
each file appears by one rename, so processes need no lock: two that build the same entry at once
each leave a record that points at a whole binary.
"""

import atexit
import functools
import hashlib
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from onnxfuse._errors import UnavailableError
from onnxfuse._files import write_whole

Details = dict[str, Any]


def cache_folder() -> Path:
    """Where entries are looked for: `$ONNXFUSE_CACHE`, else the user's cache folder."""
    if chosen := os.environ.get("ONNXFUSE_CACHE"):
        return Path(chosen).absolute()
    if base := os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME"):
        return Path(base).absolute() / "onnxfuse"
    try:
        home = Path.home()
    except RuntimeError:  # A container may run under a user id that has no home.
        return _temporary_folder()
    return home / ("Library/Caches" if sys.platform == "darwin" else ".cache") / "onnxfuse"


def cached_binary(
    section: str, key: object, suffix: str, build: Callable[[], tuple[bytes, Details]]
) -> tuple[Path, Details]:
    """The binary and details stored under `key` (any JSON value), from `build` if missing or damaged."""
    name = _digest(json.dumps(key).encode())
    folder = cache_folder() / section
    if entry := _read(folder, name, suffix):
        return entry
    if _temporary_folder.cache_info().currsize and (
        entry := _read(_temporary_folder() / section, name, suffix)
    ):
        return entry
    binary, details = build()
    try:
        return _write(folder, name, suffix, binary, details), details
    except OSError:
        try:
            return _write(_temporary_folder() / section, name, suffix, binary, details), details
        except OSError as error:
            raise UnavailableError(
                f"cannot write to {folder} or to a temporary folder ({error.strerror}): "
                "set ONNXFUSE_CACHE to a writable folder"
            ) from error


@functools.cache
def _temporary_folder() -> Path:
    """Private to this process, since libraries are loaded from it."""
    folder = Path(tempfile.mkdtemp(prefix="onnxfuse-"))
    atexit.register(_remove, folder, os.getpid())
    return folder


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # and not a forked child
        shutil.rmtree(folder, ignore_errors=True)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _read(folder: Path, name: str, suffix: str) -> tuple[Path, Details] | None:
    try:
        record = json.loads((folder / f"{name}.json").read_bytes())
        path = folder / f"{record['binary']}{suffix}"
        if _digest(path.read_bytes()) == record["binary"] and record == _record(
            record["binary"], record["details"]
        ):
            return path, record["details"]
    except (OSError, ValueError, KeyError, TypeError):
        pass
    return None


def _write(folder: Path, name: str, suffix: str, binary: bytes, details: Details) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{_digest(binary)}{suffix}"
    write_whole(path, binary)
    write_whole(folder / f"{name}.json", json.dumps(_record(path.stem, details)).encode())
    return path


def _record(binary_digest: str, details: Details) -> Details:
    return {"binary": binary_digest, "details": details, "checksum": _digest(json.dumps(details).encode())}
