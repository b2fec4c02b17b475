"""Names from a model come out as text, whatever the format."""

import json
from pathlib import Path
from xml.etree import ElementTree

import onnx
import pytest
from markdown_it import MarkdownIt

from tests.kernels.inspection import planted
from tests.report.hostile import NAME, SHOWN, hostile_model


@pytest.fixture(autouse=True)
def model(cli):
    onnx.save(hostile_model(), "model.onnx")


@pytest.mark.parametrize("options", [[], ["--explain", SHOWN + "q"]])
def test_in_the_terminal(cli, options):
    text = cli("report", "model.onnx", *options).stdout
    assert SHOWN + "q" in text and text.replace("\n", "").isprintable()


def test_in_a_plan(cli):
    text = cli("report", "model.onnx", "--plan").stdout
    assert json.dumps(NAME)[:-1] in text and text.replace("\n", "").isprintable()


def test_in_json(cli):
    assert (
        json.loads(cli("report", "model.onnx", "--format", "json").stdout)["refusals"][0]["node"]
        == NAME + "q"
    )


def test_in_markdown(cli):
    page = MarkdownIt().enable("table").render(cli("report", "model.onnx", "--format", "markdown").stdout)
    root = ElementTree.fromstring(f"<div>{page}</div>")
    assert not {"img", "script", "a", "em", "h1"} & {x.tag for x in root.iter()}
    assert SHOWN + "q" in ["".join(cell.itertext()) for cell in root.iter("td")]


def test_in_a_diagnosis_its_junit_and_the_reproducers_path(cli):
    with planted("tanhf(", "0.5f * tanhf("):
        text = cli("verify", "model.onnx", "--junit", "results.xml").stdout
    assert SHOWN + "a" in text and text.replace("\n", "").isprintable()
    assert SHOWN + "a" in ElementTree.parse("results.xml").find(".//failure").text
    (folder,) = Path("onnxfuse-reproducers").iterdir()
    assert folder.name.replace("-", "_").isidentifier()
