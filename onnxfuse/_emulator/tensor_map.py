"""A TMA tensor map as a kernel argument, checked by the rules of the driver's cuTensorMapEncode functions."""

import struct
from dataclasses import dataclass

from onnxfuse._emulator.memory import Pointer
from onnxfuse._emulator.native import CORE

# Mirrors TensorMap in core/interface.h.
_LAYOUT = struct.Struct("=Q4Q5I5II3i3i3B5B")
_MOST_AXES, _LARGEST_BOX, _MOST_PIXELS, _LARGEST_PIXEL_STRIDE = 5, 256, 1024, 8


@dataclass(frozen=True)
class Im2col:
    """The bounding box's corners and the traversal strides, for W, then H and D.

    On each axis the box goes from `lower` to the tensor's last coordinate plus `upper`.
    """

    lower: tuple[int, ...]
    upper: tuple[int, ...]
    traversal: tuple[int, ...]

    def rules(self, extents: tuple[int, ...], box: tuple[int, ...]) -> dict[str, bool]:
        spatial = extents[1:-1]
        if not 1 <= len(spatial) == len(self.lower) == len(self.upper) == len(self.traversal) <= 3:
            return {"3 to 5 axes, with corners and a stride for each spatial one": False}
        limit = 1 << 16 // len(spatial) - 1
        sides = (x + upper - lower for x, lower, upper in zip(spatial, self.lower, self.upper, strict=True))
        return {
            f"corners from {-limit} to {limit - 1}": all(
                -limit <= x < limit for x in self.lower + self.upper
            ),
            "a bounding box that is not empty": all(side > 0 for side in sides),
            "traversal strides from 1 to 8": all(1 <= x <= _LARGEST_PIXEL_STRIDE for x in self.traversal),
            "1 to 256 channels and 1 to 1024 pixels": len(box) == 2
            and 1 <= box[0] <= _LARGEST_BOX
            and 1 <= box[1] <= _MOST_PIXELS,
        }


@dataclass(frozen=True)
class TensorMap:
    """Axes go from the innermost out. `strides` are in bytes, and the innermost axis has none.

    With `im2col`, the axes are C, W, H, D and N, and `box` is the channels and the pixels of one copy.
    """

    tensor: Pointer
    element_bytes: int
    extents: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle_bytes: int = 0
    rounds_to_tf32: bool = False
    im2col: Im2col | None = None

    def refusal(self) -> str | None:
        rank, line_bytes = len(self.extents), sum(self.box[:1]) * self.element_bytes
        tiled = {
            "1 to 5 axes, each with a box size": 1 <= rank == len(self.box) <= _MOST_AXES,
            "box sizes from 1 to 256": all(1 <= size <= _LARGEST_BOX for size in self.box),
        }
        rules = {
            **(self.im2col.rules(self.extents, self.box) if self.im2col else tiled),
            "a stride for each axis but the first": len(self.strides) == rank - 1,
            "an address that is a multiple of 16": self.tensor.address % 16 == 0,
            "extents from 1 to 2^31": all(1 <= extent <= 2**31 for extent in self.extents),
            "strides that are multiples of 16": all(0 < x < 2**40 and x % 16 == 0 for x in self.strides),
            "box lines that are multiples of 16 bytes": line_bytes % 16 == 0,
            "a swizzle of 0, 32, 64 or 128 bytes": self.swizzle_bytes in (0, 32, 64, 128),
            "box lines as long as the swizzle": self.swizzle_bytes in (0, line_bytes),
            "elements of 4 bytes to round": self.element_bytes == 4 or not self.rounds_to_tf32,
        }
        return next((f"a tensor map needs {rule}" for rule, holds in rules.items() if not holds), None)

    def packed(self, address: int) -> bytes:
        pixels = self.im2col or Im2col(lower=(), upper=(), traversal=())
        return _LAYOUT.pack(
            address,
            *_padded(self.strides, _MOST_AXES - 1),
            *_padded(self.extents, _MOST_AXES),
            *_padded(self.box, _MOST_AXES),
            CORE.TENSOR_MAP_MARK,
            *(x for part in (pixels.lower, pixels.upper, pixels.traversal) for x in _padded(part, 3)),
            len(self.extents),
            self.element_bytes,
            self.swizzle_bytes,
            self.rounds_to_tf32,
            self.im2col is not None,
        ).ljust(CORE.TENSOR_MAP_BYTES, b"\0")


def _padded(numbers: tuple[int, ...], length: int) -> tuple[int, ...]:
    return numbers + (0,) * (length - len(numbers))
