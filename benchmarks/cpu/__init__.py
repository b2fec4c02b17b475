"""The cpu device beside ONNX Runtime and OpenVINO."""
