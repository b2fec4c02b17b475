"""A GPU, through CuPy: one stream, kernels, and CUDA graphs for plans that repeat."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from onnxfuse._plan.launch_plan import LaunchPlan
from onnxfuse._support.errors import InputError, UnavailableError
from onnxfuse._support.extras import cuda_advice, install_command
from onnxfuse._target_api.device import Command, Located
from onnxfuse._target_api.host_memory import address_of
from onnxfuse._targets.cuda.arch import arch_of_device
from onnxfuse._targets.cuda.runtime.driver import Context, Graph, KernelLaunch, Owned
from onnxfuse._targets.cuda.runtime.tensor_maps import encoded
from onnxfuse._toolchain import CompiledKernel, nvrtc_version

_OLDEST_CAPABILITY = 75
_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation
# The two builds of CuPy overwrite each other, so both must go.
_CUDA13_FILES = "nvidia-cuda-nvrtc nvidia-cuda-runtime cupy-cuda13x cupy-cuda12x"


def require_gpu() -> Any:
    """The cupy module, if there is a GPU that our kernels run on."""
    try:
        import cupy
    except ImportError as error:
        raise UnavailableError(f"the cuda device needs CuPy: {cuda_advice()}") from error
    try:
        _require_driver_for_nvrtc(cupy.cuda.runtime.driverGetVersion() // 1000)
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


def _require_driver_for_nvrtc(driver_major: int) -> None:
    """Where both NVRTCs are installed the newer is loaded, and an older driver refuses all that it makes."""
    if driver_major and (major := nvrtc_version()[0]) > driver_major:
        advice = "update the driver"
        if driver_major == 12:
            advice += f", or run pip uninstall -y {_CUDA13_FILES} && {install_command('cuda12')}"
        raise UnavailableError(
            f"NVRTC is that of CUDA {major}, but the driver has CUDA {driver_major}: {advice}"
        )


@functools.cache
def _cupy_holds(dtype: np.dtype[Any]) -> bool:
    """Of the types of ml_dtypes it has only bfloat16."""
    return dtype.name == "bfloat16" or (dtype.type.__module__ == "numpy" and dtype.kind in "biufc")


class _Memory(Owned):
    def __init__(self, context: Context, memory: Any) -> None:
        super().__init__(context, memory)
        self.address = memory.ptr


class CudaDevice:
    def __init__(self, arch: str | None = None) -> None:
        self.cupy = cupy = require_gpu()
        device, self._runtime = cupy.cuda.Device(), cupy.cuda.runtime
        self.id, own = device.id, f"sm_{device.compute_capability}"
        if arch is not None and arch.removesuffix("a") != own:
            raise UnavailableError(f"{arch} was asked for, but this GPU is {own}")
        self.target = arch_of_device(
            self._runtime.getDeviceProperties(self.id)["name"].decode(errors="replace"),
            arch or own,
            device.attributes["MultiProcessorCount"],
            device.attributes["MaxSharedMemoryPerBlockOptin"],
        )
        self._context = Context(cupy.cuda, self.id)
        with self.active():
            self.stream = cupy.cuda.Stream(non_blocking=True)
            self._caller = cupy.cuda.Event(disable_timing=True)

    def active(self) -> Context:
        return self._context

    def allocate(self, nbytes: int) -> _Memory:
        # Not from CuPy's pool, which would keep a closed session's memory.
        try:
            return _Memory(self._context, self.cupy.cuda.Memory(max(nbytes, 1)))
        except self._runtime.CUDARuntimeError as error:
            if error.status != _OUT_OF_MEMORY:
                raise
        self.cupy.get_default_memory_pool().free_all_blocks()  # those of earlier results
        return _Memory(self._context, self.cupy.cuda.Memory(max(nbytes, 1)))

    def adopt(self, tensor: Any) -> Any:
        try:
            array = tensor if isinstance(tensor, self.cupy.ndarray) else self.cupy.from_dlpack(tensor)
        except (BufferError, TypeError, ValueError) as error:
            raise InputError(f"CuPy cannot take a tensor ({error}); give it as a NumPy array") from error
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
                    address, address_of(array), array.nbytes, runtime.memcpyHostToDevice, stream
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
        """A type that CuPy lacks always goes to the host."""
        runtime, stream = self._runtime, self.stream.ptr
        copies = [
            np.empty(shape, dtype) if to_host or not _cupy_holds(dtype) else self._empty(shape, dtype)
            for _, dtype, shape in arrays
        ]
        if not to_host:
            self.follow_caller()
        for (address, _, _), copy in zip(arrays, copies, strict=True):
            if isinstance(copy, np.ndarray):
                runtime.memcpyAsync(
                    address_of(copy), address, copy.nbytes, runtime.memcpyDeviceToHost, stream
                )
            else:
                runtime.memcpyAsync(copy.data.ptr, address, copy.nbytes, runtime.memcpyDeviceToDevice, stream)
        self.stream.synchronize()
        return copies

    def _empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        """From a block of one of four sizes in each doubling. CuPy's pool keeps every block that it has had,
        so a result that grows a little at each run would otherwise leave one behind each time.
        """
        nbytes = math.prod(shape) * dtype.itemsize
        step = 1 << max(nbytes.bit_length() - 3, 0)
        return self.cupy.ndarray(shape, dtype, self.cupy.cuda.alloc(nbytes + -nbytes % step))

    def on_gpu(self, values: Sequence[Any]) -> list[Any]:
        """With each NumPy array of a type that CuPy has made one of its own."""
        moved = [
            self.cupy.asarray(x) if isinstance(x, np.ndarray) and _cupy_holds(x.dtype) else x for x in values
        ]
        self.cupy.cuda.get_current_stream().synchronize()
        return moved

    def read_into(self, address: int, array: np.ndarray) -> None:
        runtime = self._runtime
        runtime.memcpyAsync(
            address_of(array), address, array.nbytes, runtime.memcpyDeviceToHost, self.stream.ptr
        )

    def follow_caller(self) -> None:
        """Wait for the caller's stream, which may still be writing an input or using a recycled block."""
        self._caller.record(self.cupy.cuda.get_current_stream())
        self.stream.wait_event(self._caller)

    def synchronize(self) -> None:
        self.stream.synchronize()

    def load(self, name: str, compiled: CompiledKernel, shared_bytes: int) -> Owned:
        # Not a RawModule, which CuPy would keep loaded until the process ends.
        (module := self.cupy.cuda.Module()).load(compiled.cubin)
        function, driver = module.get_function(name), self.cupy.cuda.driver
        driver.funcSetAttribute(
            function.ptr, driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes
        )
        return Owned(self._context, function)

    def batch(self, commands: Sequence[Command], plan: LaunchPlan) -> "CudaBatch":
        return CudaBatch(self._context, self.stream, commands, plan)


class CudaBatch:
    """Launched directly the first time, since many shapes never come again, and as a graph after that."""

    def __init__(self, context: Context, stream: Any, commands: Sequence[Command], plan: LaunchPlan) -> None:
        self._context, self._stream, self._commands, self._plan = context, stream, commands, plan
        self._has_run = False
        self._graph: Graph | None = None

    def run(self) -> None:
        if self._has_run and self._commands:
            self._graph = self._graph or Graph(self._context, self._launches())
            self._graph.launch(self._stream)
            return
        for function, grid, threads, arguments, shared_bytes in self._launches():
            function(grid, (threads,), arguments, shared_bytes, self._stream)
        self._has_run = True

    def _launches(self) -> Iterator[KernelLaunch]:
        calls = [(x.grid, x.threads, x.boxes, x.numbers, x.shared_bytes) for x in self._plan.calls]
        for command in self._commands:
            grid, threads, boxes, numbers, shared_bytes = calls[command.call]
            # A NumPy scalar is passed by value at its own width, so an address goes as a uint64.
            arguments: tuple[Any, ...] = command.pointers
            if boxes:
                arguments += tuple(encoded(x, command.buffers[x.buffer].address) for x in boxes)
            yield command.kernel.resource, grid, threads, arguments + numbers, shared_bytes
