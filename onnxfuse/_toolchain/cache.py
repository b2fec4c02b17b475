"""The on-disk cache of binaries.

An entry is a binary and a JSON record beside it. The binary is named by the hash of its own bytes and
each file appears by one rename, so processes need no lock: two that build the same entry at once
each leave a record that points at a whole binary. The files that were used longest ago make room for new
ones, and an entry that has lost either file is built again.
"""

import atexit
import contextlib
import functools
import hashlib
import json
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from onnxfuse._support.errors import ExhaustedError, InputError
from onnxfuse._support.files import write_whole
from onnxfuse._support.scratch import temporary_folder

Details = dict[str, Any]

_SUFFIXES = {"cuda": ".cubin", "native": ".so", "objects": ".o", "verdicts": ".json"}  # by section
_OWN_FILE = re.compile(r"[0-9a-f]{32}\.(json|cubin|so|o)")
_USUAL_MEGABYTES, _BLOCK_BYTES = 500, 4096
# Measuring the cache takes a call for each file, so a process that does so leaves this share of it free.
_SLACK = 1 / 16
_room: dict[Path, float] = {}  # in each cache, for what this process writes before it measures again


class Entry(NamedTuple):
    path: Path  # which another process may evict at any time
    binary: bytes
    details: Details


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


def writable_folder(name: str) -> Path:
    """For a tool's own cache: in ours, or else one that lasts as long as this process."""
    folder = cache_folder() / name
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    return _temporary_folder() / name


def cached_binary(section: str, key: object, build: Callable[[], tuple[bytes, Details]]) -> Entry:
    """What is stored under `key` (any JSON value), from `build` if that is missing or damaged."""
    name, folder = _digest(json.dumps(key).encode()), cache_folder()
    if entry := _read(folder / section, name):
        return entry
    if _temporary_folder.cache_info().currsize and (entry := _read(_temporary_folder() / section, name)):
        return entry
    binary, details = build()
    try:
        return _write(folder / section, name, binary, details)
    except OSError as error:
        with contextlib.suppress(OSError, ExhaustedError):
            return _write(_temporary_folder() / section, name, binary, details)
        raise ExhaustedError(
            f"cannot write to the kernel cache {folder} ({error.strerror}) or to a temporary folder: "
            "make room there, or set ONNXFUSE_CACHE to another"
        ) from error


@functools.cache
def _temporary_folder() -> Path:
    """Private to this process, since libraries are loaded from it."""
    stack = contextlib.ExitStack()
    atexit.register(stack.close)
    return stack.enter_context(temporary_folder())


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _read(folder: Path, name: str) -> Entry | None:
    try:
        record = json.loads((record_path := folder / f"{name}.json").read_bytes())
        binary = (path := folder / f"{record['binary']}{_SUFFIXES[folder.name]}").read_bytes()
        if record != _record(_digest(binary), record["details"]):
            return None
    except (OSError, ValueError, KeyError, TypeError):
        return None
    with contextlib.suppress(OSError):  # it may be read-only
        os.utime(record_path)
        os.utime(path)
    return Entry(path, binary, record["details"])


def _write(folder: Path, name: str, binary: bytes, details: Details) -> Entry:
    path = folder / f"{_digest(binary)}{_SUFFIXES[folder.name]}"
    record = json.dumps(_record(path.stem, details)).encode()
    folder.mkdir(parents=True, exist_ok=True)
    _make_room(folder.parent, _on_disk(len(binary)) + _on_disk(len(record)))
    write_whole(path, binary, staging=folder.parent)
    write_whole(folder / f"{name}.json", record, staging=folder.parent)
    return Entry(path, binary, details)


def _make_room(cache: Path, nbytes: int) -> None:
    _room[cache] = _room.get(cache, 0) - nbytes
    if _room[cache] >= 0:
        return
    limit = _most_bytes()
    _room[cache] = _SLACK * limit
    files = []
    for file in (x for section in _SUFFIXES for x in (cache / section).glob("*")):
        with contextlib.suppress(OSError):  # another process may be evicting too
            if _OWN_FILE.fullmatch(file.name):
                status = file.stat()
                files.append((status.st_mtime_ns, _on_disk(status.st_size), str(file)))
    excess = sum(size for _, size, _ in files) + nbytes - (1 - _SLACK) * limit
    for _, size, name in sorted(files):
        if excess <= 0:
            break
        with contextlib.suppress(OSError):
            Path(name).unlink()
        excess -= size


def _on_disk(nbytes: int) -> int:
    return nbytes + -nbytes % _BLOCK_BYTES


def _most_bytes() -> int:
    text = os.environ.get("ONNXFUSE_CACHE_MB") or str(_USUAL_MEGABYTES)
    if not re.fullmatch(r"0*[1-9][0-9]{0,11}", text):
        raise InputError(f"ONNXFUSE_CACHE_MB must be a whole number of megabytes from 1 up, not {text!r}")
    return int(text) * 10**6


def _record(binary_digest: str, details: Details) -> Details:
    return {"binary": binary_digest, "details": details, "checksum": _digest(json.dumps(details).encode())}
