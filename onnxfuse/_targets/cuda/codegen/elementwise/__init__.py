"""Kernels whose points are independent."""
