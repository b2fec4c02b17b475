"""Checking what `onnxfuse build` wrote, in stock ONNX Runtime."""
