"""The work behind `onnxfuse optimize`, `tune`, `bench` and `doctor`."""
