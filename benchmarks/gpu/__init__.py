"""The CUDA kernels: checked and timed on a GPU, or estimated without one."""
