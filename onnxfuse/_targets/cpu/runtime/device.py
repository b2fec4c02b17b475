"""The CPU as a device: compiled C kernels, and a pool of threads that runs a whole plan in one call."""

import ctypes
import itertools
import math
import time
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from onnxfuse._distributed.mpi_streams import MpiStreams
from onnxfuse._distributed.world import World
from onnxfuse._plan_ir.host_expr import round_up
from onnxfuse._plan_ir.launches import KernelSource, Launch
from onnxfuse._support import cores
from onnxfuse._support.errors import UnavailableError
from onnxfuse._target_api.device import Addresses, ArraySpec, Command, Located
from onnxfuse._target_api.host_device import HostDevice
from onnxfuse._target_api.host_memory import Allocator, HostMemory, address_of, array_at, out_of_memory
from onnxfuse._targets.cpu.arch import arch_with
from onnxfuse._targets.cpu.codegen.builder import pool_source
from onnxfuse._targets.cpu.compiler import CompiledKernel
from onnxfuse._targets.cpu.runtime.output_pool import OutputPool
from onnxfuse._targets.cpu.runtime.thread_choice import ThreadChoice
from onnxfuse._targets.cpu.target import CpuTarget
from onnxfuse._toolchain import INTERRUPTS_HEADER, interruptible, load_shared_library, predefined_macros

_PAGE = 4096
_PLAN_FIELDS = (
    "count",
    "launches",
    "buffers",
    "scalars",
    "microkernels",
    "addresses",
    "scratch",
    "scratch_bytes",
    "is_alone",
    "stamps",
)


class _Plan(ctypes.Structure):
    """As in pool.c."""

    _fields_ = tuple((name, ctypes.c_int64) for name in _PLAN_FIELDS)


class _Kernel:
    def __init__(self, name: str, library: ctypes.CDLL) -> None:
        self.address, self._library = _symbol_address(library[name]), library  # which it keeps loaded


class _Microkernels:
    """The table of each micro-tile. An entry is filled when the first kernel that calls it is loaded."""

    def __init__(self, tiles: int) -> None:
        self._tables: dict[int, np.ndarray] = {}
        self._pointers = np.zeros(tiles, np.uint64)
        self.address = address_of(self._pointers)

    def add(self, tile: int, library: ctypes.CDLL) -> None:
        """`library` stays loaded for good."""
        count = ctypes.c_int64.in_dll(library, "table_bytes").value // 8
        entries = array_at(_symbol_address(library.table), np.dtype(np.uint64), (count,))
        table = self._tables.setdefault(tile, np.zeros_like(entries))
        np.copyto(table, entries, where=table == 0)  # a run may be reading the others
        self._pointers[tile] = address_of(table)


class _ThreadPool:
    """It serves one run at a time, and has each thread's scratch memory."""

    def __init__(self, library: ctypes.CDLL, threads: int, allocator: Allocator) -> None:
        self.handle, self._threads, self._allocator = (
            ctypes.c_void_p(library.open_pool(threads)),
            threads,
            allocator,
        )
        if not self.handle:
            raise MemoryError
        weakref.finalize(self, library.close_pool, self.handle).atexit = False
        self.scratch, self.scratch_bytes = allocator.allocate(0), 0

    def reserve(self, scratch_bytes: int) -> None:
        if scratch_bytes > self.scratch_bytes:
            nbytes = round_up(max(scratch_bytes, 2 * self.scratch_bytes), _PAGE)
            self.scratch, self.scratch_bytes = self._allocator.allocate(nbytes * self._threads), nbytes


class CpuDevice(HostDevice):
    shares_host_memory = True

    def __init__(self, threads: int | None = None) -> None:
        if ctypes.sizeof(ctypes.c_void_p) != 8:
            raise UnavailableError("native kernels need a 64-bit Python")
        arch = arch_with(predefined_macros(), cores.cache_bytes(), cores.thread_count(threads))
        self.target = CpuTarget(arch)
        # With one thread each caller does its own work. With more, one run already has all that are allowed.
        self.runs_concurrently = arch.threads == 1
        self._library = load_shared_library(
            {"pool.c": pool_source(arch)} | INTERRUPTS_HEADER, [*arch.flags, "-pthread"]
        )
        self._library.open_pool.restype = ctypes.c_void_p
        self._run_plan = interruptible(self._library, "run_plan")
        self._microkernels = _Microkernels(len(arch.tiles))
        self._allocator, self._idle = Allocator(), list[_ThreadPool]()
        self._outputs = OutputPool()

    def allocate(self, nbytes: int) -> HostMemory:
        return self._allocator.allocate(nbytes)

    def write(self, arrays: Sequence[tuple[int, Any]]) -> None:
        for address, array in arrays:
            array_at(address, array.dtype, array.shape)[...] = array

    def read(self, arrays: Sequence[Located], to_host: bool) -> list[Any]:
        return [array_at(*x).copy() for x in arrays]

    def bind_inputs(self, arrays: list[Any]) -> list[int | None]:
        for place, x in enumerate(arrays):
            # np.require is slow to find that an array is already dense.
            if not (type(x) is np.ndarray and (flags := x.flags).c_contiguous and flags.aligned):
                arrays[place] = np.array(x, order="C")
        return list(map(address_of, arrays))

    def new_outputs(self, specs: Sequence[ArraySpec], to_host: bool) -> tuple[list[Any], list[int | None]]:
        try:
            arrays = self._outputs.arrays(specs)
        except MemoryError as error:
            raise out_of_memory(sum(math.prod(shape) * dtype.itemsize for dtype, shape in specs)) from error
        return arrays, list(map(address_of, arrays))

    def load(self, kernel: KernelSource, compiled: CompiledKernel, shared_bytes: int) -> _Kernel:
        for library in compiled.microkernels:
            self._microkernels.add(compiled.tile, library)
        return _Kernel(kernel.name, compiled.library)

    def command_list(self, commands: Sequence[Command]) -> "CpuCommands":
        return CpuCommands(self, commands)

    def run(
        self, tables: Sequence[int], addresses: Addresses, scratch_bytes: int, alone: bool, stamps: int = 0
    ) -> None:
        """`tables` are the first fields of a plan."""
        pool = self._take_pool()
        try:
            pool.reserve(scratch_bytes)
            plan = _Plan(
                *tables,
                self._microkernels.address,
                address_of(addresses),
                pool.scratch.address,
                pool.scratch_bytes,
                alone,
                stamps,
            )
            self._run_plan(pool.handle, ctypes.byref(plan))
        finally:
            self._idle.append(pool)

    def _take_pool(self) -> _ThreadPool:
        try:
            return self._idle.pop()
        except IndexError:
            return _ThreadPool(self._library, self.target.arch.threads, self._allocator)


def open_cpu_rank(threads: int | None, world: World) -> tuple[CpuDevice, MpiStreams]:
    device = CpuDevice(threads or max(cores.thread_count(None) // world.sharing_cores, 1))
    return device, MpiStreams(device, world)


class CpuCommands:
    """The tables that the thread pool walks."""

    def __init__(self, device: CpuDevice, commands: Sequence[Command]) -> None:
        self.device, self.commands = device, commands  # which keep their kernels loaded
        firsts = itertools.accumulate((len(x.buffers) for x in commands), initial=0)
        self.launches = _words(
            (x.kernel.address, x.launch, first) for x, first in zip(commands, firsts, strict=False)
        )
        self.buffers = _words(buffer for x in commands for buffer in x.buffers)

    def bind(self, launches: Sequence[Launch[int]], nbytes: Sequence[int]) -> "BoundCpuCommands":
        return BoundCpuCommands(self, launches)


class BoundCpuCommands:
    def __init__(self, commands: CpuCommands, launches: Sequence[Launch[int]]) -> None:
        own = [(*x.grid[:1], *x.scalars) for x in launches]
        starts = itertools.accumulate(map(len, own[:-1]), initial=len(own))
        self._commands, self._scalars = commands, _words(itertools.chain(starts, *own))
        self._threads = ThreadChoice()
        self._scratch_bytes = max((x.shared_bytes for x in launches), default=0)
        self._tables = (
            len(commands.commands),
            *map(address_of, (commands.launches, commands.buffers, self._scalars)),
        )

    def run(self, addresses: Addresses) -> None:
        alone, start = self._threads.is_alone, time.perf_counter()
        self._commands.device.run(self._tables, addresses, self._scratch_bytes, alone)
        self._threads.note(time.perf_counter() - start)

    def microseconds_of_each(self, addresses: Addresses) -> list[float]:
        stamps, device = np.zeros(len(self._commands.commands) + 1, np.int64), self._commands.device
        device.run(self._tables, addresses, self._scratch_bytes, self._threads.is_alone, address_of(stamps))
        return list(np.diff(stamps) / 1000)


def _words(numbers: Iterable[Any]) -> np.ndarray:
    return np.array(list(numbers), np.int64)


def _symbol_address(symbol: Any) -> int:
    return ctypes.cast(symbol, ctypes.c_void_p).value or 0
