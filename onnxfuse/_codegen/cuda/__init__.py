"""CUDA kernels: a template per family in the .cuh files, and the code that fills their hooks."""
