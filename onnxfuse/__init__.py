"""Fuse ONNX models into generated CUDA kernels."""
