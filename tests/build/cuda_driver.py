"""Stand-ins for the CUDA driver, with launches on the emulator, and for ONNX Runtime's CUDA provider.

The driver is stricter than NVIDIA's. Work waits in its stream until that is synchronized, the host cannot
read device addresses, and a capture refuses all that could break it. It stays the process's libcuda.so.1.
"""

import ctypes
import functools
import importlib.metadata
import itertools
import threading
import traceback
from collections import Counter, defaultdict
from ctypes import c_char_p, c_int, c_int32, c_int64, c_size_t, c_uint32, c_void_p
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from onnxfuse._build.c_library import headers
from onnxfuse._emulator import Im2col, Machine, Pointer, TensorMap
from onnxfuse._emulator.targets import SHARED_KIB_PER_BLOCK
from onnxfuse._toolchain import build_shared_library, nvrtc_version

OUT_OF_MEMORY, NO_DEVICE, UNKNOWN = 2, 100, 999
_WITHOUT_A_CONTEXT = ("cuInit", "cuDriver", "cuDevice", "cuCtx")
_NOT_IN_A_CAPTURE = ("cuMemAlloc", "cuMemFree", "cuModule", "cuFunc", "cuStreamSynchronize", "cuStreamCreate")
_STATIC_SHARED_BYTES, _FAULTY_BYTE, _FAULTY_MASK = 48 * 1024, 10, 0x20

compiled_kernels = []  # all that a library may hold, since the emulator needs the PTX of a cubin


def _source(name):
    return {name: Path(__file__).with_name(name).read_text()}


@functools.cache
def _libcuda():
    wheel = "nvidia-cuda-runtime" + "-cu12" * (nvrtc_version()[0] == 12)
    include = next(x for x in importlib.metadata.files(wheel) if x.name == "cuda.h").locate().parent
    return ctypes.CDLL(
        build_shared_library(_source("cuda_driver.c"), [f"-I{include}", "-Wl,-soname,libcuda.so.1"])
    )


def _install(library, name, function, *signature):
    """The result must be kept for as long as the library may call it."""
    callback = ctypes.CFUNCTYPE(*signature)(function)
    c_void_p.in_dll(library, name).value = ctypes.cast(callback, c_void_p).value
    return callback


def _array(kind, address, count):
    return tuple((kind * count).from_address(address))


class Driver:
    """Each method with a driver function's name gets the numbers that cuda_driver.c passes."""

    def __init__(self, arch="sm_80", version=None):
        major, minor = nvrtc_version()
        self.version, self.capability = version or 1000 * major + 10 * minor, int(arch.removeprefix("sm_"))
        self.shared_bytes = 1024 * SHARED_KIB_PER_BLOCK.get(arch, 96)
        self.machine = Machine(arch) if arch in SHARED_KIB_PER_BLOCK else None
        self.calls, self.failing, self.complaints = Counter(), {}, []
        self.memory, self.modules, self.streams, self.contexts = {}, {}, {0: []}, Counter()
        self.constants = set()  # allocations that only copies have written
        self.capturing, self.launches, self.tensor_maps, self.uploaded_bytes = None, [], [], 0
        self.thread = defaultdict(lambda: SimpleNamespace(contexts=[], is_relaxed=False))
        self.lock, self._handles = threading.RLock(), itertools.count(1)
        self._callback = _install(_libcuda(), "driver_call", self._call, c_int, c_char_p, c_void_p, c_int)

    def _call(self, symbol, numbers, count):
        name, thread = symbol.decode().removesuffix("_v2"), self.thread[threading.get_ident()]
        with self.lock:
            try:
                self.calls[name] += 1
                assert thread.contexts or name.startswith(_WITHOUT_A_CONTEXT), f"{name} has no context"
                if name.startswith(_NOT_IN_A_CAPTURE):
                    assert self.capturing is None, f"{name} during a capture"
                    assert thread.is_relaxed, f"{name} could break another thread's capture"
                return self.failing.get(name) or getattr(self, name)(*_array(c_int64, numbers, count)) or 0
            except Exception:
                self.complaints.append(traceback.format_exc())
                return UNKNOWN

    def assert_all_released(self):
        assert not self.complaints, self.complaints[0]
        assert (self.memory, self.modules, list(self.streams), +self.contexts) == ({}, {}, [0], {})
        assert not any(x.contexts or x.is_relaxed for x in self.thread.values())

    # ---- Devices and contexts.

    def cuDriverGetVersion(self, result):
        c_int.from_address(result).value = self.version

    def cuInit(self, flags):
        assert flags == 0

    def cuDeviceGetAttribute(self, result, place):
        c_int.from_address(result).value = (*divmod(self.capability, 10), self.shared_bytes)[place]

    def cuDevicePrimaryCtxRetain(self, result, device):
        self.contexts[device] += 1
        c_void_p.from_address(result).value = device + 1

    def cuDevicePrimaryCtxRelease(self, device):
        assert self.contexts[device]
        self.contexts[device] -= 1

    def cuCtxPushCurrent(self, context):
        assert self.contexts[context - 1]
        self.thread[threading.get_ident()].contexts.append(context)

    def cuCtxPopCurrent(self):
        self.thread[threading.get_ident()].contexts.pop()

    def cuThreadExchangeStreamCaptureMode(self, is_relaxed):
        self.thread[threading.get_ident()].is_relaxed = is_relaxed

    # ---- Streams. Each is a list of the work that has not run, which during a capture is the graph.

    def new_stream(self):
        self.streams[stream := next(self._handles)] = []
        return stream

    def cuStreamCreate(self, result):
        c_void_p.from_address(result).value = self.new_stream()

    def cuStreamDestroy(self, stream):
        assert not self.streams.pop(stream)

    def cuStreamIsCapturing(self, stream, result):
        c_int.from_address(result).value = stream == self.capturing

    def cuStreamSynchronize(self, stream):
        queued, self.streams[stream] = self.streams[stream], []
        for work in queued:
            work()

    # ---- Memory.

    def cuMemAlloc(self, result, nbytes):
        assert nbytes > 0
        c_void_p.from_address(result).value = address = self.allocate(nbytes)
        self.constants.add(address)

    def allocate(self, nbytes):
        self.memory[address := self.machine.allocate(nbytes)] = nbytes
        return address

    def cuMemFree(self, address):
        del self.memory[address]
        self.machine.free(address)

    def _allocation(self, address):
        return next((start for start, nbytes in self.memory.items() if 0 <= address - start <= nbytes), None)

    def cuMemcpyAsync(self, to, source, nbytes, stream):
        to_gpu, from_gpu = (self._allocation(x) is not None for x in (to, source))
        assert (to_gpu and from_gpu) or stream != self.capturing, "a replay would use host memory again"
        self.uploaded_bytes += nbytes * (not from_gpu)

        def copy():
            if from_gpu:  # padding may never have been written
                content = self.machine.snapshot(source, nbytes).astype(np.uint8)
            else:
                content = np.frombuffer(ctypes.string_at(source, nbytes), np.uint8)
            self.machine.write(to, content) if to_gpu else ctypes.memmove(to, content.tobytes(), nbytes)

        self.streams[stream].append(copy)

    def cuMemsetD8Async(self, to, value, count, stream, dtype=np.uint8):
        self.constants.discard(self._allocation(to))
        self.streams[stream].append(lambda: self.machine.write(to, np.full(count, value, dtype)))

    def cuMemsetD32Async(self, to, value, count, stream):
        self.cuMemsetD8Async(to, value, count, stream, np.uint32)

    # ---- Kernels. A module's handle is its function's too.

    def cuModuleLoadData(self, result, image):
        if is_cubin := ctypes.string_at(image, 4) == b"\x7fELF":
            ptx = next(x.ptx for x in compiled_kernels if _is_at(image, x.cubin))
        else:
            ptx = ctypes.string_at(image).decode()
        kernel = self.machine.load(ptx)
        target = int(kernel.program.target.removeprefix("sm_").removesuffix("a"))
        assert not is_cubin or target // 10 == self.capability // 10
        c_void_p.from_address(result).value = module = next(self._handles)
        self.modules[module] = SimpleNamespace(
            kernel=kernel, is_cubin=is_cubin, shared_bytes=_STATIC_SHARED_BYTES
        )

    def cuModuleUnload(self, module):
        del self.modules[module]

    def cuModuleGetFunction(self, result, module, name):
        assert ctypes.string_at(name).decode() == self.modules[module].kernel.name
        c_void_p.from_address(result).value = module

    def cuFuncSetAttribute(self, function, shared_bytes):
        assert shared_bytes <= self.shared_bytes
        self.modules[function].shared_bytes = shared_bytes

    def _pointer(self, address):
        start = self._allocation(address)
        return Pointer(address, start + self.memory[start] - address, constant=start in self.constants)

    def _argument(self, address, size):
        if size == 128:
            return self.tensor_maps[c_int64.from_address(address).value]
        value = {4: c_int32, 8: c_int64}[size].from_address(address).value
        return self._pointer(value) if self._allocation(value) else np.dtype(f"i{size}").type(value)

    def cuLaunchKernelEx(self, function, parameters, stream, is_early, shared_bytes, threads, *grid):
        module = self.modules[function]
        assert shared_bytes <= module.shared_bytes
        sizes = [x.size for x in module.kernel.program.parameters]
        addresses = _array(c_void_p, parameters, len(sizes))
        arguments = list(map(self._argument, addresses, sizes))
        maps = [ctypes.string_at(x, size) for x, size in zip(addresses, sizes, strict=True) if size == 128]
        self.launches.append(
            SimpleNamespace(
                program=module.kernel.program,
                is_cubin=module.is_cubin,
                stream=stream,
                is_early=is_early,
                arguments=arguments,
                faulty_bits=[bool(x[_FAULTY_BYTE] & _FAULTY_MASK) for x in maps],
            )
        )
        self.streams[stream].append(
            lambda: self.machine.launch(
                self.modules[function].kernel, grid, (threads,), arguments, shared_bytes, dependent=is_early
            )
        )

    def _encode(self, result, width, rounds, rank, address, extents, strides, swizzle, box, im2col=None):
        extents, strides = _array(c_int64, extents, rank), _array(c_int64, strides, rank - 1)
        layout = TensorMap(
            self._pointer(address), width, extents, strides, box, swizzle, bool(rounds), im2col
        )
        assert not layout.refusal(), layout.refusal()
        ctypes.memset(result, 0xFF, 128)
        c_int64.from_address(result).value = len(self.tensor_maps)
        self.tensor_maps.append(layout)

    def cuTensorMapEncodeTiled(
        self, result, width, rounds, rank, address, extents, strides, steps, swizzle, box
    ):
        assert set(_array(c_uint32, steps, rank)) == {1}
        self._encode(
            result, width, rounds, rank, address, extents, strides, swizzle, _array(c_uint32, box, rank)
        )

    def cuTensorMapEncodeIm2col(
        self, result, width, rounds, rank, address, extents, strides, steps, swizzle, *rest
    ):
        (lower, upper, *box), (first, *traversal, last) = rest, _array(c_uint32, steps, rank)
        assert first == last == 1
        im2col = Im2col(_array(c_int, lower, rank - 2), _array(c_int, upper, rank - 2), tuple(traversal))
        self._encode(result, width, rounds, rank, address, extents, strides, swizzle, tuple(box), im2col)


def _is_at(address, content):
    """It stops at the first difference, and so reads little past the end of something shorter."""
    return all(
        ctypes.string_at(address + x, len(part := content[x : x + 64])) == part
        for x in range(0, len(content), 64)
    )


@functools.cache
def _provider_library():
    api = {"onnxruntime_c_api.h": headers()["onnxruntime_c_api.h"]}
    return ctypes.CDLL(build_shared_library(_source("cuda_provider.c") | api, ["-ldl"]))


class Provider:
    """Register `path` in the place of `library`. Each op's tensors are copied to the emulator and back."""

    def __init__(self, driver, library, gpu=0):
        self._driver, self._shim = driver, _provider_library()
        self.path, self.misalignment = self._shim._name, 0
        self.inputs, self.outputs = (
            [],
            [],
        )  # the address, the bytes and the host's address of each in the last op
        self._weights, self._allocations, self._pending = {}, [], ([], [])
        (ctypes.c_char * 4096).in_dll(self._shim, "library_path").value = bytes(library)
        c_int.in_dll(self._shim, "provider_gpu").value = gpu
        self._streams, self._weight_bytes = [], (library.parent / "model.onnx.data").stat().st_size
        self.change_stream()
        self._callbacks = (
            _install(self._shim, "mirror", self._mirror, c_void_p, c_void_p, c_size_t, c_int),
            _install(self._shim, "finish_op", self._finish_op, None),
        )

    def change_stream(self):
        self.stream = c_void_p.in_dll(self._shim, "provider_stream").value = self._driver.new_stream()
        self._streams.append(self.stream)

    def _mirror(self, data, nbytes, is_output):
        if not nbytes or data in self._weights:
            return self._weights.get(data)
        self._allocations.append(address := self._driver.allocate(nbytes + self.misalignment))
        if nbytes == self._weight_bytes:
            self._weights[data] = address
            self._driver.constants.add(address)
        else:
            self._pending[is_output].append((address := address + self.misalignment, nbytes, data))
        if not is_output:
            self._driver.machine.write(address, np.frombuffer(ctypes.string_at(data, nbytes), np.uint8))
        return address

    def _finish_op(self):
        (self.inputs, self.outputs), self._pending = self._pending, ([], [])
        if self._driver.capturing is None:
            try:
                self._driver.cuStreamSynchronize(self.stream)
            except Exception:
                self._driver.complaints.append(traceback.format_exc())
            for address, nbytes, data in self.outputs:
                ctypes.memmove(
                    data, self._driver.machine.snapshot(address, nbytes).astype(np.uint8).tobytes(), nbytes
                )

    def capture(self, run):
        """Records the one op of `run`. The result replays it on new inputs, and gives the outputs' bytes."""
        driver = self._driver
        driver.capturing = self.stream
        try:
            run()
        finally:
            graph, driver.streams[self.stream], driver.capturing = driver.streams[self.stream], [], None
        inputs, outputs = self.inputs, self.outputs

        def replay(*arrays):
            for (address, _, _), array in zip(inputs, arrays, strict=True):
                driver.machine.write(address, array)
            for work in graph:
                work()
            return [driver.machine.read(address, nbytes) for address, nbytes, _ in outputs]

        return replay

    def close(self):
        for address in self._allocations:
            self._driver.cuMemFree(address)
        for stream in self._streams:
            self._driver.cuStreamDestroy(stream)
