"""The work behind `onnxfuse tune`, `bench` and `doctor`."""
