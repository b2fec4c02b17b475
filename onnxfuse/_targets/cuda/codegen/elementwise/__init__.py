"""Kernels whose output elements are independent."""
