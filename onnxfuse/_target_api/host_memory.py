"""Memory that native kernels read and write."""

import contextlib
import ctypes
import math
import mmap
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxfuse._support.errors import UnavailableError
from onnxfuse._support.locks import ProcessLock

_ALIGNMENT, _HUGE_PAGE = 256, 2**21
_LEAST_MAPPED, _REGION_BYTES = 2**17, 2**25


@dataclass(eq=False)
class HostMemory:
    address: int
    owner: np.ndarray


class Allocator:
    """Large buffers share regions of huge pages, since small ones make a stream wait for page tables."""

    def __init__(self) -> None:
        self._free = np.empty(0, np.uint8)  # the rest of the latest region
        self._lock = ProcessLock()

    def allocate(self, nbytes: int) -> HostMemory:
        room = nbytes + -nbytes % _ALIGNMENT
        if nbytes < _LEAST_MAPPED:
            return allocate_alone(nbytes)
        if nbytes > _REGION_BYTES // 2:
            owner = _region(room)
        else:
            with self._lock:
                free = self._free if room <= len(self._free) else _region(_REGION_BYTES)
                owner, self._free = free[:room], free[room:]
        return HostMemory(owner.ctypes.data, owner)


def allocate_alone(nbytes: int) -> HostMemory:
    """For what comes and goes, since a region is freed only with the last of its buffers."""
    owner = aligned(np.empty(nbytes + -nbytes % _ALIGNMENT + _ALIGNMENT, np.uint8), _ALIGNMENT)
    return HostMemory(owner.ctypes.data, owner)


def array_at(address: int, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    nbytes = math.prod(shape) * dtype.itemsize
    return np.frombuffer(memoryview((ctypes.c_char * nbytes).from_address(address)), dtype).reshape(shape)


def address_of(array: Any) -> int:
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # several times as quick as `array.ctypes`
    except (TypeError, ValueError):  # read-only, empty, or of a type that has no buffer
        return array.ctypes.data


def out_of_memory(nbytes: int) -> UnavailableError:
    return UnavailableError(f"out of memory: {nbytes:,} bytes cannot be had")


def _region(nbytes: int) -> np.ndarray:
    try:
        mapping = mmap.mmap(-1, nbytes + _HUGE_PAGE, mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise out_of_memory(nbytes) from error
    with contextlib.suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return aligned(np.frombuffer(mapping, np.uint8), _HUGE_PAGE)


def aligned(array: np.ndarray, multiple: int) -> np.ndarray:
    return array[-array.ctypes.data % multiple :]
