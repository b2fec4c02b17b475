"""Derive models from those that zoo.py built, with ONNX Runtime's own tools.

    python -m scripts.zoo_variants ZOO_DIR [NAME...]

Each goes beside its original, in the same layout and with the same inputs. Needs what zoo.py needs.
"""

import sys
from functools import partial

import numpy as np
import onnx
import onnxruntime as ort
from onnx import numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers import optimizer

from scripts import zoo


def derived(path, original, change):
    folder = path.parent.parent / original
    tensors = map(onnx.load_tensor, sorted(folder.glob("test_data_set_0/input_*.pb")))
    feeds = {tensor.name: numpy_helper.to_array(tensor) for tensor in tensors}
    change(str(folder / "model.onnx"), str(path), feeds)
    return feeds, None


class Calibration(quantization.CalibrationDataReader):
    """The sample image and its mirror image."""

    def __init__(self, feeds):
        self.batches = iter([feeds, {name: np.flip(x, -1).copy() for name, x in feeds.items()}])

    def get_next(self):
        return next(self.batches, None)


def to_qdq(source, target, feeds):
    quantization.quantize_static(source, target, Calibration(feeds), per_channel=True)


def to_int4(source, target, feeds, form=quantization.QuantFormat.QOperator):
    quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=32, quant_format=form)
    quantizer.process()
    onnx.save(quantizer.model.model, target)


def by_the_transformer_optimizer(source, target, feeds):
    optimizer.optimize_model(source, "bert", opt_level=0).save_model_to_file(target)


def by_the_graph_optimizer(source, target, feeds):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = target
    ort.InferenceSession(source, options, providers=["CPUExecutionProvider"])


VARIANTS = {
    name: partial(derived, original=original, change=change)
    for name, original, change in (
        ("resnet50-int8", "resnet50", to_qdq),
        ("smollm2-int4", "smollm2", to_int4),
        ("smollm2-int4-qdq", "smollm2", partial(to_int4, form=quantization.QuantFormat.QDQ)),
        ("minilm-ort", "minilm", by_the_transformer_optimizer),
        ("minilm-int8-ort", "minilm-int8", by_the_graph_optimizer),
        ("resnet50-ort", "resnet50", by_the_graph_optimizer),
        ("vit-ort", "vit", by_the_graph_optimizer),
    )
}

if __name__ == "__main__":
    sys.exit(zoo.main(VARIANTS, __doc__))
