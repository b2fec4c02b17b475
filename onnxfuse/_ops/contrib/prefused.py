"""The GEMMs, activations and norms that ONNX Runtime's optimizers write, as the ops that they replaced."""

from collections.abc import Sequence

from onnx_ir import DataType

from onnxfuse._ir import scalar
from onnxfuse._ir.problems import Problem
from onnxfuse._ir.tensor import ShapeTensor, Tensor
from onnxfuse._ops.compose import (
    added,
    elementwise,
    filled,
    fusion_barrier,
    positions,
    reduce,
    reshape,
    transpose,
)
from onnxfuse._ops.conv_pool import convolution
from onnxfuse._ops.gathers import rows_of
from onnxfuse._ops.matmul import gemm
from onnxfuse._ops.registry import Call, Kind, op

# The attributes that each activation takes, in the order they are given.
_ACTIVATIONS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}


def _activation(call: Call) -> tuple[str, Sequence[str]]:
    name = call.attribute("activation", "")
    call.require(not name or name in _ACTIVATIONS, f"kernels take the activations {', '.join(_ACTIVATIONS)}")
    return name or "Identity", _ACTIVATIONS.get(name, ())


@op("com.microsoft::FusedConv", Kind.ANCHOR)
def fused_convolution(call: Call) -> Tensor:
    (name, keys), values = _activation(call), call.attribute("activation_params", ())
    call.require(len(values) == len(keys), "its activation_params do not fit its activation")
    result = added(call, convolution(call), call.optional(3))
    if name == "Clip":
        return call.standard(name, result, *(ShapeTensor(result.dtype, (), (x,)) for x in values))
    return call.standard(name, result, **dict(zip(keys, values, strict=True)))


@op("com.microsoft::FusedGemm", Kind.ANCHOR)
def fused_gemm(call: Call) -> Tensor:
    name, keys = _activation(call)
    attributes = {key: call.attribute(f"activation_{key}") for key in keys}
    call.require(None not in attributes.values(), "its activation lacks an attribute")
    return call.standard(name, gemm(call), **attributes)


@op("com.microsoft::FusedMatMul com.microsoft::TransposeMatMul", Kind.ANCHOR)
def fused_matmul(call: Call) -> Tensor:
    def transposed(x: Tensor, side: str) -> Tensor:
        order = list(range(x.rank))
        if call.attribute(f"transBatch{side}", 0):
            call.require(call[0].rank == call[1].rank > 2, "it transposes batch axes that it does not have")
            order = [*order[1:-1], 0, order[-1]]
        if call.attribute(f"trans{side}", 0) and x.rank > 1:
            order[-2:] = order[-1], order[-2]
        return transpose(x, order)

    alpha, result = (
        call.attribute("alpha", 1.0),
        call.standard("MatMul", transposed(call[0], "A"), transposed(call[1], "B")),
    )
    return result if alpha == 1 else elementwise(call, lambda x: x * alpha, result)


@op("com.microsoft::Gelu com.microsoft::BiasGelu com.microsoft::FastGelu", Kind.POINTWISE)
def biased_gelu(call: Call) -> Tensor:
    approximate = "tanh" if call.node.op_type == "FastGelu" else "none"
    return call.standard("Gelu", added(call, call[0], call.optional(1)), approximate=approximate)


@op("com.microsoft::QuickGelu", Kind.POINTWISE)
def quick_gelu(call: Call) -> Tensor:
    return call.standard("Swish", call[0], alpha=call.attribute("alpha", 1.702))


@op("com.microsoft::SkipLayerNormalization com.microsoft::SkipSimplifiedLayerNormalization", Kind.REDUCTION)
def skip_normalization(call: Call) -> list[Tensor]:
    is_wanted = (x.uses() or x.is_graph_output() for x in call.node.outputs[1:3])
    call.require(not any(is_wanted), "runtimes disagree on its statistics")
    epsilon = call.attribute("epsilon", 1e-12)
    if call.node.op_type == "SkipLayerNormalization":
        total = added(call, call[0], call[1], call.optional(4))
        result = call.standard("LayerNormalization", total, call[2], call.optional(3), epsilon=epsilon)
    else:
        total = added(call, call[0], call[1], call.optional(3))
        result = call.standard("RMSNormalization", total, call[2], epsilon=epsilon)
    unused = (ShapeTensor(DataType.FLOAT, (0,), ()) for _ in range(2))
    return [result, *unused, total]


@op(
    "com.microsoft::EmbedLayerNormalization",
    Kind.REDUCTION,
    fits_a_function=lambda types: len(types) < 3,
)
def embedding_normalization(call: Call) -> list[Tensor]:
    tokens, segments, mask = call[0], call.optional(1), call.optional(7)
    call.require(tokens.rank == 2, "its tokens are not a matrix")
    call.attribute("mask_index_type")  # only for shape inference
    places = call.optional(8) or positions(tokens.shape, 1)
    ids = enumerate((tokens, places, segments), 2)
    total = added(call, *(rows_of(call, call[slot], x, problem=Problem.TOKEN) for slot, x in ids if x))
    result = call.standard(
        "LayerNormalization", total, call[5], call[6], epsilon=call.attribute("epsilon", 1e-12)
    )
    lengths: Tensor = filled(scalar.constant(0, DataType.INT32), DataType.INT32, tokens.shape[:1])
    if mask is not None:
        call.require_equal(mask.shape, tokens.shape)
        ones = elementwise(call, lambda x: scalar.cast(scalar.equal(x, 1), x.dtype), mask)
        lengths = reshape(reduce(ones, "add", [1]), tokens.shape[:1])
    return [result, fusion_barrier(lengths), total]
