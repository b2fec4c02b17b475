"""Prepack a recurrence's constant weights into panels of columns, which every target reads in order."""

from dataclasses import dataclass, replace

import numpy as np

from onnxfuse._codegen.generator import TensorLayout
from onnxfuse._codegen.prepack import data_of, static
from onnxfuse._codegen.weights import Rows, Weight
from onnxfuse._ir.dtypes import FLOATS
from onnxfuse._ir.scalar import Read, read
from onnxfuse._ir.tensor import Placeholder, Tensor
from onnxfuse._lowering.kernel_ir.kernels import extent_of, flat_index
from onnxfuse._lowering.kernel_ir.recurrence import RecurrenceKernel, RecurrenceStage
from onnxfuse._symbolic.expression import terms_of
from onnxfuse._symbolic.indexing import dense_strides, offset_of

PANEL_WIDTH = 64


def padded_columns(stage: RecurrenceStage) -> int:
    return -(-stage.columns // PANEL_WIDTH) * PANEL_WIDTH


@dataclass(frozen=True)
class RecurrentPanels(Weight):
    """`rows`, which are (direction, n, k), as (direction, panel, k, column), zero-padded."""

    rows: Rows

    @property
    def shape(self) -> tuple[int, int, int, int]:
        directions, n, k = self.rows.shape
        return directions, -(-n // PANEL_WIDTH), k, PANEL_WIDTH

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes // self.rows.shape[1] * self.shape[1] * PANEL_WIDTH

    def array(self) -> np.ndarray:
        directions, panels, k, _ = self.shape
        rows = np.pad(self.rows.view(), [(0, 0), (0, -self.rows.shape[1] % PANEL_WIDTH), (0, 0)])
        return np.ascontiguousarray(rows.reshape(directions, panels, PANEL_WIDTH, k).swapaxes(2, 3))


def with_packed_weights(
    kernel: RecurrenceKernel, layouts: dict[Tensor, TensorLayout], weights: dict[Tensor, Weight]
) -> RecurrenceKernel:
    """Registers the panels in `layouts` and `weights`."""

    def packed(stage: RecurrenceStage) -> RecurrenceStage:
        if (rows := _rows_of(kernel, stage)) is None:
            return stage
        panels = RecurrentPanels(rows)
        tensor = Placeholder(rows.dtype, panels.shape)
        weights[tensor] = panels
        layouts[tensor] = TensorLayout(rows.dtype, dense_strides(panels.shape), packed=True)
        direction, n, k = map(flat_index, (kernel.directions, stage.n, kernel.k))
        return replace(stage, weight=read(tensor, (direction, n // PANEL_WIDTH, k, n % PANEL_WIDTH)))

    return replace(kernel, stages=tuple(map(packed, kernel.stages)))


def _rows_of(kernel: RecurrenceKernel, stage: RecurrenceStage) -> Rows | None:
    """The weight, if it is a strided view of a constant."""
    load, loops = stage.weight, (kernel.directions, stage.n, kernel.k)
    if not isinstance(load, Read) or load.guard or load.tensor.dtype not in FLOATS:
        return None
    factors = dict(terms_of(offset_of(load.index, dense_strides(load.tensor.shape))))
    offset = factors.pop((), 0)
    strides = tuple(factors.pop(axes, 0) for axes in loops)
    if factors or (data := data_of(load.tensor)) is None:
        return None
    return Rows(data, id(data), load.dtype, static([extent_of(x) for x in loops]), strides, offset)
