"""The figures, the graph and the fates that a report has beside its fused ops."""

import json
from pathlib import Path

import jsonschema
import numpy as np
import pytest

import onnxfuse
from onnxfuse import InputError
from onnxfuse._graph.io.load import load_model
from onnxfuse._report.commands import Commands
from onnxfuse._report.explain import explanation
from onnxfuse._report.profile import Profile
from onnxfuse._report.render.lines import plain_text
from onnxfuse._report.storage import report_schema
from tests.support import parse, random

ROOT = Path(__file__).parents[2]
MODEL = parse(
    """
    g (float[8, 256] x) => (float[8, 2] top, int64[8, 2] place, int64[2] size) {
        same = Identity(x)
        first = MatMul(same, w)
        active = Relu(first)
        second = MatMul(active, v)
        top, place = TopK<sorted = 0>(second, k)
        size = Shape(second)
    }""",
    w=random(256, 256),
    v=random(256, 256, seed=1),
    k=np.int64([2]),
)
ROW = 8 * 256 * 4


@pytest.fixture(scope="module")
def made():
    return onnxfuse.optimize(MODEL).report


def test_the_peak_holds_the_input_and_two_results(made):
    assert made["summary"]["peak_bytes_before"] == 3 * ROW


def test_a_refusal_costs_the_write_and_the_read_between_its_two_kernels(made):
    (refusal,) = made["refusals"]
    assert (refusal["node"], refusal["bytes"]) == ("second", 2 * ROW)


def test_the_graph_has_each_step_after_what_it_reads(made):
    steps = [(x["kind"], x["reads"]) for x in made["graph"]]
    assert steps == [
        ("input", []),
        ("gemm", [0]),
        ("gemm", [1]),
        ("fallback", [2]),
        ("output", [3]),
        ("output", [3]),
        ("output", []),
    ]


@pytest.mark.parametrize(
    ("node", "words"),
    [
        ("same", "Identity removed"),
        ("acti", "a fused gemm of 2 nodes"),
        ("second", "gemm + gemm not fused"),
        ("top", "ONNX Runtime runs it"),
    ],
)
def test_a_node_is_explained(made, node, words):
    assert words in plain_text(explanation(Profile(made), Commands.of(made), node))


@pytest.mark.parametrize(("name", "words"), [("secnod", "the nearest are second"), ("s", "nodes have 's'")])
def test_a_name_that_is_not_one_nodes_gets_suggestions(made, name, words):
    with pytest.raises(InputError, match=words):
        explanation(Profile(made), Commands.of(made), name)


@pytest.mark.parametrize("path", sorted((ROOT / "models").rglob("model.onnx")), ids=lambda x: x.parent.name)
def test_every_node_of_a_model_can_be_explained_and_the_report_fits_its_schema(path):
    report = onnxfuse.optimize(path).report
    jsonschema.validate(report, report_schema())
    named = {x["name"] for op in report["fused_ops"] for x in op["nodes"]} | {
        x["node"] for x in report["fallbacks"]
    }
    named |= {x for names in report["other_nodes"].values() for x in names}
    assert {node.name for node in load_model(path).graph} <= named


def test_the_published_schema_is_current_and_takes_old_reports_but_no_damaged_one(report):
    schema = json.loads((ROOT / "docs" / "report.schema.json").read_text())
    assert schema == report_schema()
    jsonschema.Draft202012Validator.check_schema(schema)
    jsonschema.validate(
        json.loads((ROOT / "tests/optimize/released/encoder-1.report.json").read_text()), schema
    )
    report["summary"]["flops"] = -1
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(report, schema)


def test_a_product_that_makes_an_angle_says_why_it_stays_float32():
    model = parse(
        "g (float[64, 64] x) => (float[64, 64] y) { t = MatMul(x, w) y = Sin(t) }", w=random(64, 64)
    )
    (gpu,), (cpu,) = (
        onnxfuse.optimize(model, "fp16", device=x).report["fused_ops"] for x in ("emulator", "cpu")
    )
    assert gpu["arithmetic"] == "float" and "an angle" in gpu["schedule"]
    assert cpu["arithmetic"] == "float" and "an angle" not in cpu["schedule"]
