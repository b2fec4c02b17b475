"""Each program in examples/, run as its README says."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from onnxfuse._graph.onnx_runtime import open_session
from tests.build.support import built
from tests.support import assert_close, parse, random

EXAMPLES = Path(__file__).parents[2] / "examples"
TOKENS = np.array([[101, 7592, 2088, 102]])
FEEDS = {"input_ids": TOKENS, "attention_mask": np.ones_like(TOKENS), "token_type_ids": np.zeros_like(TOKENS)}
WARNINGS = ("-Wall", "-Wextra", "-Werror")


def encoder():
    """It has MiniLM's inputs and output, and one kernel in which each input counts."""
    text = """
        g (int64[B, S] input_ids, int64[B, S] attention_mask, int64[B, S] token_type_ids)
            => (float[B, S, 8] last_hidden_state) {
            word = Gather(words, input_ids)
            kind = Gather(kinds, token_type_ids)
            gain = Gather(gains, attention_mask)
            sum = Add(word, kind)
            last_hidden_state = Mul(sum, gain)
        }"""
    return parse(text, words=random(8000, 8), kinds=random(2, 8), gains=random(2, 8, seed=1))


@pytest.fixture(scope="module")
def deploy(tmp_path_factory):
    built(encoder(), folder := tmp_path_factory.mktemp("deploy"))
    return folder


def run(*command):
    finished = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


def assert_prints_embedding(command, model):
    expected = open_session(model, optimize=False).run(["last_hidden_state"], FEEDS)[0]
    assert_close([np.array(run(*command).split(), np.float32)], [expected[0, 0, :4]])


def test_python_needs_no_onnxfuse(deploy):
    program = (
        "import runpy, sys; sys.modules.update(onnxfuse=None, onnx=None); del sys.argv[0];"
        "runpy.run_path(sys.argv[0])"
    )
    command = [sys.executable, "-c", program, EXAMPLES / "with_onnxruntime.py", deploy]
    assert_prints_embedding(command, encoder())


def test_c(deploy, tmp_path):
    program, linking = tmp_path / "program", [f"-L{deploy}", f"-Wl,-rpath,{deploy}", "-lmodel"]
    run("cc", *WARNINGS, EXAMPLES / "with_c_api.c", f"-I{deploy}", *linking, "-o", program)
    assert_prints_embedding([program, deploy / "model.onnx.data"], encoder())


@pytest.mark.skipif("ONNXRUNTIME_PREFIX" not in os.environ, reason="ONNXRUNTIME_PREFIX is not set")
def test_cpp(deploy, tmp_path):
    prefix, program = Path(os.environ["ONNXRUNTIME_PREFIX"]).absolute(), tmp_path / "program"
    (header,) = (prefix / "include").rglob("onnxruntime_cxx_api.h")
    flags = ["-isystem", header.parent, f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lonnxruntime"]
    run("c++", "-std=c++17", *WARNINGS, EXAMPLES / "with_onnxruntime.cpp", *flags, "-o", program)
    assert_prints_embedding([program, deploy], encoder())


@pytest.mark.optimum
@pytest.mark.download
@pytest.mark.skipif(not importlib.util.find_spec("optimum"), reason="the optimum extra is not installed")
def test_optimum(tmp_path):
    from huggingface_hub import hf_hub_download

    name = "Xenova/all-MiniLM-L6-v2"
    built(original := Path(hf_hub_download(name, "onnx/model.onnx")), tmp_path)
    for file in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        hf_hub_download(name, file, local_dir=tmp_path)
    assert_prints_embedding([sys.executable, EXAMPLES / "with_optimum.py", tmp_path], original)
