"""Each format, on each device: its error is what was predicted, and the kernels agree with the file."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import onnxfuse
from onnxfuse._calibration.formats import Format
from onnxfuse._calibration.narrowing import Narrower
from onnxfuse._calibration.quantizers import Quantizers, round_weights
from onnxfuse._calibration.regions import find_regions
from onnxfuse._calibration.statistics import gather_statistics
from onnxfuse._graph.copying import copy_model
from onnxfuse._optimize.describe import describe_fused
from onnxfuse._optimize.pipeline import Options, plan_fusion
from onnxfuse._optimize.platform import platform_for
from onnxfuse._verify.data.golden_data import DataSet
from onnxfuse._verify.tolerance import Tolerance
from tests.calibration.models import weight
from tests.support import parse, random, reference_outputs

PRODUCTS = {
    "MatMul": ("float[2, 40, 64] x", "MatMul(x, w)", (64, 48), (2, 40, 48)),
    "Gemm": ("float[80, 64] x", "Gemm<transB = 1, alpha = 0.5>(x, w)", (48, 64), (80, 48)),
    "Conv": ("float[1, 16, 9, 9] x", "Conv<pads = [1, 1, 1, 1]>(x, w)", (24, 16, 3, 3), (1, 24, 9, 9)),
}
QUANTIZED = [Format.INT8, Format.FP8, Format.INT8_PER_TOKEN, Format.INT8_WEIGHTS, Format.INT4_WEIGHTS]


def narrowed(product, form):
    """The model, its narrowed form, the predicted squared error of a row, and a new input."""
    declared, call, shape, result = PRODUCTS[product]
    proto = parse(f"g ({declared}) => (float{list(result)} y) {{ y = {call} }}", 21, w=weight(*shape))
    size = [x.dim_value for x in proto.graph.input[0].type.tensor_type.shape.dim]
    *data_sets, new = (
        DataSet(str(n), {"x": 0.5 + random(*size, seed=n)}, {}, Tolerance()) for n in range(17)
    )
    model = ir.from_proto(proto)
    fusion = plan_fusion(copy_model(model), "fp32", {}, Options())
    rows = describe_fused(fusion.model, "", platform_for("cpu"), "fp32", fusion=fusion).report["fused_ops"]
    (region,) = find_regions(fusion, rows)
    seen = gather_statistics(model, [region], data_sets, lambda _: None)
    quantizer = Quantizers(region, seen[region]).best(form)
    result = Narrower(seen, {(region, form): quantizer}).narrowed(model, {region: form})
    return proto, ir.to_proto(result), quantizer.error, new.inputs


@pytest.mark.parametrize(
    ("product", "form"), [(x, y) for x in PRODUCTS for y in (QUANTIZED[:2] if x == "Conv" else QUANTIZED)]
)
def test_a_quantized_product_errs_as_predicted_and_its_kernels_compute_the_file(device, product, form):
    model, result, predicted, feeds = narrowed(product, form)
    onnx.checker.check_model(result, full_check=True)
    (exact,), (expected,) = (reference_outputs(x, feeds) for x in (model, result))
    columns, alpha = (24 if product == "Conv" else 48), 0.5 if product == "Gemm" else 1
    assert 0.3 < np.mean((expected - exact) ** 2) * columns / (alpha**2 * predicted) < 2
    session = onnxfuse.InferenceSession(result, device, arch="sm_90" if device == "emulator" else None)
    (ours,) = session.run(None, feeds)
    assert session.stats.fallback_nodes == 0
    assert np.linalg.norm(ours - expected) < 0.1 * np.linalg.norm(expected - exact)


@pytest.mark.parametrize("form", [Format.TF32, Format.FP16, Format.BF16])
def test_a_marked_product_rounds_in_a_float32_session(ptx_device, form):
    model, result, predicted, feeds = narrowed("MatMul", form)
    fused = onnxfuse.optimize(result).model
    (ours,), (exact,) = (
        onnxfuse.InferenceSession(fused, ptx_device).run(None, feeds),
        reference_outputs(model, feeds),
    )
    assert 0.3 < np.mean((ours - exact) ** 2) * 48 / predicted < 3


@pytest.mark.parametrize("channels", [1, 7, 64])
def test_limited_pairs_cannot_saturate_16_bits(channels):
    codes, scales = round_weights(matrix := random(channels, 9, 40), Format.INT8, limits_pairs=True)
    by_channel = codes.reshape(matrix.shape)
    assert np.abs(by_channel[:-1:2] + by_channel[1::2]).max(initial=0) <= 128 and np.abs(codes).max() <= 127
    assert np.all(np.abs(by_channel * scales - matrix) <= 0.5001 * scales)
