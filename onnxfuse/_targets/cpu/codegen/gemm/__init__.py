"""GEMM, and convolution as implicit GEMM or by Winograd's method."""
