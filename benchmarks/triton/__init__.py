"""The parts of kernel_benchmark.py."""
