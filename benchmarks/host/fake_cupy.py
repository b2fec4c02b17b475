"""As much of CuPy and of the CUDA driver as onnxfuse uses, for a machine without a GPU.

It counts what the driver is asked for, and refuses what the real ones refuse. With `emulates`, memory is
the emulator's, kernels run on it, and an event's clock counts warp instructions. Without, every call
returns at once, which leaves only the host's own work to be timed.
"""

import contextlib
import ctypes
import enum
import itertools
import math
import os
import sys
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np

from onnxfuse._emulator import Machine, Pointer
from onnxfuse._emulator.ptx.storage import LOWEST_ADDRESS
from onnxfuse._plan_ir.launches import TensorMap
from onnxfuse._runtime import session
from onnxfuse._targets.cuda import target
from onnxfuse._targets.cuda.arch import GPUS, GpuArch
from onnxfuse._targets.cuda.runtime import commands
from onnxfuse._targets.cuda.runtime.emulated import _tensor_map as emulated_tensor_map
from onnxfuse._toolchain import compile_cuda, nvrtc_version

_TO_DEVICE, _TO_HOST, _ON_DEVICE = 1, 2, 3
_DLPACK_CUDA, _OUT_OF_MEMORY, _MOST_SHARED_BYTES = 2, 2, 8
GPU_VARIABLE = "FAKE_CUPY_GPU"  # tells the first-use check's process what to stand in for
_HANDLES = itertools.count(1)
_REAL_NAMES = (
    "CUDA_KERNEL_NODE_PARAMS",
    "CUgraphEdgeData",
    "CUgraphDependencyType",
    "CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC",
)


class DriverError(RuntimeError):
    def __init__(self, status: int) -> None:
        super().__init__(f"status {status}")
        self.status = status


class _Edge(enum.Enum):
    ORDINARY = enum.auto()
    PROGRAMMATIC = enum.auto()


class _Thread(threading.local):
    def __init__(self) -> None:
        self.gpus = [0]  # the one that was set, and then those whose contexts were pushed


class _Block:
    def __init__(self, ptr: int, size: int, gpu: int) -> None:
        self.ptr, self.size, self.gpu = ptr, size, gpu


class Driver:
    def __init__(self, emulates: bool, gpu: GpuArch) -> None:
        self.gpu = gpu
        self.calls: Counter[str] = Counter()
        self.machine = Machine(gpu.arch, checks=False) if emulates else None
        self.ptx: dict[bytes, str] = {}  # by the cubin
        self.clock, self.version, self.gpu_count = 0, 1000 * nvrtc_version()[0], 1
        self.contexts: set[int] = set()  # the GPUs that have one
        self.thread = _Thread()
        self.used_bytes, self.capacity = 0, math.inf
        self.pool: list[_Block] = []  # the free blocks that CuPy keeps
        self.kernels: weakref.WeakValueDictionary[int, _Kernel] = weakref.WeakValueDictionary()
        self.graphs: dict[int, list[tuple[Any, ...]]] = {}  # executable or not
        self.tensor_maps: list[tuple[TensorMap[int], int]] = []  # with their tensors' addresses
        self._ends: dict[int, int] = {}
        self._any_block = _Block(256, 2**62, 0)  # for all arrays, where nothing is emulated

    def current_gpu(self) -> int:
        """Like any call that needs a context, this opens one."""
        self.contexts.add(self.thread.gpus[-1])
        return self.thread.gpus[-1]

    def set_gpu(self, number: int) -> None:
        self.thread.gpus[-1] = number
        self.current_gpu()

    def allocate(self, nbytes: int) -> _Block:
        if self.used_bytes + nbytes > self.capacity:
            raise DriverError(_OUT_OF_MEMORY)
        self.used_bytes += nbytes
        address = self.machine.allocate(nbytes) if self.machine else 256
        self._ends[address] = address + nbytes
        block = _Block(address, nbytes, self.current_gpu())
        weakref.finalize(block, self._free, nbytes)
        return block

    def _free(self, nbytes: int) -> None:
        self.current_gpu()
        self.used_bytes -= nbytes

    def from_pool(self, nbytes: int) -> _Block:
        """It reuses a block only if that is large enough, and frees none while there is memory."""
        if not self.machine:
            return self._any_block
        self.calls["pool"] += 1
        if fitting := [x for x in self.pool if x.size >= nbytes]:
            self.pool.remove(block := min(fitting, key=lambda x: x.size))
        else:
            if self.used_bytes + nbytes > self.capacity:
                self.pool.clear()
            block = self.allocate(nbytes)
        lent = _Block(block.ptr, block.size, block.gpu)
        weakref.finalize(lent, self.pool.append, block)
        return lent

    def copy(self, to: int, source: int, nbytes: int, kind: int, stream: int) -> None:
        if not (self.machine and nbytes):
            if kind == _TO_HOST:
                ctypes.memset(to, 0, min(nbytes, 8))  # so that a status word says that all went well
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

    def execute(self, handle: int, grid: Any, block: Any, arguments: Any, shared_bytes: int) -> None:
        kernel = self.kernels[handle]  # which must still be loaded
        assert self.machine and shared_bytes <= kernel.most_shared_bytes and kernel.gpu == self.current_gpu()
        passed = list(map(self._argument, arguments))
        counters = self.machine.launch(kernel.emulated, grid, block, passed, shared_bytes)
        self.clock += counters.warp_instructions

    def encode(self, layout: TensorMap[int], address: int) -> np.ndarray:
        """A tensor map, which here holds only its own number."""
        self.tensor_maps.append((layout, address))
        return np.full(16, len(self.tensor_maps) - 1, np.uint64).view("V128")

    def _argument(self, value: Any) -> Any:
        if value.nbytes > 8:
            layout, address = self.tensor_maps[int.from_bytes(value.tobytes()[:8], "little")]
            return emulated_tensor_map(layout, self._pointer(address))
        return self._pointer(int(value)) if value.nbytes == 8 and value >= LOWEST_ADDRESS else value

    def _pointer(self, address: int) -> Pointer:
        end = next(end for start, end in self._ends.items() if start <= address <= end)
        return Pointer(address, end - address, True)


class _Kernel:
    def __init__(self, driver: Driver, cubin: bytes, name: str) -> None:
        self._driver, self.gpu, self.ptr = driver, driver.current_gpu(), next(_HANDLES)
        self.emulated = driver.machine and driver.machine.load(driver.ptx[cubin], name)
        self.most_shared_bytes, driver.kernels[self.ptr] = 48 * 1024, self

    def __call__(self, grid: tuple, block: tuple, args: Any, shared_mem: int, stream: Any) -> None:
        if self.emulated:
            self._driver.calls["launch"] += 1
            self._driver.execute(self.ptr, [max(x, 1) for x in grid], block, args, shared_mem)


class _Module:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver

    def load(self, cubin: bytes) -> None:
        self._cubin = cubin

    def get_function(self, name: str) -> _Kernel:
        return _Kernel(self._driver, self._cubin, name)


class _Stream(contextlib.nullcontext):
    """It cannot capture, since any thread could break that."""

    ptr, done = 1, True

    def synchronize(self) -> None:
        """All work is done by the time its call returns."""

    def wait_event(self, event: Any) -> None:
        """Likewise."""


class _Device:
    def __init__(self, driver: Driver, number: int | None = None) -> None:
        self.id = driver.thread.gpus[-1] if number is None else number
        self.use = partial(driver.set_gpu, self.id)
        self.attributes = {
            "MultiProcessorCount": driver.gpu.multiprocessors,
            "MaxSharedMemoryPerBlockOptin": driver.gpu.shared_bytes,
        }
        self._driver = driver

    @property
    def compute_capability(self) -> str:
        self._driver.contexts.add(self.id)
        return str(self._driver.gpu.capability)


class _Event:
    def __init__(self, driver: Driver) -> None:
        self._driver, self.time = driver, 0

    def record(self, stream: Any) -> None:
        self.time = self._driver.clock


class _Array:
    driver: Driver
    flags = SimpleNamespace(c_contiguous=True)

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype, memptr: _Block | None = None) -> None:
        if dtype.kind == "O" or (dtype.type.__module__ == "ml_dtypes" and dtype.name != "bfloat16"):
            raise ValueError(f"Unsupported dtype {dtype}")
        self.shape, self.dtype, self.size = shape, dtype, math.prod(shape)
        self.nbytes = self.size * dtype.itemsize
        self.data = memptr or self.driver.from_pool(self.nbytes)
        self.device = SimpleNamespace(id=self.data.gpu)
        assert self.nbytes <= self.data.size

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CUDA, self.device.id

    def get(self) -> np.ndarray:
        array = np.zeros(self.shape, self.dtype)
        self.driver.copy(array.ctypes.data, self.data.ptr, self.nbytes, _TO_HOST, 0)
        return array


def _cupy(driver: Driver) -> SimpleNamespace:
    ndarray = type("ndarray", (_Array,), {"driver": driver})

    def asarray(array: np.ndarray) -> _Array:
        copy, dense = ndarray(array.shape, array.dtype), np.ascontiguousarray(array)
        driver.copy(copy.data.ptr, dense.ctypes.data, copy.nbytes, _TO_DEVICE, 0)
        return copy

    def from_dlpack(tensor: Any) -> _Array:
        """Of another library's tensor, which here is whatever has a NumPy array as its `array`."""
        try:
            return asarray(tensor.array)
        except ValueError:
            raise TypeError("Unsupported dtype. dtype code: 10") from None

    def set_attribute(function: int, attribute: int, value: int) -> None:
        assert attribute == _MOST_SHARED_BYTES
        driver.kernels[function].most_shared_bytes = value

    def allocate(nbytes: int) -> _Block:
        driver.calls["allocate"] += 1
        return driver.allocate(nbytes)

    runtime = SimpleNamespace(
        CUDARuntimeError=DriverError,
        driverGetVersion=lambda: driver.version,
        getDevice=lambda: driver.thread.gpus[-1],
        getDeviceCount=lambda: driver.gpu_count,
        getDeviceProperties=lambda _: {
            "name": f"stand-in for an {driver.gpu.name}".encode(),
            "major": driver.gpu.capability // 10,
            "minor": driver.gpu.capability % 10,
        },
        deviceSynchronize=lambda: driver.calls.update(["synchronize"]),
        memcpyAsync=driver.copy,
        memcpyHostToDevice=_TO_DEVICE,
        memcpyDeviceToHost=_TO_HOST,
        memcpyDeviceToDevice=_ON_DEVICE,
    )
    stream = _Stream()
    cuda = SimpleNamespace(
        runtime=runtime,
        driver=SimpleNamespace(
            CUDADriverError=DriverError,
            funcSetAttribute=set_attribute,
            CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES=_MOST_SHARED_BYTES,
        ),
        memory=SimpleNamespace(OutOfMemoryError=DriverError),
        Device=partial(_Device, driver),
        Memory=allocate,
        UnownedMemory=lambda ptr, size, owner, device_id: _Block(ptr, size, device_id),
        MemoryPointer=lambda block, offset: _Block(block.ptr + offset, block.size - offset, block.gpu),
        alloc=driver.from_pool,
        Module=partial(_Module, driver),
        Stream=lambda non_blocking, priority=0: stream,
        get_current_stream=lambda: stream,
        Event=lambda disable_timing=False: _Event(driver),
        get_elapsed_time=lambda start, end: (end.time - start.time) / 1e6,
    )
    return SimpleNamespace(
        cuda=cuda,
        ndarray=ndarray,
        asarray=asarray,
        ascontiguousarray=lambda array: array,
        require=lambda array, requirements: array,
        from_dlpack=from_dlpack,
        get_default_memory_pool=lambda: SimpleNamespace(free_all_blocks=driver.pool.clear),
    )


def _bindings(driver: Driver) -> SimpleNamespace:
    """For cuda.bindings.driver, whose structures for nodes and edges stay the real ones."""
    from cuda.bindings import driver as real

    templates: dict[int, int] = {}  # of each executable graph
    edges: dict[int, dict[int, _Edge | None]] = defaultdict(dict)  # of each graph: the one into each node

    def retain(gpu: int) -> int:
        driver.contexts.add(gpu)
        return gpu

    def new_graph(nodes: list[tuple[Any, ...]]) -> int:
        driver.graphs[handle := next(_HANDLES)] = nodes
        return handle

    def add_node(graph: int, dependencies: list[int], count: int, node: Any) -> int:
        nodes = driver.graphs[graph]
        assert len(dependencies) == count and dependencies in ([], [len(nodes)])
        nodes.append(copied(node))
        edges[graph][len(nodes)] = _Edge.ORDINARY if dependencies else None
        return len(nodes)

    def add_edges(graph: int, sources: Any, targets: Any, data: Any, count: int) -> None:
        assert driver.version >= 12030 and count == len(targets)
        for source, node, edge in zip(sources, targets, data, strict=True):
            assert (source, edge.from_port, edge.to_port, edge.type) == (node - 1, 1, 0, 1)
            assert edges[graph][node] is None, "the edge exists"
            driver.calls["programmatic edge"] += 1
            edges[graph][node] = _Edge.PROGRAMMATIC

    def update_node(executable: int, number: int, node: Any) -> None:
        driver.calls["update"] += 1
        assert templates[executable] in driver.graphs, "a node's handle dies with its graph"
        driver.graphs[executable][number - 1] = copied(node)

    def instantiate(graph: int, flags: int) -> int:
        # Nodes with no path between them would run at the same time.
        assert all(edge for node, edge in edges[graph].items() if node > 1)
        templates[executable := new_graph(list(driver.graphs[graph]))] = graph
        return executable

    def copied(node: Any) -> tuple[Any, ...]:
        kernel = driver.kernels[int(node.func)]
        sizes = [x.size for x in kernel.emulated.program.parameters] if kernel.emulated else []
        pointers = (ctypes.c_void_p * len(sizes)).from_address(node.kernelParams)
        arguments = [
            np.frombuffer(ctypes.string_at(x, size), f"V{size}" if size > 8 else f"i{size}")[0]
            for x, size in zip(pointers, sizes, strict=True)
        ]
        grid, block = ([getattr(node, f"{what}Dim{x}") for x in "XYZ"] for what in ("grid", "block"))
        return kernel.ptr, grid, block, arguments, node.sharedMemBytes

    def launch(graph: int, stream: int) -> None:
        driver.calls["graph"] += 1
        for node in driver.graphs[graph] if driver.machine else ():
            driver.execute(*node)

    functions = {
        "cuInit": int,
        "cuDeviceGet": int,
        "cuDevicePrimaryCtxRetain": retain,
        "cuCtxPushCurrent": lambda gpu: driver.thread.gpus.append(gpu),
        "cuCtxPopCurrent": lambda: driver.thread.gpus.pop(),
        "cuGraphCreate": lambda flags: new_graph([]),
        "cuGraphAddKernelNode": add_node,
        "cuGraphAddDependencies": add_edges,
        "cuGraphInstantiate": instantiate,
        "cuGraphExecKernelNodeSetParams": update_node,
        "cuGraphLaunch": launch,
        "cuGraphDestroy": driver.graphs.pop,
        "cuGraphExecDestroy": driver.graphs.pop,
    }
    return SimpleNamespace(
        **{name: getattr(real, name) for name in _REAL_NAMES},
        **{name: lambda *arguments, call=call: (0, call(*arguments)) for name, call in functions.items()},
    )


@contextlib.contextmanager
def standing_in(emulates: bool, gpu: str = "A100") -> Iterator[Driver]:
    """While this lasts, the cuda device uses the driver that it yields."""
    driver, earlier = Driver(emulates, GPUS[gpu]), sys.modules.get("cupy")

    def compile_and_note(source: str, arch: str) -> Any:
        compiled = compile_cuda(source, arch)
        driver.ptx[compiled.cubin] = compiled.ptx
        return compiled

    sys.modules["cupy"] = _cupy(driver)
    try:
        with (
            mock.patch.object(target, "compile_cuda", compile_and_note),
            mock.patch("cuda.bindings.driver", _bindings(driver)),
            mock.patch.object(session, "_CHECKER", "benchmarks.host.fake_checker"),
            mock.patch.dict(os.environ, {GPU_VARIABLE: gpu}),
            mock.patch.object(commands, "encoded", driver.encode),
        ):
            yield driver
    finally:
        del sys.modules["cupy"]
        sys.modules.update({"cupy": earlier} if earlier else {})
