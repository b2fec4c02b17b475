"""A TMA tensor map as a kernel argument, checked by the rules of cuTensorMapEncodeTiled."""

import struct
from dataclasses import dataclass

from onnxfuse._emulator.memory import Pointer
from onnxfuse._emulator.native import CORE

# Mirrors TensorMap in core/interface.h.
_LAYOUT = struct.Struct("=Q4Q5I5I5I")
_MOST_AXES, _LARGEST_BOX = 5, 256


@dataclass(frozen=True)
class TensorMap:
    """Axes go from the innermost out. `strides` are in bytes, and the innermost axis has none."""

    tensor: Pointer
    element_bytes: int
    extents: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle_bytes: int = 0
    rounds_to_tf32: bool = False

    def refusal(self) -> str | None:
        rank, line_bytes = len(self.extents), sum(self.box[:1]) * self.element_bytes
        rules = {
            "1 to 5 axes, each with a box size": 1 <= rank == len(self.box) <= _MOST_AXES,
            "a stride for each axis but the first": len(self.strides) == rank - 1,
            "an address that is a multiple of 16": self.tensor.address % 16 == 0,
            "extents from 1 to 2^31": all(1 <= extent <= 2**31 for extent in self.extents),
            "strides that are multiples of 16": all(0 < x < 2**40 and x % 16 == 0 for x in self.strides),
            "box sizes from 1 to 256": all(1 <= size <= _LARGEST_BOX for size in self.box),
            "box lines that are multiples of 16 bytes": line_bytes % 16 == 0,
            "a swizzle of 0, 32, 64 or 128 bytes": self.swizzle_bytes in (0, 32, 64, 128),
            "box lines as long as the swizzle": self.swizzle_bytes in (0, line_bytes),
            "elements of 4 bytes to round": self.element_bytes == 4 or not self.rounds_to_tf32,
        }
        return next((f"a tensor map needs {rule}" for rule, holds in rules.items() if not holds), None)

    def packed(self, address: int) -> bytes:
        padding = (0,) * (_MOST_AXES - len(self.extents))
        arrays = (*self.strides, *padding, *self.extents, *padding, *self.box, *padding)
        settings = len(self.extents), self.element_bytes, self.swizzle_bytes, self.rounds_to_tf32
        return _LAYOUT.pack(address, *arrays, *settings, CORE.TENSOR_MAP_MARK).ljust(
            CORE.TENSOR_MAP_BYTES, b"\0"
        )
