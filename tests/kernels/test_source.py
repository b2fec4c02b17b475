"""What holds for all generated source, whatever the template."""

from pathlib import Path

import pytest

from onnxfuse._optimize import describe
from onnxfuse._targets.cuda.codegen import template
from onnxfuse._toolchain import compile_cuda
from tests.kernels.inspection import ARITHMETICS, last_calls
from tests.support import assert_matches_reference, parse, random

MODELS = Path(__file__).parents[2] / "models"
ARCHITECTURES = ["sm_80", "sm_90"]


def every_template(element="float", dtype="float32", head=16):
    return parse(
        f"""
        g ({element}[N, 8, H, H] image, int64[N, S] tokens)
          => ({element}[N, S, {head}] y, {element}[N, S, {head}] z) <int64[3] flat = {{0, 0, -1}}> {{
            features = Conv<pads = [1, 1, 1, 1]>(image, filters)
            pooled = MaxPool<kernel_shape = [2, 2]>(features)
            k = Reshape(pooled, flat)
            v = Transpose<perm = [0, 2, 1]>(k)
            q = Gather(table, tokens)
            scores = MatMul(q, k)
            p = Softmax(scores)
            mixed = MatMul(p, v)
            z = MatMul(mixed, w)
            y = LayerNormalization(mixed, gain)
        }}""",
        filters=(random(head, 8, 3, 3) / 16).astype(dtype),
        table=random(9, head, dtype=dtype),
        w=random(head, head, dtype=dtype),
        gain=random(head, dtype=dtype),
    )


def spills(model, arch, precision="tf32", shapes=None):
    kernels = describe(model, arch, precision, shapes).kernels
    return {name: compile_cuda(source, arch).spill_bytes for name, source in kernels.items()}


def test_every_template_works_with_64_bit_indices(ptx_device, monkeypatch):
    monkeypatch.setattr(template, "_INT32_INDEX_LIMIT", 1)
    calls = last_calls(assert_matches_reference(every_template(), ptx_device, N=2, H=6, S=11))
    assert {call.kind for call in calls} == {"conv", "pool", "pointwise", "attention", "gemm", "reduce"}
    assert all("using Index = long long;" in call.source for call in calls)


def test_indices_widen_before_a_tensor_outgrows_32_bits():
    model = parse("g (float[M, N] x) => (float[M, N] y) { y = Relu(x) }")
    for side, index in [(2**14, "int"), (2**16, "long long")]:
        (source,) = describe(model, shapes={"x": (side, side)}).kernels.values()
        assert f"using Index = {index};" in source


@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize("folder", ["cnn", "encoder", "decoder", "traps"])
@pytest.mark.slow
def test_no_kernel_of_a_golden_model_spills(folder, arch):
    found = {}
    for path in (MODELS / folder).rglob("model.onnx"):
        found |= {(path.parent.name, name): count for name, count in spills(path, arch).items()}
    assert found
    assert {kernel: count for kernel, count in found.items() if count} == {}


@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize("head", [64, 128])
@pytest.mark.parametrize("arithmetic", ["tf32", "fp16", "fp32"])
@pytest.mark.slow
def test_no_kernel_spills_at_sizes_that_fill_a_gpu(arithmetic, head, arch):
    element, dtype, precision = ARITHMETICS[arithmetic]
    shapes = {"image": (32, 8, 33, 33), "tokens": (32, 1024)}
    found = spills(every_template(element, dtype, head), arch, precision, shapes)
    assert len(found) == 6
    assert {name: count for name, count in found.items() if count} == {}


@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize("head", [64, 128])
@pytest.mark.parametrize("arithmetic", ["tf32", "fp16", "fp32"])
@pytest.mark.parametrize("bias", ["B, 1, 1, S", "B, 1, S, S"])
@pytest.mark.slow
def test_attention_with_a_mask_does_not_spill(bias, arithmetic, head, arch):
    element, _, precision = ARITHMETICS[arithmetic]
    heads = f"{element}[B, 12, S, {head}]"
    model = parse(f"""
        g ({heads} q, {heads} k, {heads} v, {element}[{bias}] bias) => ({heads} y) {{
            turned = Transpose<perm = [0, 1, 3, 2]>(k)
            product = MatMul(q, turned)
            scores = Add(product, bias)
            p = Softmax(scores)
            y = MatMul(p, v)
        }}""")
    assert list(spills(model, arch, precision, {"q": (32, 12, 512, head)}).values()) == [0]


@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize("arithmetic", ["tf32", "fp16", "fp32"])
@pytest.mark.parametrize("turned", [0, 1])
def test_a_large_product_of_two_inputs_does_not_spill(turned, arithmetic, arch):
    element, _, precision = ARITHMETICS[arithmetic]
    square = f"{element}[4096, 4096]"
    model = parse(
        f"g ({square} a, {square} b, {element}[4096] c) => ({square} y)"
        f"{{ p = Gemm<transB = {turned}>(a, b, c) y = Gelu(p) }}",
        opset=20,
    )
    assert list(spills(model, arch, precision).values()) == [0]


def test_no_text_from_the_model_reaches_the_source():
    plain, hostile = every_template(), every_template()
    text, graph = '*/ "\n#error from the model: ', hostile.graph
    for named in (graph, *graph.input, *graph.output, *graph.initializer, *graph.node):
        named.name, named.doc_string = text + named.name, text
    for names in (names for node in graph.node for names in (node.input, node.output)):
        names[:] = [text + name for name in names]
    for dim in (dim for value in (*graph.input, *graph.output) for dim in value.type.tensor_type.shape.dim):
        if dim.dim_param:
            dim.dim_param = text + dim.dim_param
    kernels = describe(hostile).kernels
    assert len(kernels) == 6
    assert kernels == describe(plain).kernels
