"""Which compiler a kernel's source goes to."""

from pathlib import Path

from onnxfuse._codegen.cpu.processor import Processor
from onnxfuse._codegen.generate import Hardware
from onnxfuse._toolchain import CompiledKernel, build_shared_library, compile_cuda


def compile_for(hardware: Hardware, source: str) -> CompiledKernel | Path:
    if isinstance(hardware, Processor):
        return build_shared_library({"kernel.c": source}, hardware.flags)
    return compile_cuda(source, hardware.arch)
