"""CUDA source from kernel descriptions."""
