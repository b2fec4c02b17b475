"""Large weights go to temporary files, so that they do not fill the memory."""

import contextlib
import errno
import mmap
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable
from typing import IO

import onnx_ir as ir

from onnxfuse._graph.io.external_data import FILES_KEY, mapped, release_mapped_pages
from onnxfuse._graph.tensors import (
    all_tensors,
    from_bytes,
    labelled_like,
    owned,
    raw_bytes,
    replace_tensors,
    size_of,
)

_KEY = "onnxfuse.spill"
_KEPT_BYTES, _KEPT_ORIGINAL_BYTES = 2**27, 2**23  # in memory, for each model
_KEPT_LAZY_BYTES = 2**25  # for each tensor, since a file for each takes descriptors
_SMALLEST_BYTES, _CHUNK_BYTES, _FILE_BYTES = 2**16, 2**23, 2**30
_LEFT_FREE_BYTES = 2**28  # for the compiler, which cannot do without the temporary folder


def spilled(model: ir.Model, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """A computed weight, moved to a temporary file if it is large and the model has external data."""
    if (
        not model.meta.get(FILES_KEY)
        or tensor.dtype == ir.DataType.STRING
        or size_of(tensor) < _SMALLEST_BYTES
        or (isinstance(tensor, ir.LazyTensor) and size_of(tensor) > _KEPT_LAZY_BYTES)  # it moves itself
    ):
        return tensor
    try:
        return model.meta.setdefault(_KEY, _Spill(_KEPT_BYTES)).add(tensor)
    except OSError:  # then memory may still do
        return tensor


def made_when_read(
    make: Callable[[], ir.TensorProtocol], dtype: ir.DataType, shape: ir.Shape
) -> ir.LazyTensor:
    """A large one then gets a file of its own, since any thread or forked child may be its first reader."""

    def stored() -> ir.TensorProtocol:
        tensor = make()
        with contextlib.suppress(OSError):
            return _Spill(_KEPT_LAZY_BYTES).add(tensor)
        return tensor

    return ir.LazyTensor(stored, dtype, shape, cache=True)


def set_weights_aside(model: ir.Model) -> None:
    """Give the model its own copy of each weight, in temporary files, to leave memory for packed ones."""
    is_small = sum(map(size_of, all_tensors(model))) <= _KEPT_ORIGINAL_BYTES
    spill = _Spill(_KEPT_ORIGINAL_BYTES if is_small else 0)

    def copied(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        with contextlib.suppress(OSError):
            is_large = tensor.dtype != ir.DataType.STRING and size_of(tensor) >= _SMALLEST_BYTES
            if is_large and (stored := spill.add(tensor)) is not tensor:
                return stored
        return owned(tensor)

    replace_tensors(model, copied)


class _Spill:
    """Many tensors share a file, since each mapping holds a descriptor."""

    def __init__(self, kept_bytes: int) -> None:
        self._room, self._used, self._content = kept_bytes, 0, memoryview(b"")

    def add(self, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        size = size_of(tensor)
        if size <= self._room:
            self._room -= size
            return tensor
        if shutil.disk_usage(tempfile.gettempdir()).free < size + _LEFT_FREE_BYTES:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if self._used + size > len(self._content):
            file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, _close, file)
            file.truncate(max(size, _FILE_BYTES))
            self._file, self._content, self._used = file, mapped(file), 0
        start, self._used = self._used, self._used + size + -size % mmap.PAGESIZE
        self._file.seek(start)
        content = raw_bytes(tensor)
        for at in range(0, size, _CHUNK_BYTES):  # reading a mapped tensor makes it resident
            self._file.write(content[at : at + _CHUNK_BYTES])
            release_mapped_pages()
        self._file.flush()
        stored = from_bytes(self._content[start : start + size], tensor.dtype, tensor.shape.numpy())
        return labelled_like(stored, tensor)


def _close(file: IO[bytes]) -> None:
    with contextlib.suppress(OSError):  # it tries once more to write what did not fit
        file.close()
