"""Runs a built text encoder, with only onnxruntime and numpy. Usage: python with_onnxruntime.py DIR"""

import sys
from pathlib import Path

import numpy as np
import onnxruntime

folder = Path(sys.argv[1]).absolute()

# These two lines are all that a built model adds.
options = onnxruntime.SessionOptions()
options.register_custom_ops_library(str(folder / "libmodel.so"))
session = onnxruntime.InferenceSession(folder / "model.onnx", options, providers=["CPUExecutionProvider"])

tokens = np.array([[101, 7592, 2088, 102]], np.int64)  # "hello world"
inputs = {
    "input_ids": tokens,
    "attention_mask": np.ones_like(tokens),
    "token_type_ids": np.zeros_like(tokens),
}
(hidden,) = session.run(["last_hidden_state"], inputs)
print(*hidden[0, 0, :4])
