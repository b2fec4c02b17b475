"""`onnxfuse.optimize`: what it takes, and the figures it reports."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import onnxfuse
from onnxfuse import InferenceSession, InputError
from tests.support import parse, random, random_feeds

MODELS = Path(__file__).parents[2] / "models"


@pytest.fixture
def model():
    return parse(
        """
        g (float[M, 16] x) => (float[M, 8] y) {
            p = MatMul(x, w)
            y = Relu(p)
        }""",
        w=random(16, 8),
    )


@pytest.mark.parametrize("form", ["str", "Path", "ModelProto", "ir.Model", "gs.Graph"])
def test_each_form_of_a_model_gives_the_same_result_and_is_left_unchanged(model, tmp_path, form):
    onnx.save(model, path := tmp_path / "model.onnx")
    if form == "gs.Graph":
        graphsurgeon = pytest.importorskip("onnx_graphsurgeon")
        source, as_proto = graphsurgeon.import_onnx(onnx.load(path)), graphsurgeon.export_onnx
    else:
        source, as_proto = {
            "str": (str(path), onnx.load),
            "Path": (path, onnx.load),
            "ModelProto": (onnx.load(path), lambda proto: proto),
            "ir.Model": (ir.load(path), ir.to_proto),
        }[form]
    before = as_proto(source).SerializeToString()
    result, expected = onnxfuse.optimize(source), onnxfuse.optimize(model)
    assert result.report["fused_ops"] == expected.report["fused_ops"]
    assert result.model.graph.initializer == expected.model.graph.initializer
    assert as_proto(source).SerializeToString() == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "fp4"}, "unknown precision 'fp4'"),
        ({"shapes": {"z": (1, 16)}}, "a shape is given for 'z', but the inputs are 'x'"),
        ({"shapes": {"x": (1, 17)}}, "does not fit"),
        ({"shapes": {"x": (-1, 16)}}, "whole numbers from 0"),
    ],
)
def test_a_bad_option_is_refused(model, options, message):
    with pytest.raises(InputError, match=message):
        onnxfuse.optimize(model, **options)


def test_what_is_not_a_model_is_refused():
    with pytest.raises(InputError, match="not int"):
        onnxfuse.optimize(7)


def test_the_summary_counts_work_at_the_stated_shapes(model):
    x, w, y = 4 * 10 * 16, 4 * 16 * 8, 4 * 10 * 8
    report = onnxfuse.optimize(model, shapes={"x": (10, 16)}).report
    assert report["assumptions"]["shapes"] == {"x": [10, 16]}
    summary = report["summary"]
    assert (summary["kernels_before"], summary["kernels_after"], summary["fusions"]) == (2, 1, {"gemm": 1})
    assert (summary["bytes_before"], summary["flops"]) == (x + w + 3 * y, 2 * 10 * 16 * 8)
    assert summary["bytes_after"] == x + w + y


def assert_report_tells_the_launches(model, feeds):
    result = onnxfuse.optimize(model, shapes={name: x.shape for name, x in feeds.items()})
    session = InferenceSession(result.model, "emulator")
    session.run(None, feeds)
    summary, stats = result.report["summary"], session.stats
    assert (summary["kernels_after"], summary["fallback_nodes"]) == (stats.launches, stats.fallback_nodes)


@pytest.mark.parametrize("name", ["cnn", "encoder", "decoder"])
def test_kernels_after_is_what_a_session_launches(name):
    model = onnx.load(MODELS / name / "model.onnx")
    tensors = map(onnx.load_tensor, (MODELS / name / "test_data_set_0").glob("input_*.pb"))
    assert_report_tells_the_launches(
        model, {x.name: np.array(onnx.numpy_helper.to_array(x)) for x in tensors}
    )


def test_kernels_after_counts_each_pass_of_a_split_reduction_and_no_fallback():
    model = parse("""
        g (float[2, N] x) => (float[2, N] y) {
            p = Softmax(x)
            hot = Hardmax(p)
            y = Add(hot, p)
        }""")
    assert_report_tells_the_launches(model, random_feeds(model, N=40_000))


def test_an_id_outlives_a_change_elsewhere_in_the_model(model):
    (before,) = onnxfuse.optimize(model).report["fused_ops"]
    model.graph.node[0].input[0] = "earlier"
    model.graph.node.insert(0, onnx.helper.make_node("Softmax", ["x"], ["earlier"]))
    _, after = onnxfuse.optimize(model).report["fused_ops"]
    assert after["id"] == before["id"]


def test_save_writes_the_report_beside_the_model_and_never_replaces_the_input(model, tmp_path):
    onnx.save(model, source := tmp_path / "model.onnx")
    result = onnxfuse.optimize(source)
    result.save(tmp_path / "fused.onnx")
    assert onnx.load(tmp_path / "fused.onnx") == result.model
    assert json.loads((tmp_path / "fused.report.json").read_text()) == result.report
    with pytest.raises(InputError):
        result.save(source)
    assert onnx.load(source) == model
