"""verify says what it did not exercise, and tries the fused file in stock ONNX Runtime."""

import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest

from onnxfuse import InferenceSession
from onnxfuse._graph.io.load import load_model
from tests.support import parse

BRANCHING = parse("""
    g (float[9] x, bool c, int64 n) => (float[9] y) {
        e = Exp(x)
        b = If(c) <then_branch = a () => (float[9] t) { t = Tanh(e) },
            else_branch = b () => (float[9] m) { m = Neg(e) }>
        y = Loop(n, , b) <body = l (int64 i, bool go, float[9] v) => (bool on, float[9] r) {
            on = Identity(go) r = Cos(v) }>
    }""")


def test_what_did_not_run_is_in_the_text_the_json_and_the_junit(cli):
    onnx.save(BRANCHING, "model.onnx")
    np.savez("in.npz", x=np.arange(9, dtype=np.float32) / 9, c=True, n=0)
    outcome = cli("verify", "model.onnx", "--data", "in.npz", "-q", "--json", "r.json", "--junit", "r.xml")
    branch, loop, fused_ops = gaps = json.loads(Path("r.json").read_text())["models"][0]["not_exercised"]
    assert branch == "The else branch of the If b, which was never taken."
    assert loop == "The body of the Loop y, which made no trip."
    assert fused_ops.startswith("2 fused ops that never ran")
    assert outcome.status == 0 and all(x in outcome.stdout for x in gaps)
    assert [x.get("message") for x in ElementTree.parse("r.xml").iter("skipped")] == gaps


def test_a_cache_is_also_run_in_place(cli, monkeypatch):
    text = """g (float[2, 5, 3] past, float[2, 2, 3] new) => (float[2, 5, 3] present, float[2, 5, 3] y) {
        present = TensorScatter(past, new)  y = Neg(present) }"""
    onnx.save(parse(text, opset=24), "model.onnx")
    assert cli("verify", "model.onnx", "--device", "cpu", "-q").stdout == ""
    run = InferenceSession._run_with_caches

    def wrong_in_place(session, names, feeds, options, in_place):
        return [x + bool(in_place) for x in run(session, names, feeds, options, in_place)]

    monkeypatch.setattr(InferenceSession, "_run_with_caches", wrong_in_place)
    outcome = cli("verify", "model.onnx", "--device", "cpu")
    assert outcome.status == 1 and "with the KV cache in place" in outcome.stdout


def test_generated_inputs_leave_nothing_out(cli):
    onnx.save(BRANCHING, "model.onnx")
    assert cli("verify", "model.onnx", "-q").stdout == ""


def unloadable(function):
    function.node[0].attribute.append(onnx.helper.make_attribute("unknown", 1))


def wrong(function):
    function.node[-1].op_type = "Abs"


@pytest.mark.parametrize(("damage", "words"), [(unloadable, "cannot load"), (wrong, "values are off")])
def test_a_file_that_only_our_sessions_run_rightly_fails(cli, write_model, monkeypatch, damage, words):
    cli("optimize", write_model(x=[1, -1], y=[2, 0]))
    intact, damaged = load_model("model.fused.onnx"), onnx.load("model.fused.onnx")
    damage(damaged.functions[0])
    onnx.save(damaged, "model.fused.onnx")
    monkeypatch.setattr(
        "onnxfuse._verify.verify_model.load_model", lambda x: intact if "fused" in x.name else load_model(x)
    )
    for options in ([], ["--against", "model.onnx"]):
        outcome = cli("verify", "model.fused.onnx", *options, "--junit", "r.xml")
        assert outcome.status == 1 and "the fused file does not" in outcome.stdout and words in outcome.stdout
        assert "stock ONNX Runtime" in ElementTree.parse("r.xml").find(".//failure").get("message")


def test_an_op_that_onnx_runtime_lacks_in_the_original_too_is_no_fault(cli):
    onnx.save(parse("g (double[2] x) => (double[2] y) { y = Atanh(x) }"), "model.onnx")
    np.savez("golden.npz", x=[0.1, 0.5], y=np.arctanh([0.1, 0.5]))
    outcome = cli("verify", "model.onnx", "--data", "golden.npz")
    assert outcome.status == 0 and "where the original fails too" in outcome.stdout
