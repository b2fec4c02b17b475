"""Run PTX on the CPU, checking every access and counting its cost. See docs/emulator.md."""

from onnxfuse._emulator.counters import Counters, Profile
from onnxfuse._emulator.errors import SanitizerError
from onnxfuse._emulator.machine import LoadedKernel, Machine
from onnxfuse._emulator.memory import Pointer
from onnxfuse._emulator.tensor_map import Im2col, TensorMap

__all__ = [
    "Counters",
    "Im2col",
    "LoadedKernel",
    "Machine",
    "Pointer",
    "Profile",
    "SanitizerError",
    "TensorMap",
]
