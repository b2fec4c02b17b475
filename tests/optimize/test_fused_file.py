"""The file that `optimize` writes."""

import os
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
from onnx import helper

import onnxfuse
from onnxfuse import InferenceSession, InputError
from onnxfuse._ops.registry import OPS
from tests.support import assert_close, assert_matches_reference, parse, random, reference_outputs, regions

ROOT = Path(__file__).parents[2]
GOLDEN = [ROOT / "models" / name / "model.onnx" for name in ("cnn", "encoder", "decoder")]


def layers(second="LeakyRelu<alpha = 0.5>(q)"):
    return parse(
        f"""
        g (float[batch, 16] x) => (float[batch, 16] y) {{
            p = MatMul(x, v)
            a = LeakyRelu<alpha = 0.5>(p)
            q = MatMul(a, w)
            y = {second}
        }}""",
        v=random(16, 16),
        w=random(16, 16, seed=1),
    )


def with_metadata(model, key, value):
    helper.set_model_props(model, {entry.key: entry.value for entry in model.metadata_props} | {key: value})
    return model


@pytest.mark.parametrize("path", GOLDEN, ids=lambda path: path.parent.name)
def test_optimizing_twice_gives_the_same_bytes(path):
    first, second = onnxfuse.optimize(path), onnxfuse.optimize(path)
    assert first.model.SerializeToString() == second.model.SerializeToString()
    assert first.report == second.report


SAVE_ALL = """
import sys, onnxfuse
for number, path in enumerate(sys.argv[2:]):
    onnxfuse.optimize(path).save(f"{sys.argv[1]}/{number}.onnx")
"""


def test_the_file_and_the_report_do_not_depend_on_the_hash_seed(tmp_path):
    written = []
    for seed in ("1", "2"):
        (folder := tmp_path / seed).mkdir()
        command = [sys.executable, "-c", SAVE_ALL, folder, *GOLDEN]
        subprocess.run(command, check=True, cwd=ROOT, env={**os.environ, "PYTHONHASHSEED": seed})
        written.append({path.name: path.read_bytes() for path in folder.iterdir()})
    assert len(written[0]) == 2 * len(GOLDEN)
    assert [name for name, content in written[0].items() if written[1][name] != content] == []


def test_identical_bodies_share_a_function():
    fused = onnxfuse.optimize(layers()).model
    (function,) = fused.functions
    assert [(x.domain, x.op_type) for x in fused.graph.node] == [("ai.onnxfuse", function.name)] * 2
    assert function.name.startswith("gemm_")
    assert [node.op_type for node in function.node] == ["MatMul", "LeakyRelu"]


def test_bodies_that_differ_in_an_attribute_do_not():
    model = layers("LeakyRelu<alpha = 0.25>(q)")
    assert len(onnxfuse.optimize(model).model.functions) == 2
    assert_matches_reference(model, batch=3)


def test_bodies_that_differ_in_a_constant_do_not():
    model = parse("""
        g (float[4] x, float[5] z) => (float[4] a, float[5] b) <float two = {2}, float three = {3}> {
            a = Mul(x, two)
            b = Mul(z, three)
        }""")
    assert len(onnxfuse.optimize(model).model.functions) == 2
    assert_matches_reference(model)


def test_a_composite_op_stays_whole_in_its_body():
    model = parse("g (float[3, 8] x, float[8] gain) => (float[3, 8] y) { y = LayerNormalization(x, gain) }")
    (function,) = onnxfuse.optimize(model).model.functions
    assert [node.op_type for node in function.node] == ["LayerNormalization"]


def test_the_interface_and_the_metadata_are_kept_even_when_shapes_are_stated():
    model = with_metadata(layers(), "licence", "Apache-2.0")
    model.doc_string, model.producer_name, model.domain, model.model_version = "Two layers.", "tool", "org", 7
    model.graph.doc_string = model.graph.output[0].doc_string = "Scores."
    fused = onnxfuse.optimize(model, shapes={"x": (4, 16)}).model
    for field in ("doc_string", "producer_name", "domain", "model_version"):
        assert getattr(fused, field) == getattr(model, field)
    for field in ("name", "doc_string", "input", "output"):
        assert getattr(fused.graph, field) == getattr(model.graph, field)
    assert model.metadata_props[0] in fused.metadata_props
    feeds = {"x": random(7, 16)}
    assert_close(
        InferenceSession(fused, "emulator", "fp32").run(None, feeds), reference_outputs(model, feeds)
    )


def test_precision_changes_only_the_metadata():
    exact, fast = (onnxfuse.optimize(layers(), precision).model for precision in ("fp32", "tf32"))
    assert (exact.graph, exact.functions) == (fast.graph, fast.functions)
    assert exact.metadata_props != fast.metadata_props


@pytest.mark.parametrize("use", [onnxfuse.optimize, lambda model: InferenceSession(model, "emulator")])
def test_a_newer_format_is_refused(use):
    fused = with_metadata(onnxfuse.optimize(layers()).model, "onnxfuse.format_version", "2")
    with pytest.raises(InputError, match=r"format version '2'.*upgrade onnxfuse"):
        use(fused)


def test_a_fused_file_is_fused_afresh_into_the_same_regions():
    model = layers()
    fused = onnxfuse.optimize(model).model
    again = onnxfuse.optimize(fused, "fp32").model
    assert regions(fused) == regions(model)
    assert [function.name for function in again.functions] == [function.name for function in fused.functions]
    assert InferenceSession(again, "emulator").precision == "fp32"
    assert_matches_reference(fused, batch=3, launches=2)


def test_a_body_that_was_edited_runs_as_it_now_reads():
    fused = onnxfuse.optimize(layers()).model
    fused.functions[0].node[1].CopyFrom(
        helper.make_node("Softmax", fused.functions[0].node[1].input, fused.functions[0].output)
    )
    onnx.checker.check_model(fused, full_check=True)
    feeds = {"x": random(3, 16) / 4}
    session = InferenceSession(fused, "emulator", "fp32")
    assert_close(session.run(None, feeds), reference_outputs(fused, feeds))
    assert (session.stats.launches, session.stats.fallback_nodes) == (2, 0)


def test_fusing_a_fused_file_again_keeps_its_precision_shapes_and_names():
    first = onnxfuse.optimize(layers(), "fp32", shapes={"x": (7, 16)})
    again = onnxfuse.optimize(first.model).report
    assert again["assumptions"] == first.report["assumptions"]
    assert again["summary"] == first.report["summary"]
    assert again["fused_ops"] == first.report["fused_ops"]
    assert onnxfuse.optimize(first.model, "tf32").report["assumptions"]["precision"] == "tf32"


def test_an_id_does_not_change_when_a_reduction_is_split():
    model = parse("g (float[2, N] x) => (float[1, 1] y) { y = ReduceSum(x) }")
    short, long = (onnxfuse.optimize(model, shapes={"x": (2, n)}).report["fused_ops"][0] for n in (8, 10**6))
    assert (short["kind"], long["kind"]) == ("reduce", "split_reduce")
    assert short["id"] == long["id"]


@pytest.mark.parametrize(
    ("shape", "axis", "kind"),
    [
        ((216, 16385), 1, "split_reduce"),
        ((217, 16385), 1, "reduce"),
        ((2, 16384), 1, "reduce"),
        ((257, 64), 0, "split_reduce"),
        ((256, 64), 0, "reduce"),
        ((2048, 3), 0, "reduce"),
        ((1000, 7000), 0, "reduce"),
    ],
)
def test_a_reduction_of_a_few_long_rows_is_named_split(shape, axis, kind):
    model = parse(f"g (float{list(shape)} x) => (float{list(shape)} y) {{ y = Softmax<axis = {axis}>(x) }}")
    assert onnxfuse.optimize(model).report["summary"]["fusions"] == {kind: 1}


def test_a_newer_version_of_the_fused_domain_is_refused():
    fused = onnxfuse.optimize(layers()).model
    next(opset for opset in fused.opset_import if opset.domain == "ai.onnxfuse").version = 2
    with pytest.raises(InputError, match="upgrade onnxfuse"):
        InferenceSession(fused, "emulator")


def test_an_edited_function_keeps_its_attribute_defaults():
    fused, feeds = onnxfuse.optimize(layers(), "fp32").model, {"x": random(3, 16)}
    (function,) = fused.functions
    function.attribute_proto.append(helper.make_attribute("slope", 0.25))
    function.node[-1].attribute[0].CopyFrom(onnx.AttributeProto(name="alpha", ref_attr_name="slope", type=1))
    assert_close(InferenceSession(fused, "emulator").run(None, feeds), reference_outputs(fused, feeds))


@pytest.mark.parametrize("is_imported", [True, False])
def test_a_body_imports_the_domains_of_its_nodes(monkeypatch, is_imported):
    monkeypatch.setitem(OPS, "com.microsoft::Gelu", OPS["Gelu"])
    model = parse("""
        g (float[4, 4] x) => (float[4, 4] y) {
            a = com.microsoft.Gelu(x)
            b = MatMul(a, a)
            y = MatMul(b, a)
        }""")
    if not is_imported:
        del model.opset_import[1:]
    assert_matches_reference(model, launches=2)


def test_a_norm_that_only_onnx_runtime_defines_at_this_opset_runs_there_from_a_body():
    model = parse(
        "g (float[3, 8] x, float[8] w) => (float[3, 8] y) { y = LayerNormalization(x, w) }", opset=13
    )
    fused, feeds = onnxfuse.optimize(model).model, {"x": random(3, 8), "w": random(8)}
    assert len(fused.functions) == 1
    assert_close(reference_outputs(fused, feeds), reference_outputs(model, feeds))
