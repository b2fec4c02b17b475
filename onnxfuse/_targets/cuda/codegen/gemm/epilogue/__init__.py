"""What a GEMM does with its accumulators."""
