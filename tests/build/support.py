"""Builds small models, and opens them in stock ONNX Runtime."""

import platform

import onnx
import onnxruntime

from onnxfuse._build.build import Options, build
from onnxfuse._graph.io.load import load_model
from onnxfuse._graph.onnx_runtime import run_session
from onnxfuse._verify.built.files import load_built
from onnxfuse._verify.built.session import BuiltSession
from tests.support import assert_close, parse, random, random_feeds, reference_outputs

# One instruction set compiles in half the time.
ONE_TARGET = "x86-64-v3" if platform.machine() == "x86_64" else None


def linear(seed=0):
    text = "g (float[M, 40] x) => (float[M, 24] y) { p = MatMul(x, w) y = Relu(p) }"
    return parse(text, w=random(40, 24, seed=seed))


def built(model, folder, **options):
    folder.mkdir(exist_ok=True)
    return build(load_model(model), folder, Options(**{"device": "cpu", "platform": ONE_TARGET} | options))


def options_for(*libraries, threads=2):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    for library in libraries:
        options.register_custom_ops_library(str(library))
    return options


def opened(folder, options=None):
    options = options or options_for(folder / "libmodel.so")
    return onnxruntime.InferenceSession(
        str(folder / "model.onnx"), options, ["CPUExecutionProvider"], enable_fallback=False
    )


def op_types(folder):
    return [x.op_type.partition("_")[0] for x in onnx.load(folder / "model.onnx").graph.node]


def partitions_on_original_nodes(folder, feeds):
    """Right results alone would not show a library that takes no size."""
    session = BuiltSession(load_built(folder / "model.onnx", None, None))
    return sorted(set(session.partitions) - set(session.profile(feeds).calls))


def assert_right(session, model, given=None, /, **sizes):
    feeds = random_feeds(model, given, **sizes)
    assert_close(run_session(session, None, feeds), reference_outputs(model, feeds), what=str(sizes))
