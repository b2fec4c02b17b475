"""Device memory: its allocations, and which of their bytes have been written."""

import bisect
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from onnxfuse._emulator.errors import SanitizerError
from onnxfuse._emulator.ptx.storage import LOWEST_ADDRESS, align

_ALIGNMENT = 256


@dataclass(frozen=True)
class Pointer:
    """A pointer argument, and the bytes that the kernel may reach through it. Address 0 is null.

    Memory is `constant` if no earlier launch may still be writing it. A dependent launch may read it early.
    """

    address: int
    nbytes: int
    writable: bool = True
    constant: bool = False


@dataclass(frozen=True, eq=False)
class Allocation:
    address: int
    data: NDArray[np.uint8]
    written: NDArray[np.uint8] | None  # One bit a byte, lowest first; None if that is not tracked.

    def mark(self, start: int, nbytes: int, *, written: bool) -> None:
        if self.written is None or nbytes == 0:
            return
        bits, masks = _bits_and_edges(self.written, start, nbytes)
        kept = [int(bits[index]) & ~mask for index, mask in masks.items()]
        bits[:] = 0xFF if written else 0
        for (index, mask), others in zip(masks.items(), kept, strict=True):
            bits[index] = others | (mask if written else 0)

    def snapshot(self, start: int, nbytes: int) -> NDArray[np.int16]:
        found = self.data[start : start + nbytes].astype(np.int16)
        if self.written is not None:
            bits = np.unpackbits(self.written[start // 8 : (start + nbytes) // 8 + 1], bitorder="little")
            found[bits[start % 8 :][:nbytes] == 0] = -1
        return found

    def first_unwritten(self, start: int, nbytes: int) -> int | None:
        """Counted from `start`."""
        if self.written is None or nbytes == 0:
            return None
        bits, masks = _bits_and_edges(self.written, start, nbytes)
        missing = ~bits
        for index, mask in masks.items():
            missing[index] &= mask
        if not missing.any():
            return None
        index = int(np.argmax(missing != 0))
        byte = int(missing[index])
        return 8 * index + (byte & -byte).bit_length() - 1 - start % 8


def _bits_and_edges(
    bitmap: NDArray[np.uint8], start: int, nbytes: int
) -> tuple[NDArray[np.uint8], dict[int, int]]:
    """The part of a bitmap that covers a range, and which bits of its first and last bytes are inside."""
    end = start + nbytes
    bits = bitmap[start // 8 : -(-end // 8)]
    masks = {0: 0xFF << start % 8 & 0xFF}
    masks[len(bits) - 1] = masks.get(len(bits) - 1, 0xFF) & 0xFF >> -end % 8
    return bits, masks


class DeviceMemory:
    """Addresses are never used twice, so a stale one is always noticed."""

    def __init__(self, tracks_writes: bool) -> None:
        self._tracks_writes = tracks_writes
        self._allocations: list[Allocation] = []
        self._next_address = LOWEST_ADDRESS

    def allocate(self, nbytes: int) -> int:
        if nbytes < 0:
            raise SanitizerError("arguments", f"cannot allocate {nbytes} bytes")
        # The core reads the bitmap eight bytes at a time.
        written = np.zeros(nbytes // 8 + 9, np.uint8) if self._tracks_writes else None
        allocation = Allocation(self._next_address, np.zeros(nbytes, np.uint8), written)
        self._allocations.append(allocation)
        self._next_address += align(nbytes, _ALIGNMENT) + _ALIGNMENT
        return allocation.address

    def free(self, address: int) -> None:
        allocation, offset = self.find(address, 0, "freeing")
        if offset:
            raise SanitizerError(
                "arguments", f"freeing {address:#x}, which is not the start of its allocation"
            )
        self._allocations.remove(allocation)

    def find(self, address: int, nbytes: int, purpose: str) -> tuple[Allocation, int]:
        """The allocation that holds a whole range, and the range's offset in it."""
        index = bisect.bisect_right(self._allocations, address, key=lambda each: each.address) - 1
        if index >= 0:
            allocation = self._allocations[index]
            offset = int(address) - allocation.address
            if 0 <= nbytes <= allocation.data.size - offset:
                return allocation, offset
        raise SanitizerError(
            "out-of-bounds", f"{purpose}: no allocation holds {nbytes} bytes at {address:#x}"
        )
