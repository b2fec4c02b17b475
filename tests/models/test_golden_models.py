"""Every model in models/, on our kernels and, as a fused file, in stock ONNX Runtime."""

import dataclasses
import functools
from pathlib import Path

import onnx
import onnxruntime
import pytest

import onnxfuse
from onnxfuse._graph.onnx_runtime import run_session
from onnxfuse._optimize import describe
from onnxfuse._optimize.platform import platform_for
from onnxfuse._verify.comparison import compare
from onnxfuse._verify.data import golden_data
from onnxfuse._verify.reference import input_signature, signature
from onnxfuse._verify.verify_model import verify_model
from tests.kernels.inspection import last_calls

FOLDERS = sorted(path.parent for path in (Path(__file__).parents[2] / "models").rglob("model.onnx"))
FALLBACK_NODES = {"random_twins": 2}
# Its result is a small difference of large products, which rounded operands cannot give.
ONLY_AT_FP32 = {"distances_by_product"}
PRODUCTS = {"Attention", "Conv", "ConvTranspose", "Gemm", "MatMul"}


def has_a_product(folder):
    model = onnx.load(folder / "model.onnx")
    return any(node.op_type in PRODUCTS for body in (model.graph, *model.functions) for node in body.node)


def for_each(folders):
    return pytest.mark.parametrize("folder", folders, ids=lambda folder: folder.name)


@pytest.fixture(scope="module")
def fused(tmp_path_factory):
    @functools.cache
    def fuse(folder):
        path = tmp_path_factory.mktemp(folder.name) / "fused.onnx"
        onnxfuse.optimize(folder / "model.onnx").save(path)
        return path

    return fuse


def assert_gives_golden_outputs(session, run, folder):
    """With rtol and atol alone: these models are too small to need the allowance for scale."""
    data_sets = golden_data.data_sets_named(folder)
    for data_set in data_sets:
        tolerance = dataclasses.replace(golden_data.read_tolerance(data_set), is_stated=True)
        outputs = signature(session.get_outputs())
        golden = golden_data.read_values(data_set, "output", outputs)
        values = run(golden_data.read_values(data_set, "input", input_signature(session)))
        for name, value in zip(outputs, values, strict=True):
            (comparison,) = compare(name, value, golden[name], tolerance)
            assert comparison.mismatch is None, f"{data_set.name}, {name}"


def assert_report_tells_the_run(path, session, feeds):
    if feeds.keys() - {x.name for x in session.get_inputs()}:
        return  # a report takes each overridable initializer at its default
    shapes = {name: x.shape for name, x in feeds.items()}
    report = describe(path, platform_for(session.device), "fp32", shapes).report
    summary, stats = report["summary"], session.stats
    if any(x["kind"] == "control" for x in report["graph"]) and not report["assumptions"]["exact"]:
        return  # the data chose the branch
    assert (summary["kernels_after"], summary["fallback_nodes"]) == (stats.launches, stats.fallback_nodes)
    if not report["fallbacks"] and all(x["kind"] != "control" for x in report["graph"]):
        calls = last_calls(session)
        for op in (x for x in report["fused_ops"] if x["kernels"]):
            assert set(op["kernels"]) <= {x.name for x in calls}
            assert any(x.schedule in op["schedule"] for x in calls if x.name == op["kernels"][0])


def test_the_models_are_found():
    assert {"cnn", "encoder", "decoder", "swin", "unet", *FALLBACK_NODES} < {
        folder.name for folder in FOLDERS
    }


@for_each(FOLDERS)
def test_with_no_options(folder, fused, device):
    session = onnxfuse.InferenceSession(fused(folder), device=device)

    def run(feeds):
        outputs = session.run(None, feeds)
        assert session.stats.fallback_nodes == FALLBACK_NODES.get(folder.name, 0)
        assert_report_tells_the_run(fused(folder), session, feeds)
        return outputs

    assert_gives_golden_outputs(session, run, folder)
    assert session.stats.kernels > 0


@for_each([x for x in FOLDERS if has_a_product(x) and x.name not in ONLY_AT_FP32])
@pytest.mark.parametrize("precision", [pytest.param("tf32", marks=pytest.mark.slow), "fp16"])
def test_at_a_lower_precision(folder, fused, precision, ptx_device):
    verification = verify_model(fused(folder), data=folder, device=ptx_device, precision=precision)
    assert [each for each in verification.comparisons if each.mismatch] == []
    assert verification.passed
    assert {run.fallback_nodes for run in verification.runs} == {FALLBACK_NODES.get(folder.name, 0)}


@for_each(FOLDERS)
def test_the_fused_file_is_ordinary_onnx(folder, fused):
    onnx.checker.check_model(fused(folder), full_check=True)
    options = onnxruntime.SessionOptions()
    # Some traps catch its optimizations too.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(fused(folder), options, ["CPUExecutionProvider"])
    assert_gives_golden_outputs(session, functools.partial(run_session, session, None), folder)
