"""The kind of a region, which starts its function's name in the fused file.

The file must not depend on the target, so these bounds are fixed. They only name a region: each target
decides for itself whether to split a reduction.
"""

from collections.abc import Callable

from onnxfuse._ir.dtypes import byte_size
from onnxfuse._lowering.kernel_ir.kernels import Axes, Kernel, ReduceKernel, extent_of
from onnxfuse._symbolic.expression import Dim
from onnxfuse._symbolic.indexing import dense_strides, offset_of
from onnxfuse._symbolic.lanes import Lanes

_MOST_TILES = 216  # with more, the rows alone are enough parallel work
_LONG_ROW, _LONG_ROW_BYTES = 2**14, 2**16
# An outer reduction is tiled over adjacent rows.
_OUTER_TILE_ROWS, _OUTER_TILE_ELEMENTS = 32, 2**13


def region_kind(kernel: Kernel, hint: Callable[[Dim], int]) -> str:
    """The kernel's kind, or "split_reduce" for a reduction of a few long rows at the hinted sizes."""
    if not isinstance(kernel, ReduceKernel) or kernel.kind != "reduce":
        return kernel.kind
    rows, columns = hint(extent_of(kernel.rows)), hint(extent_of(kernel.columns))
    reads = [x for x in kernel.reads if x.variables.issuperset(kernel.columns)]
    offsets = [offset_of(x.index, dense_strides(x.tensor.shape)) for x in reads]

    def unit_strides(axes: Axes) -> int:
        return sum(Lanes(axis, 2, {}, lambda _: True).step(x) == 1 for axis in axes for x in offsets)

    if unit_strides(kernel.rows) > unit_strides(kernel.columns):
        tile_rows = _OUTER_TILE_ROWS
        if isinstance(extent_of(kernel.rows), int):
            tile_rows = min(1 << (rows - 1).bit_length(), tile_rows)
        is_split = tile_rows * columns > _OUTER_TILE_ELEMENTS and rows <= _MOST_TILES * tile_rows
    else:
        row_bytes = columns * max(min((byte_size(x.tensor.dtype) for x in reads), default=4), 2)
        is_split = columns > _LONG_ROW and row_bytes >= _LONG_ROW_BYTES and rows <= _MOST_TILES
    return "split_reduce" if is_split else "reduce"
