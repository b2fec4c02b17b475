"""Lower two GEMMs with a softmax between them, recognised from their scalar expressions."""

from collections.abc import Callable, Iterator

from onnx_ir import DataType

from onnxfuse._ir.dtypes import HALVES
from onnxfuse._ir.scalar import Apply, Constant, Read, Scalar, is_nan, read, walk
from onnxfuse._ir.tensor import Combine, Contraction, Reduction
from onnxfuse._lowering.kernel_ir.kernels import AttentionKernel, Axes, Kernel, extent_of
from onnxfuse._lowering.region import NotOneKernelError, Region, axes_of
from onnxfuse._ops.compose import replaced
from onnxfuse._symbolic.expression import (
    Dim,
    Division,
    Variable,
    divide_exactly,
    is_within,
    lookups_in,
    nested_atoms,
    substitute,
    variables_of,
)
from onnxfuse._symbolic.indexing import Index, loop_index

TYPES = HALVES | {DataType.FLOAT}
LARGEST_HEAD = 256  # one tile each of Q, K and V then fits the smallest shared memory
_MOST_SCALE = 256  # up to this or its inverse, applying a scale late hardly changes what overflows


def lower_attention(region: Region, first: Contraction, second: Contraction) -> Kernel:
    _require(first.name == second.name == "gemm", "a GEMM needs whole rows of the GEMM before it")
    index = loop_index("i", second.shape)
    kernel = _lower_over(region, first, second, index, axes_of(index))
    while found := _with_grouped_queries(kernel, lambda *loops: _lower_over(region, first, second, *loops)):
        kernel = found
    return kernel


def _with_grouped_queries(
    kernel: AttentionKernel, lower_over: Callable[[Index, Axes], AttentionKernel]
) -> AttentionKernel | None:
    """Grouped-query attention: the kernel with a batch axis split in two, if K and V ignore one factor.

    That factor moves to the query axis, so the heads that share K and V are rows of one tile.
    """
    for axis, size in _batch_divisors(kernel):
        count = divide_exactly(axis.extent, size)
        if count is None or count == 1:
            continue
        parts = Variable(f"{axis.name}a", count), Variable(f"{axis.name}b", size)
        index = tuple(
            substitute(x, {axis: parts[0].expr * size + parts[1].expr}) for x in kernel.result.index
        )
        # Last among the queries, where finding a row's head takes a division by a constant.
        axes = (*(x for x in kernel.batch + kernel.queries + kernel.v_head_dim if x != axis), *parts)
        try:
            split = lower_over(index, axes)
        except NotOneKernelError:
            continue
        if len(split.queries) > len(kernel.queries):
            return split
    return None


def _batch_divisors(kernel: AttentionKernel) -> Iterator[tuple[Variable, Dim]]:
    """Each batch axis that an index of K or V divides, with the divisor."""
    indices = [x for scalar in walk([kernel.key, kernel.value]) for x in scalar.indices]
    divisions = [atom for atom in nested_atoms(*indices) if isinstance(atom, Division)]
    yield from dict.fromkeys(
        (axis, x.divisor) for x in divisions for axis in kernel.batch if axis in variables_of(x.numerator)
    )


def _lower_over(
    region: Region, first: Contraction, second: Contraction, index: Index, axes: Axes
) -> AttentionKernel:
    """`index` is that of the second GEMM's result, in terms of the loops `axes`."""
    key_index = loop_index("key", second.k)
    weight, value = second.a(region.at, index, key_index), second.b(region.at, index, key_index)
    _require(len(axes_of(key_index)) == 1, "the keys are not one axis longer than 1")
    (key_axis,) = axes_of(key_index)
    probability, score, is_shifted = _find_softmax(region, weight, key_axis)
    _require(
        _is_proportional(weight, probability, second.dtype),
        "the softmax's result is changed by more than a factor",
    )
    names = ", ".join(sorted(dtype.name.lower() for dtype in TYPES))
    _require(
        first.dtype == second.dtype in TYPES and score.dtype == DataType.FLOAT,
        f"attention takes one of {names}",
    )

    reads = region.anchor_reads([score])
    _require(
        len(reads) == 1 and reads[0].tensor is first, "each score must use one element of the first GEMM"
    )
    (product,) = reads
    in_place = not product.lookups and all(map(is_within, product.index, first.shape))
    _require(in_place, "the scores are padded or gathered")
    head_index = loop_index("d", first.k)
    (query, query_scale), (key, key_scale) = (
        _unscaled(term(region.at, product.index, head_index)) for term in (first.a, first.b)
    )
    region.require_only([], [query, key, value], "an operand needs whole rows, but is loaded in tiles")
    for operand in (query, key, value):
        is_copied = (
            isinstance(operand, Read)
            and not lookups_in(*operand.index)
            and operand.tensor.dtype == first.dtype
        )
        _require(
            is_copied or not any(isinstance(x, Read) for x in walk([operand])),
            "a GEMM's operand must be in memory; only views of it are free",
        )
    if key_axis in query.variables:
        query, key = key, query
    _require(key_axis not in query.variables, "both operands of the first GEMM change with the key")

    v_head_dim = tuple(axis for axis in axes if axis in value.variables - weight.variables)
    queries = tuple(axis for axis in axes if axis not in value.variables | key.variables)
    for size in (extent_of(axes_of(head_index)), extent_of(v_head_dim)):
        _require(isinstance(size, int), "the head size is not a constant")
        fits = isinstance(size, int) and size <= LARGEST_HEAD
        _require(fits, f"no tile holds head size {size}; the most is {LARGEST_HEAD}")

    result = read(second, index)
    for output in region.outputs:
        if any(
            x.tensor is not second
            for x in region.anchor_reads([region.at(output, loop_index("o", output.shape))])
        ):
            raise NotOneKernelError("the scores never reach memory", output)
    return AttentionKernel(
        kind="attention",
        stores=region.epilogue(result),
        dtype=first.dtype,
        batch=tuple(axis for axis in axes if axis not in v_head_dim + queries),
        queries=queries,
        keys=(key_axis,),
        head_dim=axes_of(head_index),
        v_head_dim=v_head_dim,
        query=query,
        key=key,
        value=value,
        qk=product,
        scale=query_scale * key_scale,
        score=score,
        probability=probability,
        is_shifted=is_shifted,
        weight=weight,
        result=result,
    )


def _require(condition: bool, reason: str) -> None:
    if not condition:
        raise NotOneKernelError(reason)


def _unscaled(operand: Scalar) -> tuple[Scalar, float]:
    """The operand without its constant factor, and that factor, which is free to apply to the scores."""
    match operand:
        case Apply(function="mul", operands=(rest, Constant(value=value)) | (Constant(value=value), rest)):
            factor = float(value)
        case Apply(function="div", operands=(rest, Constant(value=value))) if value:
            factor = 1 / float(value)
        case _:
            return operand, 1
    rest, inner = _unscaled(rest)
    is_mild = 1 / _MOST_SCALE <= abs(factor * inner) <= _MOST_SCALE
    return (rest, factor * inner) if is_mild else (operand, 1)


def _find_softmax(region: Region, weight: Scalar, key: Variable) -> tuple[Scalar, Scalar, bool]:
    """The probability exp(score - max) / sum inside `weight`, its score, and whether it has the max."""

    def require_over_keys(total: Read, combine: Combine, term: Scalar) -> None:
        reduction = total.tensor
        _require(isinstance(reduction, Reduction) and reduction.combine == combine, "it is not a softmax")
        assert isinstance(reduction, Reduction)
        (operand,) = reduction.operands
        axes = [axis for axis in reduction.axes if operand.shape[axis] != 1]
        same_axis = [operand.shape[axis] for axis in axes] == [key.extent] and key not in total.variables
        same_terms = same_axis and region.at(operand, replaced(total.index, axes[0], key.expr)) is term
        _require(same_terms, "the softmax runs over another axis than the keys")

    for probability in walk([weight]):
        match probability:
            case Apply(function="div", operands=(Apply(function="exp") as power, Read() as total)):
                pass
            case Apply(
                function="mul",
                operands=(Apply(function="exp") as power, factor) | (factor, Apply(function="exp") as power),
            ):
                if (inverted := _inverse(factor)) is None:
                    continue
                total = inverted
            case _:
                continue
        if total.tensor not in region.tensors:
            continue
        require_over_keys(total, "add", power)
        match power.operands[0]:
            case Apply(function="sub", operands=(score, Read(tensor=Reduction()) as top)) if (
                top.tensor in region.tensors
            ):
                require_over_keys(top, "max", score)
            case score:
                pass
        others = (x for x in walk([weight], lambda x: x is probability) if isinstance(x, Read))  # noqa: B023
        _require(
            all(x.tensor not in region.tensors for x in others), "the scores are used again after the softmax"
        )
        return probability, score, score is not power.operands[0]
    raise NotOneKernelError("no softmax leads to the A operand of the second GEMM")


def _inverse(x: Scalar) -> Read | None:
    match x:
        case Apply(function="div", operands=(Constant(value=1), Read() as total)):
            return total
    return None


def _is_proportional(x: Scalar, probability: Scalar, dtype: DataType) -> bool:
    """Whether `x` is linear in a probability that is not NaN, so that softmax's division can come last."""
    rounding = f"round_{dtype.name.lower()}"

    def is_fixed(y: Scalar) -> bool:
        return probability not in walk([y])

    def is_bare(y: Scalar) -> bool:
        return y is probability or (
            isinstance(y, Apply) and y.function == rounding and is_bare(y.operands[0])
        )

    def scales(y: Scalar) -> bool:
        match y:
            case _ if y is probability:
                return True
            case Constant(value=0):
                return True
            case Apply(function=function, operands=(inner,)) if function in (rounding, "neg"):
                return scales(inner)
            case Apply(function="mul", operands=(a, b)):
                return (is_fixed(b) and scales(a)) or (is_fixed(a) and scales(b))
            case Apply(function="div", operands=(a, b)):
                return is_fixed(b) and scales(a)
            case Apply(function="select", operands=(condition, a, b)):
                is_guard = is_bare(b) and condition is is_nan(b)
                return (is_guard or is_fixed(condition)) and scales(a) and scales(b)
        return False

    return scales(x)
