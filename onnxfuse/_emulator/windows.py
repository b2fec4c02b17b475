"""Give each tensor of a launch its own window of the address space, and shadow those that can change."""

import ctypes
import mmap
from dataclasses import dataclass

from onnxfuse._emulator import native
from onnxfuse._emulator.memory import Allocation
from onnxfuse._emulator.ptx.storage import window_address

_STAMP_BYTES = 8
_WIDEST_GRANULE = 16


@dataclass(frozen=True)
class Tensor:
    """The memory behind a pointer argument or a module variable."""

    name: str
    allocation: Allocation
    offset: int
    nbytes: int
    writable: bool

    @property
    def address(self) -> int:
        return self.allocation.address + self.offset


class Windows:
    """The core's table of windows, and the owner of the shadows that it points at."""

    def __init__(self, tensors: list[Tensor], granule_bytes: int | None) -> None:
        """Without `granule_bytes` there are no shadows, and so no race checks."""
        self.table = (native.Window * len(tensors))()
        self._mappings: list[mmap.mmap] = []
        for number, (window, tensor) in enumerate(zip(self.table, tensors, strict=True)):
            written = tensor.allocation.written
            window.base = window_address(number, tensor.address)
            window.size = tensor.nbytes
            window.data = tensor.allocation.data.ctypes.data + tensor.offset
            window.written = None if written is None else written.ctypes.data
            window.first_bit = tensor.offset
            window.writable = tensor.writable
            window.name = tensor.name.encode()
        if granule_bytes:
            for group in _overlapping(tensors):
                if any(tensors[number].writable for number in group):
                    self._share_shadow({number: tensors[number] for number in group}, granule_bytes)

    def _share_shadow(self, group: dict[int, Tensor], granule_bytes: int) -> None:
        start = min(tensor.offset for tensor in group.values()) // _WIDEST_GRANULE * _WIDEST_GRANULE
        end = max(tensor.offset + tensor.nbytes for tensor in group.values())
        array_bytes = ((end - start) // granule_bytes + 1) * _STAMP_BYTES
        # Anonymous pages cost nothing until they are touched, and most of the readers' never are.
        try:
            mapping = mmap.mmap(-1, 3 * array_bytes, access=mmap.ACCESS_COPY)
        except OSError as error:
            raise MemoryError(f"the emulator's race check needs {3 * array_bytes / 1e9:.1f} GB") from error
        self._mappings.append(mapping)
        base = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
        shadow = ctypes.pointer(native.Shadow(base, base + array_bytes, base + 2 * array_bytes, 0))
        for number, tensor in group.items():
            self.table[number].shadow = shadow
            self.table[number].shadow_offset = tensor.offset - start


def _overlapping(tensors: list[Tensor]) -> list[list[int]]:
    """The numbers of the tensors, grouped so that no two groups share a byte."""
    groups: list[list[int]] = []
    allocation, end = None, 0
    for number, tensor in sorted(
        enumerate(tensors), key=lambda each: (id(each[1].allocation), each[1].offset)
    ):
        if tensor.allocation is not allocation or tensor.offset >= end:
            groups.append([])
            allocation, end = tensor.allocation, 0
        groups[-1].append(number)
        end = max(end, tensor.offset + tensor.nbytes)
    return groups
