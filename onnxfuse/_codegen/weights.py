"""Recipes for laying out constants in memory. Planning only builds them; a session evaluates them."""

import math
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from onnxfuse._ir.dtypes import byte_size


class Weight:
    """A recipe for one constant buffer. Equal recipes share the buffer."""

    @property
    def nbytes(self) -> int:
        raise NotImplementedError

    def array(self) -> np.ndarray:
        """The bits to upload."""
        raise NotImplementedError

    def as_stored(self) -> np.ndarray | None:
        """The model's own memory, if that already holds these bits."""
        return None


@dataclass(frozen=True)
class Rows(Weight):
    """A strided view of `data`, copied out as rows of `row_length` elements that are `pitch` apart."""

    data: ir.TensorProtocol = field(compare=False)
    identity: int  # of `data`
    dtype: ir.DataType  # of the copy
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    row_length: int = 1
    pitch: int = 1
    tf32: bool = False  # round the copy to TF32

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) // self.row_length * self.pitch * byte_size(self.dtype)

    def view(self) -> np.ndarray:
        """The raw bits, with `shape`. It is a copy only if the type is converted."""
        width, elements = byte_size(self.dtype), self.data.numpy()
        if self.dtype != self.data.dtype:
            with np.errstate(over="ignore"):
                elements = elements.astype(self.dtype.numpy())
        bits = np.ascontiguousarray(elements).reshape(-1).view(f"u{width}")
        return np.ndarray(
            self.shape, bits.dtype, bits, self.offset * width, [step * width for step in self.strides]
        )

    def as_stored(self) -> np.ndarray | None:
        if self.dtype != self.data.dtype or self.tf32 or self.pitch > self.row_length:
            return None
        return view if (view := self.view()).flags.c_contiguous else None

    def array(self) -> np.ndarray:
        rows = np.ascontiguousarray(self.view()).reshape(-1, self.row_length)
        if self.pitch > self.row_length:
            rows = np.pad(rows, [(0, 0), (0, self.pitch - self.row_length)])
        return _rounded_to_tf32(rows) if self.tf32 else rows


def _rounded_to_tf32(bits: np.ndarray) -> np.ndarray:
    rounded = bits + np.uint32(0x1000)
    rounded &= np.uint32(0xFFFFE000)
    rounded[np.isnan(bits.view(np.float32))] = 0x7FFFE000
    return rounded
