"""Lowering matrix products and convolutions to GEMM kernels."""
