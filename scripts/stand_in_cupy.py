"""As much of CuPy as onnxfuse uses, for a machine without a GPU. It counts what the driver is asked for.

With `emulates`, memory is the emulator's, kernels run on it, and an event's clock counts warp instructions.
Without, every call returns at once, which leaves only the host's own work to be timed.
"""

import contextlib
import ctypes
import math
import sys
from collections import Counter
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np

from onnxfuse._emulator import Machine, Pointer
from onnxfuse._runtime.devices import compiling
from onnxfuse._toolchain import compile_cuda

_TO_DEVICE, _TO_HOST, _ON_DEVICE = 1, 2, 3
_DLPACK_CUDA = 2


class Driver:
    def __init__(self, emulates: bool) -> None:
        self.calls: Counter[str] = Counter()
        self.machine = Machine("sm_80", checks=False) if emulates else None
        self.ptx: dict[str, str] = {}  # by the cubin's path
        self.clock = 0
        self.captured: list[tuple[Any, ...]] | None = None
        self._ends: dict[int, int] = {}

    def allocate(self, nbytes: int) -> SimpleNamespace:
        self.calls["allocate"] += 1
        address = self.machine.allocate(nbytes) if self.machine else 256
        self._ends[address] = address + nbytes
        return SimpleNamespace(ptr=address)

    def copy(self, to: int, source: int, nbytes: int, kind: int, stream: int) -> None:
        if not (self.machine and nbytes):
            return
        content = (
            np.frombuffer(ctypes.string_at(source, nbytes), np.uint8)
            if kind == _TO_DEVICE
            else self.machine.read(source, nbytes)
        )
        if kind == _TO_HOST:
            ctypes.memmove(to, content.ctypes.data, nbytes)
        else:
            self.machine.write(to, content)

    def execute(self, kernel: Any, grid: Any, block: Any, arguments: Any, shared_bytes: int) -> None:
        assert self.machine
        passed = [self._pointer(int(x)) if isinstance(x, np.uint64) else x for x in arguments]
        counters = self.machine.launch(kernel, grid, block, passed, shared_bytes)
        self.clock += counters.warp_instructions

    def _pointer(self, address: int) -> Pointer:
        end = next(end for start, end in self._ends.items() if start <= address <= end)
        return Pointer(address, end - address, True)


class _Kernel:
    def __init__(self, driver: Driver, path: str, name: str) -> None:
        self._driver, self._kernel = driver, driver.machine and driver.machine.load(driver.ptx[path], name)
        self.max_dynamic_shared_size_bytes = 48 * 1024

    def __call__(self, grid: Any, block: Any, arguments: Any, shared_mem: int) -> None:
        if (driver := self._driver).machine is None:
            return
        assert shared_mem <= self.max_dynamic_shared_size_bytes
        if driver.captured is not None:
            driver.captured.append((self._kernel, grid, block, arguments, shared_mem))
        else:
            driver.calls["launch"] += 1
            driver.execute(self._kernel, grid, block, arguments, shared_mem)


class _Stream(contextlib.nullcontext):
    ptr, done = 1, True

    def __init__(self, driver: Driver) -> None:
        super().__init__()
        self._driver = driver

    def synchronize(self) -> None:
        assert self._driver.captured is None, "a capture forbids waiting"

    def wait_event(self, event: Any) -> None:
        """All work is done by the time its call returns."""

    def begin_capture(self) -> None:
        self._driver.captured = []

    def end_capture(self) -> SimpleNamespace:
        driver, launches = self._driver, self._driver.captured or []
        driver.captured = None

        def launch(stream: Any) -> None:
            driver.calls["graph"] += 1
            for one in launches:
                driver.execute(*one)

        return SimpleNamespace(launch=launch)


class _Device(contextlib.nullcontext):
    compute_capability = "80"

    def __init__(self, number: int = 0) -> None:
        super().__init__()
        self.id = number
        self.attributes = {"MultiProcessorCount": 108, "MaxSharedMemoryPerBlockOptin": 163 * 1024}


class _Event:
    def __init__(self, driver: Driver) -> None:
        self._driver, self.time = driver, 0

    def record(self, stream: Any) -> None:
        self.time = self._driver.clock


class _Array:
    device = SimpleNamespace(id=0)

    def __init__(self, driver: Driver, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self._driver, self.shape, self.dtype, self.size = driver, shape, dtype, math.prod(shape)
        self.nbytes = self.size * dtype.itemsize
        self.data = driver.allocate(self.nbytes)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CUDA, 0

    def get(self) -> np.ndarray:
        array = np.zeros(self.shape, self.dtype)
        self._driver.copy(array.ctypes.data, self.data.ptr, self.nbytes, _TO_HOST, 0)
        return array


def _module(driver: Driver) -> SimpleNamespace:
    def asarray(array: np.ndarray) -> _Array:
        copy, dense = _Array(driver, array.shape, array.dtype), np.ascontiguousarray(array)
        driver.copy(copy.data.ptr, dense.ctypes.data, copy.nbytes, _TO_DEVICE, 0)
        return copy

    class DriverError(RuntimeError):
        pass

    runtime = SimpleNamespace(
        CUDARuntimeError=DriverError,
        getDevice=int,
        getDeviceCount=lambda: 1,
        setDevice=int,
        getDeviceProperties=lambda _: {"name": b"stand-in for an A100"},
        memcpyAsync=driver.copy,
        memcpyHostToDevice=_TO_DEVICE,
        memcpyDeviceToHost=_TO_HOST,
        memcpyDeviceToDevice=_ON_DEVICE,
    )
    stream = _Stream(driver)
    cuda = SimpleNamespace(
        runtime=runtime,
        driver=SimpleNamespace(CUDADriverError=DriverError),
        memory=SimpleNamespace(OutOfMemoryError=DriverError),
        Device=_Device,
        Memory=driver.allocate,
        Stream=lambda non_blocking, priority=0: stream,
        get_current_stream=lambda: stream,
        Event=lambda disable_timing=False: _Event(driver),
        get_elapsed_time=lambda start, end: (end.time - start.time) / 1e6,
    )
    return SimpleNamespace(
        cuda=cuda,
        ndarray=_Array,
        empty=lambda shape, dtype: _Array(driver, shape, dtype),
        asarray=asarray,
        ascontiguousarray=lambda array: array,
        RawModule=lambda path: SimpleNamespace(get_function=lambda name: _Kernel(driver, path, name)),
    )


@contextlib.contextmanager
def standing_in(emulates: bool) -> Iterator[Driver]:
    """While this lasts, the cuda device uses the driver that it yields."""
    driver, earlier = Driver(emulates), sys.modules.get("cupy")

    def compile_and_note(source: str, arch: str) -> Any:
        compiled = compile_cuda(source, arch)
        driver.ptx[str(compiled.cubin_path)] = compiled.ptx
        return compiled

    sys.modules["cupy"] = _module(driver)
    try:
        with mock.patch.object(compiling, "compile_cuda", compile_and_note):
            yield driver
    finally:
        del sys.modules["cupy"]
        sys.modules.update({"cupy": earlier} if earlier else {})
