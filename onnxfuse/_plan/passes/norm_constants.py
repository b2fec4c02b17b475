"""The products of a folded norm's gain and bias with B. Like weights, only a session evaluates them."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from onnxfuse._codegen.prepack import static, strided_form
from onnxfuse._codegen.weights import Rows
from onnxfuse._ir.scalar import Apply, Constant, Read, Scalar, walk
from onnxfuse._ir.tensor import Placeholder
from onnxfuse._lowering.kernel_ir.gemm import INTERLEAVED_COLUMNS, NORM_CHUNK, GemmKernel
from onnxfuse._lowering.kernel_ir.kernels import Axes, extent_of
from onnxfuse._plan_ir.host_expr import round_up
from onnxfuse._symbolic.expression import Dim

_FUNCTIONS: dict[str, np.ufunc] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
}


class NormConstants(NamedTuple):
    """`sums` has a column for each of the kernel's fused N. Its rows are gain B, bias B, and then the part of
    gain B from each chunk of K. If one of them is not finite, all are zero and so is `are_finite`."""

    sums: Placeholder
    are_finite: Placeholder
    gain: np.ndarray
    bias: np.ndarray


def fused_column(kernel: GemmKernel, part: int, gemm: int, column: Dim) -> Dim:
    """Where a column of one of a part's GEMMs lies along the fused N axis."""
    first = kernel.starts[part] + gemm * INTERLEAVED_COLUMNS
    return first + _interleaved(column, kernel.parts[part].interleave)


def _interleaved(column: Any, interleave: int) -> Any:
    """Takes an index expression or an array."""
    return column + column // INTERLEAVED_COLUMNS * ((interleave - 1) * INTERLEAVED_COLUMNS)


def norm_constants(kernel: GemmKernel, gain: Scalar, bias: Scalar) -> NormConstants | None:
    """`gain` and `bias` run over the kernel's K. None unless they and each B are plain constants."""
    inner = [x for x in walk([gain, bias]) if not isinstance(x, Constant)]
    loads = [x for x in inner if not (isinstance(x, Apply) and x.function in _FUNCTIONS)]
    vectors = {x: rows for x in loads if (rows := _rows(kernel, x, ()))}
    matrices = {
        (number, gemm): rows
        for number, part in enumerate(kernel.parts)
        for gemm, b in enumerate(part.b_operands)
        if (rows := _rows(kernel, b, part.n))
    }
    if len(vectors) < len(loads) or len(matrices) < sum(len(x.b_operands) for x in kernel.parts):
        return None
    n, k = static([extent_of(kernel.n), extent_of(kernel.k)])
    shape = 2 + k // NORM_CHUNK, round_up(n, INTERLEAVED_COLUMNS)
    with np.errstate(all="ignore"):
        gains, biases = (np.broadcast_to(_evaluated(x, vectors), k) for x in (gain, bias))

    @functools.cache
    def sums() -> np.ndarray:
        found = np.zeros(shape, np.float32)
        with np.errstate(all="ignore"):
            for (number, gemm), rows in matrices.items():
                b = _values(rows)
                (first,) = static([fused_column(kernel, number, gemm, 0)])
                columns = first + _interleaved(np.arange(len(b)), kernel.parts[number].interleave)
                chunks = _chunk_products(gains, b)
                found[:, columns] = np.vstack([chunks.sum(0), _chunk_products(biases, b).sum(0), chunks])
        return found

    return NormConstants(
        sums=_lazy_constant(lambda: sums() if np.isfinite(sums()).all() else np.zeros_like(sums()), shape),
        are_finite=_lazy_constant(lambda: np.isfinite(sums()).all().astype(np.float32), ()),
        gain=gains,
        bias=biases,
    )


def _chunk_products(vector: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The dot product of each chunk of `vector` with that of each row of `b`, in float64."""
    chunks = b.T.reshape(-1, NORM_CHUNK, len(b))
    return np.einsum("ck,ckn->cn", vector.reshape(-1, NORM_CHUNK), chunks, dtype=np.float64)


def _rows(kernel: GemmKernel, load: Scalar, outer: Axes) -> Rows | None:
    if not isinstance(load, Read) or not load.tensor.dtype.is_floating_point():
        return None
    form = strided_form(kernel, load, outer, ir.DataType.FLOAT)
    return form.rows if form else None


def _values(rows: Rows) -> np.ndarray:
    return rows.view().view(np.float32).reshape(-1, rows.row_length)


def _evaluated(root: Scalar, vectors: Mapping[Scalar, Rows]) -> np.ndarray:
    if isinstance(root, Apply):
        return _FUNCTIONS[root.function](*(_evaluated(x, vectors) for x in root.operands))
    return root.value if isinstance(root, Constant) else _values(vectors[root])[0]


def _lazy_constant(array: Callable[[], np.ndarray], shape: tuple[int, ...]) -> Placeholder:
    data = ir.LazyTensor(lambda: ir.Tensor(np.asarray(array())), ir.DataType.FLOAT, ir.Shape(shape))
    return Placeholder(ir.DataType.FLOAT, shape, data)
