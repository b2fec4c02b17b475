"""Two products with a softmax between them, recognised by what the scalar expressions mean."""

from onnx_ir import DataType

from onnxfuse._lowering.kernels import AttentionKernel, Kernel, extent_of
from onnxfuse._lowering.region import NotOneKernelError, Region, axes_of
from onnxfuse._ops.compose import replaced
from onnxfuse._ops.dtypes import HALVES
from onnxfuse._ops.scalar import Apply, Constant, Read, Scalar, is_nan, read, walk
from onnxfuse._ops.tensor import Combine, Contraction, Reduction
from onnxfuse._symbolic.expression import Variable, is_within
from onnxfuse._symbolic.indexing import loop_index

TYPES = HALVES | {DataType.FLOAT}
LARGEST_HEAD = 128  # a warp keeps a row of the result in registers
_LARGEST_FLOAT16 = 65504


def lower_attention(region: Region, first: Contraction, second: Contraction) -> Kernel:
    _require(first.name == second.name == "gemm", "a kernel holds one convolution")
    index, key_index = loop_index("i", second.shape), loop_index("key", second.depth)
    weight, value = second.left(region.at, index, key_index), second.right(region.at, index, key_index)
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

    products = region.anchor_reads([score])
    _require(
        len(products) == 1 and products[0].tensor is first, "each score must use one element of the product"
    )
    (product,) = products
    in_place = not product.lookups and all(map(is_within, product.index, first.shape))
    _require(in_place, "the scores are padded or gathered")
    for operand in (*first.operands, second.operands[1]):
        region.require_stored_operand(operand)
    depth = loop_index("d", first.depth)
    query, key = first.left(region.at, product.index, depth), first.right(region.at, product.index, depth)
    if key_axis in query.variables:
        query, key = key, query
    _require(key_axis not in query.variables, "both operands of the first product change with the key")

    axes = axes_of(index)
    width = tuple(axis for axis in axes if axis in value.variables - weight.variables)
    queries = tuple(axis for axis in axes if axis not in value.variables | key.variables)
    for size in (extent_of(axes_of(depth)), extent_of(width)):
        _require(isinstance(size, int), "the head size is not a constant")
        _require(isinstance(size, int) and size <= LARGEST_HEAD, f"head size {size} is over {LARGEST_HEAD}")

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
        batch=tuple(axis for axis in axes if axis not in width + queries),
        queries=queries,
        keys=(key_axis,),
        depth=axes_of(depth),
        width=width,
        query=query,
        key=key,
        value=value,
        product=product,
        score=score,
        probability=probability,
        is_shifted=is_shifted,
        weight=weight,
        result=result,
    )


def _require(condition: bool, reason: str) -> None:
    if not condition:
        raise NotOneKernelError(reason)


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
    raise NotOneKernelError("no softmax leads to the left operand of the second product")


def _inverse(x: Scalar) -> Read | None:
    match x:
        case Apply(function="div", operands=(Constant(value=1), Read() as total)):
            return total
    return None


def _is_proportional(x: Scalar, probability: Scalar, dtype: DataType) -> bool:
    """Whether scaling a probability that is not NaN scales `x` alike, so that the sum can divide last.

    Until it does, a probability may be 1, so in float16 its factor must be one that float16 holds.
    """
    rounding = f"round_{dtype.name.lower()}"

    def is_fixed(y: Scalar) -> bool:
        return probability not in walk([y])

    def is_bare(y: Scalar) -> bool:
        return y is probability or (
            isinstance(y, Apply) and y.function == rounding and is_bare(y.operands[0])
        )

    def scaled(y: Scalar, factor: Scalar, may_grow: bool) -> bool:
        if dtype != DataType.FLOAT16:
            return is_fixed(factor) and scales(y, may_grow)
        return may_grow and is_fixed(factor) and _fits_float16(factor) and scales(y, may_grow=False)

    def scales(y: Scalar, may_grow: bool) -> bool:
        match y:
            case _ if y is probability:
                return True
            case Constant(value=0):
                return True
            case Apply(function=function, operands=(inner,)) if function in (rounding, "neg"):
                return scales(inner, may_grow)
            case Apply(function="mul", operands=(a, b)):
                return scaled(a, b, may_grow) or scaled(b, a, may_grow)
            case Apply(function="div", operands=(a, b)):
                return scaled(a, 1 / b, may_grow)
            case Apply(function="select", operands=(condition, a, b)):
                is_guard = is_bare(b) and condition is is_nan(b)
                return (is_guard or is_fixed(condition)) and scales(a, may_grow) and scales(b, may_grow)
        return False

    return scales(x, may_grow=True)


def _fits_float16(x: Scalar) -> bool:
    match x:
        case Constant(value=value):
            return bool(abs(value) <= _LARGEST_FLOAT16)
        case Apply(function="div", operands=(Constant(value=1), Constant(value=value))):
            return bool(abs(value) * _LARGEST_FLOAT16 >= 1)
        case Read(tensor=tensor):
            return tensor.dtype == DataType.FLOAT16
    return isinstance(x, Apply) and x.function == "round_float16"
