"""Our kernel for a case, as a session would launch it."""

import re
from pathlib import Path
from unittest import mock

import onnx
from onnxfuse._codegen.launch import KernelCall

from benchmarks.triton.side import Side
from benchmarks.workloads.graph import Feeds
from onnxfuse import InferenceSession
from onnxfuse._emulator import Pointer
from onnxfuse._targets.cuda.codegen.gemm.operands import OperandTile
from onnxfuse._targets.cuda.runtime.emulated import launch_arguments
from onnxfuse._toolchain import compile_cuda


def our_side(model: onnx.ModelProto, feeds: Feeds, precision: str, arch: str) -> tuple[Side, KernelCall]:
    session = InferenceSession(model, "emulator", precision, arch=arch)
    executor, values = session._engine.executor, session._inputs.checked(feeds)
    stage, sizes = session._engine.first_stage(values)
    (twins,) = (step.twins for step in stage.steps)
    # Triton's tiles are powers of two, so where the default is not, the next choice is compared.
    choices = (
        x for x in twins.generator.candidates(sizes) if getattr(x.schedule, "tile_n", 1).bit_count() == 1
    )
    prepared = executor.place(stage.plan(sizes, {twins: choice} if (choice := next(choices, None)) else {}))
    executor.start(prepared, values)
    (command,), (call,), ((address, _, _),) = prepared.placed.commands, prepared.plan.calls, prepared.outputs
    arguments, compiled = launch_arguments(command, prepared.plan), compile_cuda(call.code.source, arch)
    output = next(x for x in arguments if isinstance(x, Pointer) and x.address == address and x.nbytes)
    side = Side(
        executor.device.machine,
        compiled.ptx,
        compiled.cubin_path,
        call.grid,
        call.threads,
        call.shared_bytes,
        arguments,
        output,
        owner=executor,
    )
    if "tf32" in call.schedule:
        side.unrounded_cubin = _without_rounding(model, feeds, arch, call)
    return side, call


def _without_rounding(model: onnx.ModelProto, feeds: Feeds, arch: str, call: KernelCall) -> Path:
    """Triton lets the tensor cores truncate."""
    session = InferenceSession(model, "emulator", "tf32", arch=arch)
    stage, sizes = session._engine.first_stage(session._inputs.checked(feeds))
    with mock.patch.object(OperandTile, "is_rounded", True):
        (unrounded,) = stage.steps[0].twins.generator.calls(sizes, call.choice)
    return compile_cuda(re.sub(r'asm\("cvt\.rna?\.tf32.*', "", unrounded.code.source), arch).cubin_path
