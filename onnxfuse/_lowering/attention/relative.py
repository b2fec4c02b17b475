"""Attention with relative positions (Shaw et al., 2018), whose tables are zero outside a window, as in VITS.

    score[i, j] = q[i] . k[j] + q[i] . key_table[j - i]
    result[i] = sum over j of probability[i, j] * (v[j] + value_table[j - i])

An export pads each table to 2n - 1 rows, and skews the products with pads and reshapes. Here nothing of size
n * n reaches memory. A narrow GEMM makes the key table's terms, one attention finds the probabilities inside
the window, and another attends to the values and adds the value table's terms in its epilogue.
"""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from onnxfuse._ir.scalar import Read, Scalar, cast, constant, equal, inside, position, read, select
from onnxfuse._ir.tensor import Contraction, Map, Reader, Reduction, Tensor
from onnxfuse._lowering.attention.lower import lower_attention
from onnxfuse._lowering.gemm.lower import lower_gemms
from onnxfuse._lowering.kernel_ir.kernels import Kernel
from onnxfuse._lowering.region import NotOneKernelError, Region
from onnxfuse._symbolic.expression import Dim, Variable, variables_of
from onnxfuse._symbolic.indexing import Index, loop_index

_WIDEST_WINDOW = 33  # since the epilogue has a term for each row


class _Window(NamedTuple):
    """The rows of a padded table that are not padding."""

    first: Dim
    width: int


def lower_relative_attention(region: Region) -> list[Kernel] | None:
    """None if no GEMM multiplies skewed probabilities by a padded table. Raises NotOneKernelError."""
    gemms, boundary = region.contractions, region.at.boundary
    if len(gemms) not in (3, 4) or any(x.name != "gemm" or len(x.k) != 1 or x.rank < 2 for x in gemms):
        return None
    softmax = region.following(x for x in region.anchors if isinstance(x, Reduction))
    skewed = ((x, _value_window(region, x)) for x in gemms if x in softmax)
    values = next(((x, *found) for x, found in skewed if found), None)
    if values is None:
        return None
    kernels, expansions, stored = list[Kernel](), dict[Tensor, Tensor](), set[Tensor]()
    for gemm in (x for x in gemms if x not in softmax):
        if window := _key_window(region, gemm):
            narrow, expansions[gemm] = _key_terms(gemm, window)
            kernels.append(lower_gemms(_with_only([narrow], boundary, narrow), [narrow], []))
            stored.add(narrow)
    near, expansions[values[0]] = _value_terms(*values)
    for outputs in ([near], region.outputs):
        part = _Expanded(outputs, lambda x: x in stored or boundary(x), expansions)
        if len(part.contractions) != 2 or not all(
            isinstance(x, Contraction | Reduction) for x in part.anchors
        ):
            raise NotOneKernelError("relative attention shares its kernels only with pointwise work")
        kernels.append(lower_attention(part, *part.contractions))
        stored.add(near)
    if unstored := [x for x in region.outputs if x in expansions]:
        raise NotOneKernelError("a relative term never reaches memory", unstored[0])
    return kernels


def _with_only(outputs: Sequence[Tensor], boundary: Callable[[Tensor], bool], anchor: Tensor) -> Region:
    region = Region(outputs, boundary)
    if region.anchors != [anchor]:
        raise NotOneKernelError("a GEMM's operand must be in memory; only views of it are free")
    return region


class _Expanded(Region):
    """A region in which some tensors are computed as their `expansions` are."""

    def __init__(
        self,
        outputs: Sequence[Tensor],
        boundary: Callable[[Tensor], bool],
        expansions: Mapping[Tensor, Tensor],
    ) -> None:
        super().__init__(outputs, lambda x: x in expansions or boundary(x))
        self.at = _ExpandingReader(boundary, expansions)


class _ExpandingReader(Reader):
    def __init__(self, boundary: Callable[[Tensor], bool], expansions: Mapping[Tensor, Tensor]) -> None:
        super().__init__(boundary)
        self._expansions = expansions

    def element(self, tensor: Tensor, index: Index) -> Scalar:
        return super().element(self._expansions.get(tensor, tensor), index)


def _window(region: Region, table: Scalar, row: Dim) -> _Window | None:
    if not isinstance(table, Read) or table.tensor in region.tensors or table.lookups:
        return None
    firsts = [row - x for x in table.guard if not variables_of(row - x)]
    lasts = [row + x for x in table.guard if not variables_of(row + x)]
    if len(firsts) != 1 or len(lasts) != 1 or not variables_of(row):
        return None
    width = lasts[0] - firsts[0] + 1
    return _Window(firsts[0], width) if isinstance(width, int) and 1 < width <= _WIDEST_WINDOW else None


def _key_window(region: Region, gemm: Contraction) -> _Window | None:
    index, k = loop_index("i", gemm.shape), loop_index("k", gemm.k)
    if not variables_of(index[-1]).isdisjoint(gemm.a(region.at, index, k).variables):
        return None
    return _window(region, gemm.b(region.at, index, k), index[-1])


def _key_terms(gemm: Contraction, window: _Window) -> tuple[Contraction, Map]:
    """The columns of `gemm` inside the window, and all of it in terms of those.

    One column of padding stands for the rest, which is zero only if the query is finite.
    """
    narrow = Contraction(
        gemm.dtype,
        (*gemm.shape[:-1], window.width + 1),
        gemm.k,
        gemm.a,
        lambda at, index, k: gemm.b(at, (*index[:-1], index[-1] + window.first), k),
        "gemm",
        operands=gemm.operands,
    )

    def element(at: Reader, index: Index) -> Scalar:
        column, padding = index[-1] - window.first, at(narrow, (*index[:-1], window.width))
        return at.when(
            [column, window.width - 1 - column], lambda: at(narrow, (*index[:-1], column)), padding
        )

    return narrow, Map(gemm.dtype, gemm.shape, element, operands=(narrow,))


def _value_window(region: Region, gemm: Contraction) -> tuple[Tensor, _Window] | None:
    """The probabilities that `gemm` reads skewed, and its table's window, which starts at `j - i`."""
    index, k, length = loop_index("i", gemm.shape), loop_index("k", gemm.k), gemm.shape[-2]
    table = gemm.b(region.at, index, k)
    if not (window := _window(region, table, k[0])) or gemm.k[0] != 2 * length - 1:
        return None
    if not isinstance(offset := window.first - (length - 1), int):
        return None
    x = gemm.operands[0]
    while isinstance(x, Map) and x in region.tensors and x.operands:
        if x.shape == (*gemm.shape[:-1], length) and _is_skewed(gemm, x):
            return x, _Window(offset, window.width)
        x = x.operands[0]
    return None


def _is_skewed(gemm: Contraction, probabilities: Tensor) -> bool:
    """Whether term `j - i + n - 1` of row i is `probabilities[i, j]`, and zero where there is no such j."""
    *batch, row, column = loop_index("i", gemm.shape)
    length, at = gemm.shape[-2], Reader(lambda x: x is probabilities)
    key, beyond = Variable("key", length).expr, Variable("beyond", length - 1).expr
    later_row = Variable("later", length - 1).expr + 1

    def term(i: Dim, j: Dim) -> Scalar:
        return gemm.a(at, (*batch, i, column), (j - i + length - 1,))

    # A key before the first lies in the row above, so the first row is a case of its own.
    outside = term(row, length + beyond), term(0, -1 - beyond), term(later_row, -1 - beyond)
    is_inside_right = term(row, key) is read(probabilities, (*batch, row, key))
    return is_inside_right and all(x is constant(0, gemm.dtype) for x in outside)


def _value_terms(gemm: Contraction, probabilities: Tensor, window: _Window) -> tuple[Contraction, Map]:
    """The probabilities inside the window, and `gemm` in terms of those.

    Key j's is in column `j % width`, so that it is a product with values that no query affects.
    """
    length, (offset, width), zero = gemm.shape[-2], window, constant(0, gemm.dtype)

    def weight(at: Reader, index: Index, key: Index) -> Scalar:
        place = key[0] - index[-2] - offset
        return select(inside((place, width - 1 - place)), at(probabilities, (*index[:-1], *key)), zero)

    def one_hot(at: Reader, index: Index, key: Index) -> Scalar:
        return select(equal(position(key[0] % width), position(index[-1])), constant(1, gemm.dtype), zero)

    shape = (*gemm.shape[:-1], width)
    near = Contraction(gemm.dtype, shape, (length,), weight, one_hot, "gemm", operands=(probabilities,))

    def term(at: Reader, index: Index, distance: Dim) -> Scalar:
        row = distance + length - 1
        table = at.when([row, 2 * length - 2 - row], lambda: gemm.b(at, index, (row,)), zero)
        return at(near, (*index[:-1], (index[-2] + distance % width) % width)) * table

    def element(at: Reader, index: Index) -> Scalar:
        terms = (term(at, index, offset + x) for x in range(width))
        return cast(functools.reduce(operator.add, terms), gemm.dtype)

    return near, Map(gemm.dtype, gemm.shape, element, operands=(near,))
