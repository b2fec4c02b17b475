"""ONNX Runtime is stricter about its own ops inside a function, and most of all at static shapes."""

import dataclasses

import numpy as np
import pytest

import onnxfuse
from tests.ops import (
    test_prefused,
    test_prefused_attention,
    test_quantization,
    test_quantized_matmul,
    test_rotary,
)
from tests.ops.tables import Table, below
from tests.support import assert_close, assert_matches_reference, random_feeds, reference_outputs, regions

FAMILIES = (test_prefused, test_prefused_attention, test_quantization, test_quantized_matmul, test_rotary)
TABLES = {
    name: dataclasses.replace(table, cases=cases)
    for family in FAMILIES
    for name, table in family.TABLES.items()
    if (cases := [case for case in table.cases if "ms." in case])
}
INPUTS = (
    "float[2, 3, 8] x, float[2, 2, 5, 4] past, int32[2, 3] ids, float[9, 8] table, float[8] gain, "
    "uint8[2, 3] codes, uint8 zero, float16 step"
)
NEVER_IN_A_FUNCTION = [
    "ms.MultiHeadAttention(x, x, x, None, None, None, past, past, num_heads=2, outputs=3)",
    "ms.EmbedLayerNormalization(ids, None, table, table, None, gain, gain, outputs=3)",
    "ms.QLinearConcat(0.5, zero, codes, 0.5, zero, codes, 1.0, zero, axis=1)",
    "ms.DequantizeLinear(codes, step)",
]


@pytest.mark.parametrize("name", TABLES)
def test_the_fused_file_runs_in_onnx_runtime_at_static_shapes(name):
    table = TABLES[name]
    model = table.model()
    feeds = random_feeds(
        model, table.feeds, **{x: int(np.ravel(sizes)[0]) for x, sizes in table.sizes.items()}
    )
    for value in model.graph.input:
        for dim, size in zip(value.type.tensor_type.shape.dim, np.shape(feeds[value.name]), strict=True):
            dim.dim_value = size
    assert_close(reference_outputs(onnxfuse.optimize(model).model, feeds), reference_outputs(model, feeds))


@pytest.mark.parametrize("case", NEVER_IN_A_FUNCTION, ids=lambda case: case.partition("(")[0])
def test_a_body_that_it_would_not_load_is_inlined_and_stays_a_fused_op(case, device):
    feeds = {"ids": below(9)}
    model = Table(INPUTS, [f"Abs({case})", case, "Softmax(table)"], feeds=feeds).model()
    assert_matches_reference(model, device, feeds=feeds)
    fused = onnxfuse.optimize(model).model
    assert [node.op_type for function in fused.functions for node in function.node] == ["Softmax"]
    for each in (model, fused):
        assert any({case[3:].partition("(")[0], "Abs"} <= set(ops) for _, ops in regions(each))
