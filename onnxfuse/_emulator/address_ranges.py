"""Give each buffer of a launch its own address range, and shadow memory to those that can change."""

import ctypes
import mmap
from dataclasses import dataclass

from onnxfuse._emulator import native
from onnxfuse._emulator.memory import Allocation
from onnxfuse._emulator.ptx.storage import range_address

_STAMP_BYTES = 8
_WIDEST_GRANULE = 16


@dataclass(frozen=True)
class BoundBuffer:
    """The memory behind a pointer argument or a module variable."""

    name: str
    allocation: Allocation
    offset: int
    nbytes: int
    writable: bool
    constant: bool

    @property
    def address(self) -> int:
        return self.allocation.address + self.offset


class AddressRanges:
    """The core's table of ranges (its `Window` records), and the owner of their shadow memory."""

    def __init__(self, buffers: list[BoundBuffer], granule_bytes: int | None) -> None:
        """Without `granule_bytes` there are no shadows, and so no race checks."""
        self.table = (native.Window * len(buffers))()
        self._mappings: list[mmap.mmap] = []
        for number, (entry, buffer) in enumerate(zip(self.table, buffers, strict=True)):
            written = buffer.allocation.written
            entry.base = range_address(number, buffer.address)
            entry.size = buffer.nbytes
            entry.data = buffer.allocation.data.ctypes.data + buffer.offset
            entry.written = None if written is None else written.ctypes.data
            entry.first_bit = buffer.offset
            entry.writable = buffer.writable
            entry.constant = buffer.constant
            entry.name = buffer.name.encode()
        if granule_bytes:
            for group in _overlapping(buffers):
                if any(buffers[number].writable for number in group):
                    self._share_shadow({number: buffers[number] for number in group}, granule_bytes)

    def _share_shadow(self, group: dict[int, BoundBuffer], granule_bytes: int) -> None:
        start = min(buffer.offset for buffer in group.values()) // _WIDEST_GRANULE * _WIDEST_GRANULE
        end = max(buffer.offset + buffer.nbytes for buffer in group.values())
        array_bytes = ((end - start) // granule_bytes + 1) * _STAMP_BYTES
        # Anonymous pages cost nothing until they are touched, and most of the readers' never are.
        try:
            mapping = mmap.mmap(-1, 3 * array_bytes, access=mmap.ACCESS_COPY)
        except OSError as error:
            raise MemoryError(f"the emulator's race check needs {3 * array_bytes / 1e9:.1f} GB") from error
        self._mappings.append(mapping)
        base = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
        shadow = ctypes.pointer(native.Shadow(base, base + array_bytes, base + 2 * array_bytes, 0))
        for number, buffer in group.items():
            self.table[number].shadow = shadow
            self.table[number].shadow_offset = buffer.offset - start


def _overlapping(buffers: list[BoundBuffer]) -> list[list[int]]:
    """The numbers of the buffers, grouped so that no two groups share a byte."""
    groups: list[list[int]] = []
    allocation, end = None, 0
    for number, buffer in sorted(
        enumerate(buffers), key=lambda each: (id(each[1].allocation), each[1].offset)
    ):
        if buffer.allocation is not allocation or buffer.offset >= end:
            groups.append([])
            allocation, end = buffer.allocation, 0
        groups[-1].append(number)
        end = max(end, buffer.offset + buffer.nbytes)
    return groups
