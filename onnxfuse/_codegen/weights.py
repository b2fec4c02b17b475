"""Constants as kernels want them in memory. A Weight is only the recipe; a session carries it out."""

import math
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from onnxfuse._ir.dtypes import byte_size
from onnxfuse._lowering.kernel_ir.gemm import INTERLEAVED_COLUMNS


class Weight:
    """Equal recipes share one copy."""

    @property
    def nbytes(self) -> int:
        raise NotImplementedError

    def array(self) -> np.ndarray:
        """The bits to upload."""
        raise NotImplementedError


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
    tf32: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) // self.row_length * self.pitch * byte_size(self.dtype)

    def view(self) -> np.ndarray:
        """The bits in `shape`, with no copy if their type stays."""
        width, elements = byte_size(self.dtype), self.data.numpy()
        if self.dtype != self.data.dtype:
            with np.errstate(over="ignore"):
                elements = elements.astype(self.dtype.numpy())
        bits = np.ascontiguousarray(elements).reshape(-1).view(f"u{width}")
        return np.ndarray(
            self.shape, bits.dtype, bits, self.offset * width, [step * width for step in self.strides]
        )

    def array(self) -> np.ndarray:
        rows = np.ascontiguousarray(self.view()).reshape(-1, self.row_length)
        if self.pitch > self.row_length:
            rows = np.pad(rows, [(0, 0), (0, self.pitch - self.row_length)])
        return _rounded_to_tf32(rows) if self.tf32 else rows


@dataclass(frozen=True)
class InterleavedRows:
    """Rows that go from `start` on in runs, each followed by room for `turns` - 1 runs of others."""

    rows: Rows
    start: int
    turns: int


@dataclass(frozen=True)
class Concatenated(Weight):
    """The rows of several weights as `batch` matrices of `count` rows. Those that none fills are zero."""

    siblings: tuple[InterleavedRows, ...]
    batch: int
    count: int

    @property
    def nbytes(self) -> int:
        first = self.siblings[0].rows
        return self.batch * self.count * first.pitch * byte_size(first.dtype)

    def array(self) -> np.ndarray:
        first = self.siblings[0].rows
        joined = np.zeros((self.batch, self.count, first.pitch), f"u{byte_size(first.dtype)}")
        for sibling in self.siblings:
            rows = sibling.rows.array().reshape(self.batch, -1, first.pitch)
            run, place = np.divmod(np.arange(rows.shape[1]), INTERLEAVED_COLUMNS)
            joined[:, sibling.start + run * INTERLEAVED_COLUMNS * sibling.turns + place] = rows
        return joined


@dataclass(frozen=True)
class PackedInt4(Weight):
    """Rows of 4-bit codes, two to a byte with the first in the low bits."""

    rows: Weight

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes // 2

    def array(self) -> np.ndarray:
        codes = self.rows.array()
        return codes[..., 0::2] & 15 | codes[..., 1::2] << 4


@dataclass(frozen=True)
class Transposed(Weight):
    """Rows of `length` elements, as columns."""

    rows: Weight
    length: int

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes

    def array(self) -> np.ndarray:
        return np.ascontiguousarray(self.rows.array().reshape(-1, self.length).T)


@dataclass(frozen=True)
class RowSums(Weight):
    """The sum of each of the rows of 8-bit codes that are `pitch` apart in `codes`."""

    codes: Weight
    dtype: ir.DataType
    pitch: int

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes // self.pitch * 4

    def array(self) -> np.ndarray:
        return self.codes.array().view(self.dtype.numpy()).reshape(-1, self.pitch).sum(axis=1, dtype=np.int32)


def _rounded_to_tf32(bits: np.ndarray) -> np.ndarray:
    rounded = bits + np.uint32(0x1000)
    rounded &= np.uint32(0xFFFFE000)
    rounded[np.isnan(bits.view(np.float32))] = 0x7FFFE000
    return rounded
