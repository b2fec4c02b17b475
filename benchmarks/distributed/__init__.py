"""The parts of rank_benchmark.py."""
