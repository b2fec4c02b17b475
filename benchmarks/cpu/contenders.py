"""A model with its inputs, and each runtime at its best on it."""

import functools
import logging
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

import onnxfuse
from onnxfuse._graph.onnx_runtime import listed_providers

SIZE = 1024
# The families that ONNX Runtime's transformer optimizer is told of, with their heads and hidden sizes.
TRANSFORMERS = {
    "minilm": ("bert", 12, 384),
    "minilm-int8": ("bert", 12, 384),
    "bert": ("bert", 12, 768),
    "vit": ("vit", 12, 768),
    "whisper-encoder": ("bart", 6, 384),
    "t5-encoder": ("t5", 8, 512),
    "distilgpt2": ("gpt2", 12, 768),
    "smollm2": ("gpt2", 9, 576),
}


@dataclass
class Case:
    name: str
    path: Path
    feeds: dict
    expected: np.ndarray  # the first output
    folder: Path  # for temporary files

    def check(self, outputs):
        """Only that it is the same model: a fast wrong answer does not count."""
        cosine = np.vdot(
            *(x / np.linalg.norm(x) for x in (np.float64(outputs[0]), np.float64(self.expected)))
        )
        if not cosine > 0.98:
            raise ValueError(f"its output has a cosine of {cosine:.3f} with the golden one")

    def saved_feeds(self, folder):
        np.savez(folder / "feeds.npz", **self.feeds)
        return folder / "feeds.npz"


def case_named(name, zoo, folder):
    if name == "product":
        x, w = np.random.default_rng(0).standard_normal((2, SIZE, SIZE), np.float32)
        graph = f"g (float[{SIZE}, {SIZE}] x) => (float[{SIZE}, {SIZE}] y) {{ y = MatMul(x, w) }}"
        model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {graph}')
        model.graph.initializer.append(numpy_helper.from_array(w, "w"))
        onnx.save(model, folder / "product.onnx")
        return Case(name, folder / "product.onnx", {"x": x}, np.einsum("ik,kj->ij", x, w), folder)
    data = zoo / name / "test_data_set_0"
    feeds = {x.name: numpy_helper.to_array(x) for x in map(onnx.load_tensor, data.glob("input_*.pb"))}
    expected = numpy_helper.to_array(onnx.load_tensor(data / "output_0.pb"))
    return Case(name, zoo / name / "model.onnx", feeds, expected, folder)


def ours(case, threads):
    """The session, and the operations of the model's products."""
    result = onnxfuse.optimize(case.path, shapes={name: x.shape for name, x in case.feeds.items()})
    return onnxfuse.InferenceSession(case.path, "cpu", threads=threads), result.report["summary"]["flops"]


def peers(case, threads):
    openers = {"ONNX Runtime": _onnx_runtime, "OpenVINO": _openvino}
    if case.name in TRANSFORMERS:
        openers["ONNX Runtime with its transformer optimizer"] = _transformer_optimizer
    runs = {}
    for name, opener in openers.items():
        try:
            run = opener(case, threads)
            case.check(run())
            runs[name] = run
        except Exception as error:  # each has its own
            print(f"{case.name}: {name} is left out: {str(error)[:200]}", file=sys.stderr)
    return runs


def _onnx_runtime(case, threads, path=None):
    listed_providers()  # imports it as onnxfuse does
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(str(path or case.path), options, ["CPUExecutionProvider"])
    return functools.partial(session.run, None, case.feeds)


def _transformer_optimizer(case, threads):
    from onnxruntime.transformers import optimizer

    logging.disable(logging.WARNING)
    model = optimizer.optimize_model(str(case.path), *TRANSFORMERS[case.name], opt_level=0)
    model.save_model_to_file(str(path := case.folder / "transformer.onnx"))
    logging.disable(logging.NOTSET)
    return _onnx_runtime(case, threads, path)


def _openvino(case, threads):
    import openvino

    core = openvino.Core()
    model = core.read_model(str(case.path))
    model.reshape({name: list(x.shape) for name, x in case.feeds.items()})
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": threads,
        "PERFORMANCE_HINT": "LATENCY",
    }
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return functools.partial(request.infer, case.feeds, share_inputs=True, share_outputs=True)
