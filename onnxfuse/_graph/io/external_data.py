"""Weights that lie in files beside the model."""

import copy
import mmap
import os
import sys
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import IO

import numpy as np
import onnx_ir as ir

from onnxfuse._graph.tensors import all_tensors, from_bytes, labelled_like, size_of
from onnxfuse._support.errors import InputError

# Under this key, a tensor's `meta` holds the files it is read through, and a model's those of all
# the tensors it was loaded with.
FILES_KEY = "onnxfuse.external_files"

LFS_POINTER = b"version https://git-lfs"


class _Mapping(mmap.mmap):
    """A mapping that remembers its file's status, since it would show any later change to the file."""

    origin: tuple[Path, os.stat_result] | None = None

    def require_unchanged(self) -> None:
        if self.origin is None:
            return
        path, then = self.origin
        try:
            now = path.stat()
        except OSError:
            return  # a file that is deleted or replaced lives on in its mapping
        if os.path.samestat(now, then) and _stamp(now) != _stamp(then):
            raise InputError(f"{path} has changed since the model's weights were read from it: load it again")


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    # A copy can put the earlier time of modification back, but not that of the change.
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


_maps: weakref.WeakSet[_Mapping] = weakref.WeakSet()


def release_mapped_pages() -> None:
    """Drop mapped pages from this process's resident memory. They are read again when needed."""
    for mapping in list(_maps) if hasattr(mmap, "MADV_DONTNEED") else ():
        mapping.madvise(mmap.MADV_DONTNEED)


def mapped(file: IO[bytes], path: Path | None = None) -> memoryview:
    """Map `file` read-only. Give its `path` if others can write to it, so that a change is noticed."""
    _maps.add(mapping := _Mapping(file.fileno(), 0, access=mmap.ACCESS_READ))
    mapping.origin = (path.resolve(), os.fstat(file.fileno())) if path else None
    return memoryview(mapping)


def require_unchanged_files(tensors: Iterable[ir.TensorProtocol]) -> None:
    """Call before reading mapped weights, since a truncated file would end the process, and again after."""
    require_unchanged_memory(x.raw for x in tensors)


def require_unchanged_memory(views: Iterable[object]) -> None:
    for mapping in set(map(_mapping_of, views)):
        if mapping is not None:
            mapping.require_unchanged()


def is_in_private_file(array: np.ndarray) -> bool:
    """Whether it is mapped from a file that nobody else can write to."""
    return (mapping := _mapping_of(array)) is not None and mapping.origin is None


def _mapping_of(memory: object) -> _Mapping | None:
    while isinstance(memory, np.ndarray | memoryview):
        memory = memory.base if isinstance(memory, np.ndarray) else memory.obj
    return memory if isinstance(memory, _Mapping) else None


def _most_maps() -> int:
    """A mapping holds a file descriptor, and a model may have a file for each of thousands of tensors."""
    return os.sysconf("SC_OPEN_MAX") // 2 if hasattr(os, "sysconf") else sys.maxsize


def external_files(model: ir.Model) -> set[Path]:
    """The data files that the model was loaded from or reads, as absolute paths."""
    files = set(model.meta.get(FILES_KEY, ()))
    for tensor in all_tensors(model):
        files.update(tensor.meta.get(FILES_KEY, ()))
        if isinstance(tensor, ir.ExternalTensor):
            files.add(Path(tensor.path).absolute())
    return files


class DataFiles:
    """Maps each data file of one model once.

    onnx-ir would hold a file descriptor for every tensor, and refuses the links of a Hugging Face cache.
    """

    def __init__(self, model_file: Path | None) -> None:
        # A model that is a link has its data beside the link or beside the link's target.
        self._folders = [] if model_file is None else [model_file.parent, model_file.resolve().parent]
        self._mapped: dict[tuple[str, str], tuple[tuple[Path, ...], memoryview]] = {}

    @property
    def contents(self) -> dict[str, memoryview]:
        """Of the files so far, by location."""
        return {location: content for (_, location), (_, content) in self._mapped.items()}

    def with_file(self, location: str, content: memoryview) -> "DataFiles":
        other = copy.copy(self)
        other._mapped = self._mapped | {("", location): ((), content)}
        return other

    def content_of(self, location: str, folder: str = "") -> memoryview:
        if (folder, location) not in self._mapped:
            path = _locate(location, [Path(folder)] if folder else self._folders)
            self._mapped[folder, location] = (path,), _map_file(path)
        return self._mapped[folder, location][1]

    def map(self, tensor: ir.ExternalTensor) -> ir.TensorProtocol:
        key = (os.fspath(tensor.base_dir), os.fspath(tensor.location))
        content = self.content_of(key[1], key[0])
        start, size = tensor.offset or 0, size_of(tensor)
        if tensor.dtype == ir.DataType.STRING or min([start, *tensor.shape.numpy()]) < 0:
            raise InputError(f"tensor {tensor.name!r} has a type, shape or offset that no data file can have")
        if tensor.length and tensor.length != size:
            raise InputError(f"tensor {tensor.name!r} has {tensor.length} external bytes, but needs {size}")
        if start + size > len(content):
            raise InputError(
                f"external data file {key[1]!r} is truncated: it has {len(content)} bytes, "
                f"and tensor {tensor.name!r} ends at {start + size}"
            )
        mapped = from_bytes(content[start : start + size], tensor.dtype, tensor.shape.numpy())
        mapped.meta[FILES_KEY] = self._mapped[key][0]
        return labelled_like(mapped, tensor)


def _locate(location: str, folders: list[Path]) -> Path:
    if not folders:
        raise InputError(f"its weights are in the file {location!r}; pass the model's path so they are found")
    # Else a model could have any file of this machine copied into the output as its weights.
    outside = InputError(f"external data file {location!r} is outside the model's folder")
    if Path(location).is_absolute() or ".." in Path(os.path.normpath(location)).parts:
        raise outside
    for folder in folders:
        path = (folder / location).absolute()
        if os.path.isfile(path):  # noqa: PTH113, since Path raises on a name that is too long
            if not any(path.resolve().is_relative_to(allowed.resolve()) for allowed in folders):
                raise outside
            return path
    raise InputError(f"external data file {location!r} is missing")


def _map_file(path: Path) -> memoryview:
    try:
        with path.open("rb") as file:
            start = file.read(len(LFS_POINTER))
            if start == LFS_POINTER:
                raise InputError(f"external data file {path.name!r} is a Git LFS pointer; run `git lfs pull`")
            is_short_of_descriptors = len(_maps) >= _most_maps()
            return (
                memoryview(start + file.read())
                if not start or is_short_of_descriptors
                else mapped(file, path)
            )
    except OSError as error:
        raise InputError(f"external data file {path.name!r} cannot be read: {error.strerror}") from error
