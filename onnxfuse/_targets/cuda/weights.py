"""The weight recipes that only the GPU's GEMM uses."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfuse._codegen.weights import Rows, Weight
from onnxfuse._ir.dtypes import byte_size
from onnxfuse._lowering.kernel_ir.gemm import INTERLEAVED_COLUMNS

PACKED_ROW_BYTES = 128  # rows of a packed operand are padded with zeros to a multiple of this


@dataclass(frozen=True)
class InterleavedRows:
    """Rows placed from `start` on. Runs of INTERLEAVED_COLUMNS alternate among `interleave` operands."""

    rows: Rows
    start: int
    interleave: int


@dataclass(frozen=True)
class Concatenated(Weight):
    """The B operands of a horizontally fused GEMM, as `batch` matrices of `count` rows. Gaps are zero."""

    members: tuple[InterleavedRows, ...]
    batch: int
    count: int

    @property
    def nbytes(self) -> int:
        first = self.members[0].rows
        return self.batch * self.count * first.pitch * byte_size(first.dtype)

    def array(self) -> np.ndarray:
        first = self.members[0].rows
        fused = np.zeros((self.batch, self.count, first.pitch), f"u{byte_size(first.dtype)}")
        for member in self.members:
            rows = member.rows.array().reshape(self.batch, -1, first.pitch)
            run, within = np.divmod(np.arange(rows.shape[1]), INTERLEAVED_COLUMNS)
            fused[:, member.start + run * INTERLEAVED_COLUMNS * member.interleave + within] = rows
        return fused


@dataclass(frozen=True)
class PackedInt4(Weight):
    """Rows of int4 values, two to a byte with the first in the low nibble."""

    rows: Weight

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes // 2

    def array(self) -> np.ndarray:
        values = self.rows.array()
        return values[..., 0::2] & 15 | values[..., 1::2] << 4


@dataclass(frozen=True)
class Transposed(Weight):
    """The transpose of a matrix whose rows have `length` elements."""

    rows: Weight
    length: int

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes

    def array(self) -> np.ndarray:
        return np.ascontiguousarray(self.rows.array().reshape(-1, self.length).T)


@dataclass(frozen=True)
class RowSums(Weight):
    """The int32 sum of each row of 8-bit `values`, for the zero-point correction. Rows are `pitch` apart."""

    values: Weight
    dtype: ir.DataType
    pitch: int

    @property
    def nbytes(self) -> int:
        return self.values.nbytes // self.pitch * 4

    def array(self) -> np.ndarray:
        return (
            self.values.array().view(self.dtype.numpy()).reshape(-1, self.pitch).sum(axis=1, dtype=np.int32)
        )
