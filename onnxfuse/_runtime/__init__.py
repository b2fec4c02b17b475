"""The session: it runs execution plans, control flow and ONNX Runtime fallbacks."""
