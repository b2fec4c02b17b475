"""The CUDA kernels beside Triton's, counted on the emulator."""
