"""The work behind `onnxfuse tune` and `onnxfuse bench`."""
