"""Tensor-core building blocks that GEMM and attention share."""
