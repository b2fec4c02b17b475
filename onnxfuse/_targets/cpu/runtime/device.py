"""The processor as a device: compiled C kernels, and a pool of threads that runs a whole plan in one call."""

import _ctypes
import contextlib
import ctypes
import itertools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from onnxfuse._plan.launch_plan import LaunchPlan
from onnxfuse._support.errors import InputError, UnavailableError
from onnxfuse._target_api.device import Command, Located, Span
from onnxfuse._target_api.host_memory import Allocator, HostMemory, address_of, array_at
from onnxfuse._targets.cpu.arch import arch_with
from onnxfuse._targets.cpu.codegen.builder import runtime_sources
from onnxfuse._targets.cpu.runtime import cores
from onnxfuse._toolchain import INTERRUPTS_HEADER, interruptible, load_shared_library, predefined_macros

_PAGE = 4096


class _Plan(ctypes.Structure):
    """As in pool.c."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            "count",
            "launches",
            "buffers",
            "addresses",
            "numbers",
            "scratch",
            "scratch_bytes",
            "microkernels",
        )
    )


class _Kernel:
    """Unloaded when the last plan that launches it goes, since a process can map only so many libraries."""

    def __init__(self, name: str, library: ctypes.CDLL) -> None:
        self.address = _symbol_address(library[name])
        weakref.finalize(self, _ctypes.dlclose, library._handle).atexit = False


class _Launches:
    """The part of a plan that no size changes."""

    def __init__(self, commands: Sequence[Command]) -> None:
        self.commands = commands
        self.places: dict[tuple[int, int | None], int] = {}
        buffers = [
            self.places.setdefault((x.address, x.measure), len(self.places))
            for one in commands
            for x in one.buffers
        ]
        firsts = itertools.accumulate((len(x.buffers) for x in commands), initial=0)
        self.launches = _words(
            (x.kernel.address, x.call, first) for x, first in zip(commands, firsts, strict=False)
        )
        self.buffers, self.addresses = _words(buffers), _words(address for address, _ in self.places)


class CpuDevice:
    def __init__(self, threads: int | None = None) -> None:
        if ctypes.sizeof(ctypes.c_void_p) != 8:
            raise UnavailableError("native kernels need a 64-bit Python")
        self.target = arch_with(predefined_macros(), cores.cache_bytes(), cores.thread_count(threads))
        library = load_shared_library(
            runtime_sources(self.target) | INTERRUPTS_HEADER, [*self.target.flags, "-pthread"]
        )
        library.open_pool.restype = ctypes.c_void_p
        self._pool = ctypes.c_void_p(library.open_pool(self.target.threads))
        if not self._pool:
            raise MemoryError
        weakref.finalize(self, library.close_pool, self._pool).atexit = False
        self._run_plan, self.microkernels = (
            interruptible(library, "run_plan"),
            _symbol_address(library.microkernels),
        )
        self._allocator = Allocator()
        self._scratch, self._scratch_bytes = self.allocate(0), 0
        self._latest: _Launches | None = None

    def active(self) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def allocate(self, nbytes: int) -> HostMemory:
        return self._allocator.allocate(nbytes)

    def adopt(self, tensor: Any) -> Any:
        raise InputError("a tensor on a GPU needs the cuda device; give the cpu device a NumPy array")

    def write(self, arrays: Sequence[tuple[int, Any]]) -> None:
        for address, array in arrays:
            array_at(address, array.dtype, array.shape)[...] = array

    def read(self, arrays: Sequence[Located], to_host: bool) -> list[Any]:
        return [array_at(*x).copy() for x in arrays]

    def read_into(self, address: int, array: np.ndarray) -> None:
        array[...] = array_at(address, array.dtype, array.shape)

    def synchronize(self) -> None:
        """Launches finish before they return."""

    def load(self, name: str, compiled: Any, shared_bytes: int) -> _Kernel:
        return _Kernel(name, compiled)

    def batch(self, commands: Sequence[Command], plan: LaunchPlan) -> "CpuBatch":
        if self._latest is None or self._latest.commands is not commands:
            self._latest = _Launches(commands)
        return CpuBatch(self, self._latest, plan)

    def run(self, plan: _Plan, scratch_bytes: int) -> None:
        if scratch_bytes > self._scratch_bytes:
            nbytes = max(scratch_bytes, 2 * self._scratch_bytes)
            nbytes += -nbytes % _PAGE
            self._scratch, self._scratch_bytes = self.allocate(nbytes * self.target.threads), nbytes
        plan.scratch, plan.scratch_bytes = self._scratch.address, self._scratch_bytes
        self._run_plan(self._pool, ctypes.byref(plan))


class CpuBatch:
    def __init__(self, device: CpuDevice, launches: _Launches, plan: LaunchPlan) -> None:
        self._device, self._launches = device, launches
        own = [(call.grid[0], *call.numbers) for call in plan.calls]
        starts = itertools.accumulate(map(len, own[:-1]), initial=len(own))
        self._numbers = _words(itertools.chain(starts, *own))
        self._scratch_bytes = max((call.shared_bytes for call in plan.calls), default=0)
        tables = (
            x.ctypes.data for x in (launches.launches, launches.buffers, launches.addresses, self._numbers)
        )
        self._plan = _Plan(len(launches.commands), *tables, 0, 0, device.microkernels)

    def run(self, stand_ins: Iterable[tuple[Span, np.ndarray]] = ()) -> None:
        """Each of the `stand_ins` is a dense array that the kernels use in the place of a span."""
        places, addresses = self._launches.places, self._launches.addresses.copy()
        for span, array in stand_ins:
            if (place := places.get((span.address, span.measure))) is not None:
                addresses[place] = address_of(array)
        self._plan.addresses = addresses.ctypes.data
        self._device.run(self._plan, self._scratch_bytes)


def _words(numbers: Iterable[Any]) -> np.ndarray:
    return np.array(list(numbers), np.int64)


def _symbol_address(symbol: Any) -> int:
    return ctypes.cast(symbol, ctypes.c_void_p).value or 0
