"""A built library in stock ONNX Runtime, beside our own session and the original model."""
