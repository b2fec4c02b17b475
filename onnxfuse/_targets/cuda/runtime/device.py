"""A GPU, through CuPy: its memory, its kernels and one stream."""

import functools
import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from onnxfuse._plan_ir.host_expr import round_up
from onnxfuse._plan_ir.launches import KernelSource
from onnxfuse._support.errors import InputError, UnavailableError
from onnxfuse._support.extras import cuda_advice, install_command
from onnxfuse._target_api.device import ArraySpec, Command, Located
from onnxfuse._target_api.host_memory import address_of
from onnxfuse._targets.cuda.arch import Family, GpuArch, arch_of_device
from onnxfuse._targets.cuda.runtime.commands import CudaCommands
from onnxfuse._targets.cuda.runtime.driver import (
    OUT_OF_MEMORY,
    PROGRAMMATIC_EDGES_SINCE,
    Context,
    Kernel,
    Owned,
)
from onnxfuse._targets.cuda.runtime.ort_provider import CudaProvider
from onnxfuse._targets.cuda.target import CudaTarget
from onnxfuse._toolchain import CompiledKernel, nvrtc_version

OLDEST_CAPABILITY = 75
POINTER_ALIGNMENT = 16  # that vector loads and TMA need
_WARM_UPS, _TIMED_RUNS = 3, 30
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
        capability = _capability(cupy.cuda, cupy.cuda.Device().id)
    except (RuntimeError, OSError) as error:
        raise UnavailableError(
            f"no CUDA GPU can be used ({error}); the emulator device needs none"
        ) from error
    if capability < OLDEST_CAPABILITY:
        raise UnavailableError(
            f"this GPU is sm_{capability}, and the kernels need sm_{OLDEST_CAPABILITY} or later"
        )
    nvrtc_version()
    return cupy


def _capability(cuda: Any, number: int) -> int:
    """Not CuPy's `compute_capability`, which opens a context."""
    properties = cuda.runtime.getDeviceProperties(number)
    return int(10 * properties["major"] + properties["minor"])


def _require_driver_for_nvrtc(driver_major: int) -> None:
    """Where both NVRTCs are installed the newer is loaded, and an older driver refuses all that it makes."""
    if driver_major and (major := nvrtc_version()[0]) > driver_major:
        advice = "update the driver"
        if driver_major == 12:
            advice += f", or run pip uninstall -y {_CUDA13_FILES} && {install_command('cuda12')}"
        raise UnavailableError(
            f"NVRTC is that of CUDA {major}, but the driver has CUDA {driver_major}: {advice}"
        )


def local_gpu(arch: str | None = None, number: int | None = None) -> GpuArch:
    """The GPU of that number, or else the current one, with all that it can run. No context is opened."""
    cuda = require_gpu().cuda
    if number and number >= (count := cuda.runtime.getDeviceCount()):
        raise UnavailableError(f"there is no GPU {number}: the last is GPU {count - 1}")
    device = cuda.Device(number)
    own = f"sm_{_capability(cuda, device.id)}"
    if arch is not None and arch.removesuffix("a") != own:
        raise UnavailableError(f"{arch} was asked for, but this GPU is {own}")
    gpu = arch_of_device(
        cuda.runtime.getDeviceProperties(device.id)["name"].decode(errors="replace"),
        arch or ("sm_90a" if own == "sm_90" else own),
        device.attributes["MultiProcessorCount"],
        device.attributes["MaxSharedMemoryPerBlockOptin"],
    )
    has_edges = cuda.runtime.driverGetVersion() >= PROGRAMMATIC_EDGES_SINCE
    return gpu if has_edges else replace(gpu, distrusted=frozenset({Family.DEPENDENT_LAUNCH}))


def waits_for_its_predecessor(compiled: CompiledKernel) -> bool:
    """Whether a programmatic dependent launch may start it early."""
    return "griddepcontrol.wait" in compiled.ptx


@functools.cache
def _cupy_holds(dtype: np.dtype[Any]) -> bool:
    """Of the types of ml_dtypes it has only bfloat16."""
    return dtype.name == "bfloat16" or (dtype.type.__module__ == "numpy" and dtype.kind in "biufc")


def _block_bytes(dtype: np.dtype[Any], shape: tuple[int, ...]) -> int:
    """One of four sizes in each doubling. CuPy's pool keeps every block that it has had, so a result that
    grows a little at each run would otherwise leave one behind each time.
    """
    nbytes = math.prod(shape) * dtype.itemsize
    return round_up(nbytes, 1 << max(nbytes.bit_length() - 3, 0))


class _Memory(Owned):
    def __init__(self, context: Context, memory: Any) -> None:
        super().__init__(context, memory)
        self.address = memory.ptr


class CudaDevice:
    runs_concurrently = shares_host_memory = False

    def __init__(self, gpu: GpuArch, number: int | None = None) -> None:
        """The GPU of that number, or else the current one. `gpu` describes it."""
        self.cupy = cupy = require_gpu()
        self.array_type = cupy.ndarray
        self.id, self._runtime = cupy.cuda.Device(number).id, cupy.cuda.runtime
        self.target, self._context = CudaTarget(gpu), Context(cupy.cuda, self.id)
        with self.active():
            self.stream = cupy.cuda.Stream(non_blocking=True)
            self._caller = cupy.cuda.Event(disable_timing=True)

    @property
    def ort_provider(self) -> CudaProvider:
        return CudaProvider(self)

    def active(self) -> Context:
        return self._context

    def allocate(self, nbytes: int) -> _Memory:
        # Not from CuPy's pool, which would keep a closed session's memory.
        try:
            return _Memory(self._context, self.cupy.cuda.Memory(max(nbytes, 1)))
        except self._runtime.CUDARuntimeError as error:
            if error.status != OUT_OF_MEMORY:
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
        copies = [np.empty(shape, dtype) for _, dtype, shape in arrays] if to_host else self._empty(arrays)
        for (address, _, _), copy in zip(arrays, copies, strict=True):
            if isinstance(copy, np.ndarray):
                runtime.memcpyAsync(
                    address_of(copy), address, copy.nbytes, runtime.memcpyDeviceToHost, stream
                )
            else:
                runtime.memcpyAsync(copy.data.ptr, address, copy.nbytes, runtime.memcpyDeviceToDevice, stream)
        self.stream.synchronize()
        return copies

    def _empty(self, arrays: Sequence[Located]) -> list[Any]:
        made, _ = self.new_outputs([(dtype, shape) for _, dtype, shape in arrays], to_host=False)
        self.follow_caller()
        return [
            np.empty(shape, dtype) if x is None else x
            for x, (_, dtype, shape) in zip(made, arrays, strict=True)
        ]

    def bind_inputs(self, arrays: list[Any]) -> list[int | None]:
        on_gpu = self.cupy.ndarray
        return [
            address
            if isinstance(x, on_gpu)
            and x.flags.c_contiguous
            and not (address := x.data.ptr) % POINTER_ALIGNMENT
            else None
            for x in arrays
        ]

    def new_outputs(self, specs: Sequence[ArraySpec], to_host: bool) -> tuple[list[Any], list[int | None]]:
        arrays: list[Any] = [None] * len(specs)
        addresses: list[int | None] = [None] * len(specs)
        array, allocate, previous = self.cupy.ndarray, self.cupy.cuda.alloc, None
        for place, spec in enumerate(() if to_host else specs):
            if spec is not previous:  # the tensors of a decoder's cache share one
                dtype, shape = previous = spec
                nbytes = _block_bytes(dtype, shape) if _cupy_holds(dtype) else None
            if nbytes is not None:
                memory = allocate(nbytes)
                arrays[place], addresses[place] = array(shape, dtype, memory), memory.ptr
        return arrays, addresses

    def to_device(self, values: Sequence[Any]) -> list[Any]:
        if not any(map(isinstance, values, itertools.repeat(np.ndarray))):
            return list(values)
        moved = [
            self.cupy.asarray(x) if isinstance(x, np.ndarray) and _cupy_holds(x.dtype) else x for x in values
        ]
        self.cupy.cuda.get_current_stream().synchronize()
        return moved

    def follow_caller(self) -> None:
        """Wait for the caller's stream, which may still be writing an input or using a recycled block."""
        self._caller.record(self.cupy.cuda.get_current_stream())
        self.stream.wait_event(self._caller)

    def synchronize(self) -> None:
        self.stream.synchronize()

    def load(self, kernel: KernelSource, compiled: CompiledKernel, shared_bytes: int) -> Kernel:
        # Not a RawModule, which CuPy would keep loaded until the process ends.
        (module := self.cupy.cuda.Module()).load(compiled.cubin)
        function, driver = module.get_function(kernel.name), self.cupy.cuda.driver
        driver.funcSetAttribute(
            function.ptr, driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes
        )
        return Kernel(self._context, function, is_dependent=waits_for_its_predecessor(compiled))

    def command_list(self, commands: Sequence[Command], stream: Any = None) -> CudaCommands:
        return CudaCommands(self._context, stream or self.stream, commands)

    def microseconds(self, launch: Callable[[], None]) -> float:
        """Between events, with the queue kept full."""
        cuda = self.cupy.cuda
        for _ in range(_WARM_UPS):
            launch()
        events = [(cuda.Event(), cuda.Event()) for _ in range(_TIMED_RUNS)]
        for start, end in events:
            start.record(self.stream)
            launch()
            end.record(self.stream)
        self.synchronize()
        return 1000 * statistics.median(cuda.get_elapsed_time(start, end) for start, end in events)
