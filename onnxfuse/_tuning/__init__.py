"""The search behind `onnxfuse tune`."""
