"""Run PTX on the CPU, checking every access and counting its cost. See docs/emulator.md."""

from onnxfuse._emulator.errors import SanitizerError
from onnxfuse._emulator.machine import Counters, Kernel, Machine, Pointer

__all__ = ["Counters", "Kernel", "Machine", "Pointer", "SanitizerError"]
