"""Runs a built text encoder through Optimum. Usage: python with_optimum.py DIR"""

import sys
from pathlib import Path

import onnxruntime
from optimum.onnxruntime import ORTModelForFeatureExtraction
from transformers import AutoTokenizer

folder = Path(sys.argv[1]).absolute()  # it also holds the model's config.json and its tokenizer

# These two lines, and `session_options` below, are all that a built model adds.
options = onnxruntime.SessionOptions()
options.register_custom_ops_library(str(folder / "libmodel.so"))
model = ORTModelForFeatureExtraction.from_pretrained(folder, session_options=options)

inputs = AutoTokenizer.from_pretrained(folder)("hello world", return_tensors="np")
hidden = model(**inputs).last_hidden_state
print(*hidden[0, 0, :4])
