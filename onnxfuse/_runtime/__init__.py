"""The session, its ONNX Runtime islands and its devices."""
