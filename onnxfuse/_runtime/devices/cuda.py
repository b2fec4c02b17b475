"""A GPU, through CuPy: one stream, RawKernels, and CUDA graphs for plans that repeat."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxfuse._codegen.cuda.target import Target
from onnxfuse._errors import InputError, OnnxfuseError, UnavailableError
from onnxfuse._runtime.devices.interface import Command, Span
from onnxfuse._toolchain import CompiledKernel, nvrtc_version

_OLDEST_CAPABILITY = 80


def require_gpu() -> Any:
    """The cupy module, if there is a GPU that our kernels run on."""
    try:
        import cupy
    except ImportError as error:
        raise UnavailableError(
            'the cuda device needs CuPy: in the onnxfuse folder, run pip install ".[cuda13]" (or ".[cuda12]")'
        ) from error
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


class CudaDevice:
    def __init__(self) -> None:
        self.cupy = cupy = require_gpu()
        self._device = cupy.cuda.Device()
        self.id = self._device.id
        attributes = self._device.attributes
        self.target = Target(
            f"sm_{self._device.compute_capability}",
            attributes["MultiProcessorCount"],
            attributes["MaxSharedMemoryPerBlockOptin"],
        )
        with self.active():
            # Capture needs a stream other than the default one.
            self.stream = cupy.cuda.Stream(non_blocking=True)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        cuda = self.cupy.cuda
        try:
            with cuda.Device(self.id):
                yield
        except (
            cuda.runtime.CUDARuntimeError,
            cuda.driver.CUDADriverError,
            cuda.memory.OutOfMemoryError,
        ) as error:
            raise OnnxfuseError(f"the GPU failed: {error}") from error

    def allocate(self, nbytes: int) -> _Memory:
        # Not from CuPy's pool, which would keep a closed session's memory.
        owner = self.cupy.cuda.Memory(max(nbytes, 1))
        return _Memory(owner, owner.ptr)

    def adopt(self, tensor: Any) -> Any:
        array = tensor if isinstance(tensor, self.cupy.ndarray) else self.cupy.from_dlpack(tensor)
        if array.device.id != self.id:
            raise InputError(f"a tensor is on GPU {array.device.id}, but the session is on GPU {self.id}")
        return array

    def write(self, address: int, array: Any) -> None:
        runtime = self.cupy.cuda.runtime
        if isinstance(array, np.ndarray):
            array = np.ascontiguousarray(array)
            runtime.memcpyAsync(
                address, array.ctypes.data, array.nbytes, runtime.memcpyHostToDevice, self.stream.ptr
            )
        else:
            original, array = array, self.cupy.ascontiguousarray(array)
            self.follow_caller()
            runtime.memcpyAsync(
                address, array.data.ptr, array.nbytes, runtime.memcpyDeviceToDevice, self.stream.ptr
            )
            if array.data.ptr != original.data.ptr:
                self.synchronize()  # before the temporary goes back to the pool

    def read(self, address: int, dtype: np.dtype[Any], shape: tuple[int, ...], to_host: bool) -> Any:
        runtime = self.cupy.cuda.runtime
        if to_host:
            array = np.empty(shape, dtype)
            runtime.memcpyAsync(
                array.ctypes.data, address, array.nbytes, runtime.memcpyDeviceToHost, self.stream.ptr
            )
            self.synchronize()
        else:
            array = self.cupy.empty(shape, dtype)
            self.follow_caller()
            runtime.memcpyAsync(
                array.data.ptr, address, array.nbytes, runtime.memcpyDeviceToDevice, self.stream.ptr
            )
        return array

    def follow_caller(self) -> None:
        """Wait for the caller's stream, which may still be writing an input or using a recycled block."""
        event = self.cupy.cuda.Event(disable_timing=True)
        event.record(self.cupy.cuda.get_current_stream())
        self.stream.wait_event(event)

    def synchronize(self) -> None:
        self.stream.synchronize()

    def load(self, name: str, compiled: CompiledKernel, shared_bytes: int) -> Any:
        kernel = self.cupy.RawModule(path=str(compiled.cubin_path)).get_function(name)
        kernel.max_dynamic_shared_size_bytes = shared_bytes
        return kernel

    def batch(self, commands: Sequence[Command]) -> "CudaBatch":
        return CudaBatch(self.stream, commands)


class CudaBatch:
    """Launched directly the first time, since many shapes never come again, and as a graph after that."""

    def __init__(self, stream: Any, commands: Sequence[Command]) -> None:
        self._stream, self._commands = stream, commands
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
        with self._stream:
            for command in self._commands:
                # A NumPy scalar is passed by value at its own width, so an address goes as a uint64.
                arguments = tuple(
                    np.uint64(x.address) if isinstance(x, Span) else x for x in command.arguments
                )
                command.kernel(command.grid, (command.threads,), arguments, shared_mem=command.shared_bytes)
