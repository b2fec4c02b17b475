"""Tensor-parallel runs, with and without overlap of communication and computation."""
