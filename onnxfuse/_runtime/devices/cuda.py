"""A GPU, through CuPy: one stream, RawKernels, and CUDA graphs for plans that repeat."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxfuse._codegen.cuda.target import target_of_device
from onnxfuse._errors import InputError, OnnxfuseError, UnavailableError
from onnxfuse._extras import cuda_advice
from onnxfuse._plan.launch_plan import LaunchPlan
from onnxfuse._runtime.devices.interface import Command, Located
from onnxfuse._runtime.devices.tensor_maps import encoded
from onnxfuse._toolchain import CompiledKernel, nvrtc_version

_OLDEST_CAPABILITY = 75


def require_gpu() -> Any:
    """The cupy module, if there is a GPU that our kernels run on."""
    try:
        import cupy
    except ImportError as error:
        raise UnavailableError(f"the cuda device needs CuPy: {cuda_advice()}") from error
    try:
        capability = int(cupy.cuda.Device().compute_capability)
    except (RuntimeError, OSError) as error:
        raise UnavailableError(
            f"no CUDA GPU can be used ({error}); the emulator device needs none"
        ) from error
    if capability < _OLDEST_CAPABILITY:
        raise UnavailableError(
            f"this GPU is sm_{capability}, and the kernels need sm_{_OLDEST_CAPABILITY} or later"
        )
    nvrtc_version()
    return cupy


@dataclass
class _Memory:
    owner: Any
    address: int


class _Activation:
    """Makes a GPU the current one, and turns its errors into ours."""

    def __init__(self, cuda: Any, number: int) -> None:
        self._runtime, self._number = cuda.runtime, number
        self._errors = (
            cuda.runtime.CUDARuntimeError,
            cuda.driver.CUDADriverError,
            cuda.memory.OutOfMemoryError,
        )
        self._earlier: list[int] = []

    def __enter__(self) -> None:
        self._earlier.append(self._runtime.getDevice())
        self._runtime.setDevice(self._number)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if (earlier := self._earlier.pop()) != self._number:
            self._runtime.setDevice(earlier)
        if isinstance(error, self._errors):
            raise OnnxfuseError(f"the GPU failed: {error}") from error


class CudaDevice:
    def __init__(self, arch: str | None = None) -> None:
        self.cupy = cupy = require_gpu()
        device, self._runtime = cupy.cuda.Device(), cupy.cuda.runtime
        self.id, own = device.id, f"sm_{device.compute_capability}"
        if arch is not None and arch.removesuffix("a") != own:
            raise UnavailableError(f"{arch} was asked for, but this GPU is {own}")
        self.target = target_of_device(
            self._runtime.getDeviceProperties(self.id)["name"].decode(errors="replace"),
            arch or own,
            device.attributes["MultiProcessorCount"],
            device.attributes["MaxSharedMemoryPerBlockOptin"],
        )
        self._activation = _Activation(cupy.cuda, self.id)
        with self.active():
            # Capture needs a stream other than the default one.
            self.stream = cupy.cuda.Stream(non_blocking=True)
            self._caller = cupy.cuda.Event(disable_timing=True)

    def active(self) -> _Activation:
        return self._activation

    def allocate(self, nbytes: int) -> _Memory:
        # Not from CuPy's pool, which would keep a closed session's memory.
        owner = self.cupy.cuda.Memory(max(nbytes, 1))
        return _Memory(owner, owner.ptr)

    def adopt(self, tensor: Any) -> Any:
        array = tensor if isinstance(tensor, self.cupy.ndarray) else self.cupy.from_dlpack(tensor)
        if array.device.id != self.id:
            raise InputError(f"a tensor is on GPU {array.device.id}, but the session is on GPU {self.id}")
        return array

    def write(self, arrays: Sequence[tuple[int, Any]]) -> None:
        runtime, stream, on_gpu = self._runtime, self.stream.ptr, []
        for address, array in arrays:
            if isinstance(array, np.ndarray):
                # The driver has taken its own copy of pageable memory by the time it returns.
                array = np.ascontiguousarray(array)
                runtime.memcpyAsync(
                    address, _address_of(array), array.nbytes, runtime.memcpyHostToDevice, stream
                )
            else:
                on_gpu.append((address, array, self.cupy.ascontiguousarray(array)))
        if not on_gpu:
            return
        self.follow_caller()
        for address, _, dense in on_gpu:
            runtime.memcpyAsync(address, dense.data.ptr, dense.nbytes, runtime.memcpyDeviceToDevice, stream)
        if any(dense is not array for _, array, dense in on_gpu):
            self.synchronize()  # before a temporary goes back to the pool

    def read(self, arrays: Sequence[Located], to_host: bool) -> list[Any]:
        runtime, stream, empty = self._runtime, self.stream.ptr, np.empty if to_host else self.cupy.empty
        copies: list[Any] = [empty(shape, dtype) for _, dtype, shape in arrays]
        if not to_host:
            self.follow_caller()
        direction = runtime.memcpyDeviceToHost if to_host else runtime.memcpyDeviceToDevice
        for (address, _, _), copy in zip(arrays, copies, strict=True):
            runtime.memcpyAsync(
                _address_of(copy) if to_host else copy.data.ptr, address, copy.nbytes, direction, stream
            )
        self.stream.synchronize()
        return copies

    def read_into(self, address: int, array: np.ndarray) -> None:
        runtime = self._runtime
        runtime.memcpyAsync(
            _address_of(array), address, array.nbytes, runtime.memcpyDeviceToHost, self.stream.ptr
        )

    def follow_caller(self) -> None:
        """Wait for the caller's stream, which may still be writing an input or using a recycled block."""
        self._caller.record(self.cupy.cuda.get_current_stream())
        self.stream.wait_event(self._caller)

    def synchronize(self) -> None:
        self.stream.synchronize()

    def load(self, name: str, compiled: CompiledKernel, shared_bytes: int) -> Any:
        kernel = self.cupy.RawModule(path=str(compiled.cubin_path)).get_function(name)
        kernel.max_dynamic_shared_size_bytes = shared_bytes
        return kernel

    def batch(self, commands: Sequence[Command], plan: LaunchPlan) -> "CudaBatch":
        return CudaBatch(self.stream, commands, plan)


def _address_of(array: Any) -> int:
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # several times as quick as `array.ctypes`
    except (TypeError, ValueError):  # read-only, empty, or of a type that has no buffer
        return array.ctypes.data


class CudaBatch:
    """Launched directly the first time, since many shapes never come again, and as a graph after that."""

    def __init__(self, stream: Any, commands: Sequence[Command], plan: LaunchPlan) -> None:
        self._stream, self._commands, self._plan = stream, commands, plan
        self._has_run = False
        self._graph: Any = None

    def run(self) -> None:
        if not self._has_run or not self._commands:
            self._launch()
            self._has_run = True
            return
        if self._graph is None:
            self._stream.begin_capture()
            try:
                self._launch()
            finally:
                graph = self._stream.end_capture()
            self._graph = graph
        self._graph.launch(self._stream)

    def _launch(self) -> None:
        calls = [(x.grid, (x.threads,), x.boxes, x.numbers, x.shared_bytes) for x in self._plan.calls]
        with self._stream:
            for command in self._commands:
                grid, block, boxes, numbers, shared_bytes = calls[command.call]
                # A NumPy scalar is passed by value at its own width, so an address goes as a uint64.
                arguments: tuple[Any, ...] = command.pointers
                if boxes:
                    arguments += tuple(encoded(x, command.buffers[x.buffer].address) for x in boxes)
                command.kernel(grid, block, arguments + numbers, shared_mem=shared_bytes)
