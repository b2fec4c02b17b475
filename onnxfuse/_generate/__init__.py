"""The work behind `onnxfuse generate`."""
