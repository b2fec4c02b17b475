"""Load, save, infer and simplify ONNX graphs."""
