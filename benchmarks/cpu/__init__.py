"""The parts of cpu_benchmark.py."""
