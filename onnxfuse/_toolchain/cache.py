"""The on-disk cache of binaries.

An entry is a binary and a JSON record beside it, and several records may share a binary. That is named by
the hash of its own bytes and each file appears by one rename, so processes need no lock: two that build the
same entry at once each leave a record that points at a whole binary. The files that were used longest ago
make room for new ones, and an entry that has lost either file is built again.
"""

import atexit
import contextlib
import functools
import hashlib
import json
import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from onnxfuse._support.errors import ExhaustedError, InputError
from onnxfuse._support.scratch import scratch_folder, temporary_folder

Details = dict[str, Any]

_SUFFIXES = {"cuda": ".cubin", "native": ".so", "objects": ".o", "verdicts": ".json", "models": ".onnx"}
_PRIVATE_SECTIONS = {"models"}  # they hold parts of files that others may not be allowed to read
_OWN_FILE = re.compile(r"[0-9a-f]{32}\.(json|cubin|so|o|onnx)")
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
    (entry,) = find_binaries(section, [key])
    return entry or store_binary(section, [key], *build())


def find_binaries(section: str, keys: Sequence[object]) -> list[Entry | None]:
    """None for each entry that is missing or damaged."""
    folders = [cache_folder(), *([_temporary_folder()] if _temporary_folder.cache_info().currsize else [])]
    read = functools.cache(_read_binary)  # entries may share one
    return [next(filter(None, (_read(x / section, _name(key), read) for x in folders)), None) for key in keys]


def store_binary(section: str, keys: Sequence[object], binary: bytes, details: Details) -> Entry:
    """Stores it once, for all of `keys`."""
    names, folder = list(map(_name, keys)), cache_folder()
    try:
        return _write(folder / section, names, binary, details)
    except OSError as error:
        with contextlib.suppress(OSError, ExhaustedError):
            return _write(_temporary_folder() / section, names, binary, details)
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


def _name(key: object) -> str:
    return _digest(json.dumps(key).encode())


def _read(folder: Path, name: str, read_binary: Callable[[Path], bytes | None]) -> Entry | None:
    try:
        record = json.loads((record_path := folder / f"{name}.json").read_bytes())
        binary = read_binary(path := folder / f"{record['binary']}{_SUFFIXES[folder.name]}")
        if binary is None or record != _record(path.stem, record["details"]):
            return None
    except (OSError, ValueError, KeyError, TypeError):
        return None
    _mark_used(record_path)
    return Entry(path, binary, record["details"])


def _read_binary(path: Path) -> bytes | None:
    if _digest(binary := path.read_bytes()) != path.stem:
        return None
    _mark_used(path)
    return binary


def _mark_used(path: Path) -> None:
    with contextlib.suppress(OSError):  # it may be read-only
        os.utime(path)


def _write(folder: Path, names: Sequence[str], binary: bytes, details: Details) -> Entry:
    path = folder / f"{_digest(binary)}{_SUFFIXES[folder.name]}"
    record = json.dumps(_record(path.stem, details)).encode()
    files = {path.name: binary} | {f"{name}.json": record for name in names}
    folder.mkdir(0o700 if folder.name in _PRIVATE_SECTIONS else 0o777, parents=True, exist_ok=True)
    _make_room(folder.parent, sum(_on_disk(len(x)) for x in files.values()))
    # Nothing waits for the disk: a file that a crash has cut short fails its checksum.
    with scratch_folder(folder.parent) as staging:
        for name, content in files.items():
            (staging / name).write_bytes(content)
            (staging / name).replace(folder / name)
    return Entry(path, binary, details)


def _make_room(cache: Path, nbytes: int) -> None:
    _room[cache] = _room.get(cache, 0) - nbytes
    if _room[cache] >= 0:
        return
    limit = most_bytes()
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


def most_bytes() -> int:
    text = os.environ.get("ONNXFUSE_CACHE_MB") or str(_USUAL_MEGABYTES)
    if not re.fullmatch(r"0*[1-9][0-9]{0,11}", text):
        raise InputError(f"ONNXFUSE_CACHE_MB must be a whole number of megabytes from 1 up, not {text!r}")
    return int(text) * 10**6


def _record(binary_digest: str, details: Details) -> Details:
    return {"binary": binary_digest, "details": details, "checksum": _digest(json.dumps(details).encode())}
