"""The CUDA target: NVIDIA GPUs, and the emulator that stands in for them."""
