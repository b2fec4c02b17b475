"""Constants as kernels want them in memory. A Weight is only the recipe; a session carries it out."""

import math
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from onnxfuse._ops.dtypes import byte_size


@dataclass(frozen=True)
class Weight:
    """A strided view of `data`, copied out as rows of `row_length` elements that are `pitch` apart."""

    data: ir.TensorProtocol = field(compare=False)
    identity: int  # of `data`, so that equal recipes share one copy
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    row_length: int = 1
    pitch: int = 1
    tf32: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) // self.row_length * self.pitch * byte_size(self.data.dtype)

    def array(self) -> np.ndarray:
        width = byte_size(self.data.dtype)
        bits = np.ascontiguousarray(self.data.numpy()).reshape(-1).view(f"u{width}")
        view = np.ndarray(
            self.shape, bits.dtype, bits, self.offset * width, [step * width for step in self.strides]
        )
        rows = np.ascontiguousarray(view).reshape(-1, self.row_length)
        if self.pitch > self.row_length:
            rows = np.pad(rows, [(0, 0), (0, self.pitch - self.row_length)])
        return _rounded_to_tf32(rows) if self.tf32 else rows


def _rounded_to_tf32(bits: np.ndarray) -> np.ndarray:
    rounded = bits + np.uint32(0x1000)
    rounded &= np.uint32(0xFFFFE000)
    rounded[np.isnan(bits.view(np.float32))] = 0x7FFFE000
    return rounded
