"""Compare what a model gives on our kernels with golden data or with ONNX Runtime."""
