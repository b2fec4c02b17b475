"""The parts of ONNX Runtime's Python interface that a session shares."""
