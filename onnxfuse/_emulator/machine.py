"""The emulated GPU, as its users see it."""

import ctypes
import math
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxfuse._emulator import native
from onnxfuse._emulator.address_ranges import AddressRanges, BoundBuffer
from onnxfuse._emulator.counters import Counters, Profile
from onnxfuse._emulator.errors import SanitizerError, quoted
from onnxfuse._emulator.memory import Allocation, DeviceMemory, Pointer
from onnxfuse._emulator.ptx.decoder import DecodedProgram, decode
from onnxfuse._emulator.ptx.parser import Declaration
from onnxfuse._emulator.ptx.storage import LOWEST_ADDRESS, STATIC_SHARED_LIMIT, range_address
from onnxfuse._emulator.targets import (
    SHARED_KIB_PER_BLOCK,
    Extents,
    cluster_extents,
    entry_registers,
    kernel_refusal,
    launch_refusal,
)
from onnxfuse._emulator.tensor_map import TensorMap
from onnxfuse._support.errors import InputError, OnnxfuseError
from onnxfuse._toolchain import interruptible

# As many as the serial number in a stamp can tell apart: see core/clocks.h.
_MOST_BLOCKS = 2**23 - 1

_NO_MEMORY = Allocation(LOWEST_ADDRESS, np.zeros(0, np.uint8), None)


Argument = Pointer | TensorMap | np.generic


class LoadedKernel:
    """A decoded kernel, with its module's variables, which keep their values from launch to launch."""

    def __init__(self, program: DecodedProgram) -> None:
        self.name = program.name
        self.program = program
        self.code = np.frombuffer(program.code, np.uint64).copy()  # The copy is aligned.
        self.constants = np.array(program.storage.constant_planes(), np.uint32)
        self.variables = [_module_variable(each) for each in program.storage.module_variables]


def _module_variable(declaration: Declaration) -> BoundBuffer:
    data = np.frombuffer(bytearray(declaration.initial.ljust(declaration.size, b"\0")), np.uint8)
    allocation = Allocation(LOWEST_ADDRESS, data, None)
    return BoundBuffer(
        f"variable {declaration.name}",
        allocation,
        0,
        data.size,
        writable=declaration.space == "global",
        constant=True,
    )


class Machine:
    """One emulated GPU. Launches are serial, and a machine is for one thread at a time.

    Without `checks`, races and reads of unwritten memory go unnoticed; all else is still reported.
    A block that runs more than `instruction_limit` warp instructions is taken never to end.
    """

    def __init__(
        self, arch: str = "sm_80", seed: int = 0, checks: bool = True, instruction_limit: int = 2**30
    ) -> None:
        self.arch = arch.rstrip("af")
        if self.arch not in SHARED_KIB_PER_BLOCK:
            raise InputError(f"the emulator knows {', '.join(SHARED_KIB_PER_BLOCK)}, but not {arch}")
        self.checks = checks
        self.instruction_limit = instruction_limit
        self._random = np.random.default_rng(seed)
        self._memory = DeviceMemory(tracks_writes=checks)
        self._run_launch = interruptible(native.library(), "run_launch")

    def allocate(self, nbytes: int) -> int:
        """The 256-byte aligned address of new memory, which counts as never written."""
        return self._memory.allocate(int(nbytes))

    def free(self, address: int) -> None:
        self._memory.free(address)

    def write(self, address: int, array: NDArray[Any]) -> None:
        self._for_writing(address, array.nbytes)[:] = np.ascontiguousarray(array).reshape(-1).view(np.uint8)

    def fill(self, address: int, nbytes: int, byte: int) -> None:
        self._for_writing(address, nbytes)[:] = byte

    def read(self, address: int, nbytes: int) -> NDArray[np.uint8]:
        allocation, offset = self._find(address, nbytes, "the host's read")
        if (unwritten := allocation.first_unwritten(offset, nbytes)) is not None:
            raise SanitizerError(
                "uninitialized",
                f"the host reads {nbytes} bytes at {address:#x}, but nothing wrote byte {unwritten}",
            )
        return allocation.data[offset : offset + nbytes].copy()

    def snapshot(self, address: int, nbytes: int) -> NDArray[np.int16]:
        """Each byte, or -1 if nothing wrote it."""
        allocation, offset = self._find(address, nbytes, "a snapshot")
        return allocation.snapshot(offset, nbytes)

    def forget(self, address: int, nbytes: int) -> None:
        """Count these bytes as never written again."""
        allocation, offset = self._find(address, nbytes, "forgetting")
        allocation.mark(offset, nbytes, written=False)

    def load(self, ptx: str, name: str | None = None) -> LoadedKernel:
        """Decode the kernel called `name`, or the only one."""
        program = decode(ptx, name)
        if refusal := kernel_refusal(program, self.arch):
            raise SanitizerError("launch-limit", f"kernel {program.name}: {refusal}")
        return LoadedKernel(program)

    def launch(
        self,
        kernel: LoadedKernel,
        grid: Sequence[int],
        block: Sequence[int],
        arguments: Sequence[Argument],
        shared_bytes: int = 0,
        dependent: bool = False,
    ) -> Counters:
        """Run a kernel to its end, with `shared_bytes` of dynamic shared memory.

        A `dependent` launch is checked as one that may start before the previous launch has ended.
        """
        return self._run(
            kernel, _extents(grid), _extents(block), arguments, shared_bytes, dependent=dependent
        )[0]

    def profile(
        self,
        kernel: LoadedKernel,
        grid: Sequence[int],
        block: Sequence[int],
        arguments: Sequence[Argument],
        shared_bytes: int = 0,
        blocks: Sequence[int] | None = None,
    ) -> Profile:
        """Run all the blocks, or the clusters of those numbered in `blocks` (x counts fastest)."""
        if blocks is not None and not all(0 <= number < math.prod(grid) for number in blocks):
            raise SanitizerError("launch-limit", f"kernel {kernel.name}: a chosen block is not in the grid")
        counts = np.zeros((len(kernel.program.statements), len(fields(Counters))), np.uint64)
        total, sectors = self._run(
            kernel, _extents(grid), _extents(block), arguments, shared_bytes, blocks, counts
        )
        loops = (counts[x.start : x.stop].sum(axis=0).tolist() for x in native.loops_in(kernel.program.code))
        executions = [x for x in zip(kernel.program.statements, counts[:, 0].tolist(), strict=True) if x[1]]
        return Profile(total, [Counters(*loop) for loop in loops if any(loop)], sectors, executions)

    def _run(
        self,
        kernel: LoadedKernel,
        grid: Extents,
        block: Extents,
        arguments: Sequence[Argument],
        shared_bytes: int,
        blocks: Sequence[int] | None = None,
        counts: NDArray[np.uint64] | None = None,
        dependent: bool = False,
    ) -> tuple[Counters, dict[int, int]]:
        program, storage = kernel.program, kernel.program.storage
        if refusal := launch_refusal(program, self.arch, grid, block, shared_bytes):
            raise SanitizerError("launch-limit", f"kernel {kernel.name}: {refusal}")
        if math.prod(grid) > _MOST_BLOCKS:
            raise SanitizerError(
                "unsupported", f"kernel {kernel.name}: at most {_MOST_BLOCKS} blocks are emulated"
            )
        parameters, buffers, owners = self._bind(kernel, arguments)
        ranges = AddressRanges(buffers, storage.narrowest_global_store if self.checks else None)
        shared = [
            native.SharedVariable(start, shared_bytes if size is None else size, name.encode())
            for name, start, size in storage.shared
        ]
        cluster = cluster_extents(program)
        order = self._random.permutation(_clusters_of(blocks, grid, cluster)).astype(np.uint32)
        launch = native.Launch(
            code=kernel.code.ctypes.data,
            constants=kernel.constants.ctypes.data,
            constant_count=len(kernel.constants),
            parameters=parameters,
            parameter_bytes=len(parameters),
            profile=None if counts is None else counts.ctypes.data,
            windows=ranges.table,
            window_count=len(buffers),
            shared_variables=(native.SharedVariable * len(shared))(*shared),
            shared_variable_count=len(shared),
            cluster_order=order.ctypes.data,
            cluster_count=len(order),
            instruction_limit=self.instruction_limit,
            grid=grid,
            block=block,
            cluster=cluster,
            register_words=storage.register_words,
            local_bytes=storage.local_bytes,
            shared_bytes=STATIC_SHARED_LIMIT + shared_bytes if shared_bytes else storage.static_shared_bytes,
            dynamic_shared_bytes=shared_bytes,
            global_granule_shift=storage.narrowest_global_store.bit_length() - 1,
            shared_granule_shift=storage.narrowest_shared_store.bit_length() - 1,
            checks=self.checks,
            dependent=dependent and self.checks,
            entry_registers=entry_registers(program) or 0,
        )
        self._run_launch(ctypes.byref(launch))
        if launch.finding.kind:
            raise _error_for(launch.finding, program, grid, block)
        return Counters(*launch.counters), {number: ranges.table[x].sectors for number, x in owners.items()}

    def _find(self, address: int, nbytes: int, purpose: str) -> tuple[Allocation, int]:
        """An empty range touches nothing, so it may be anywhere."""
        return self._memory.find(address, nbytes, purpose) if nbytes else (_NO_MEMORY, 0)

    def _for_writing(self, address: int, nbytes: int) -> NDArray[np.uint8]:
        allocation, offset = self._find(address, nbytes, "the host's write")
        allocation.mark(offset, nbytes, written=True)
        return allocation.data[offset : offset + nbytes]

    def _bind(
        self, kernel: LoadedKernel, arguments: Sequence[Argument]
    ) -> tuple[bytes, list[BoundBuffer], dict[int, int]]:
        """The bytes of the kernel's parameters, the buffers that it can reach, and each argument's buffer."""
        parameters = kernel.program.parameters
        if len(arguments) != len(parameters):
            raise SanitizerError(
                "arguments", f"kernel {kernel.name} takes {len(parameters)} arguments, not {len(arguments)}"
            )
        packed, buffers, owners = b"", list(kernel.variables), {}

        def bind_range(pointer: Pointer, number: int, which: str) -> int:
            allocation, offset = self._find(pointer.address, pointer.nbytes, which)
            owners[number] = len(buffers)
            buffers.append(
                BoundBuffer(
                    f"argument {number}",
                    allocation,
                    offset,
                    int(pointer.nbytes),
                    pointer.writable,
                    pointer.constant,
                )
            )
            return range_address(owners[number], buffers[-1].address)

        for number, (argument, parameter) in enumerate(zip(arguments, parameters, strict=True)):
            which = f"kernel {kernel.name}, argument {number}"
            if isinstance(argument, np.generic):
                value = argument.tobytes()
            elif isinstance(argument, TensorMap):
                if refusal := argument.refusal():
                    raise SanitizerError("arguments", f"{which}: {refusal}")
                value = argument.packed(bind_range(argument.tensor, number, which))
            elif isinstance(argument, Pointer):
                value = (argument.address and bind_range(argument, number, which)).to_bytes(8, "little")
            else:
                raise SanitizerError(
                    "arguments", f"{which}: a {type(argument).__name__} is not a Pointer or a NumPy scalar"
                )
            if len(value) != parameter.size:
                raise SanitizerError(
                    "arguments", f"{which}: {len(value)} bytes given for a parameter of {parameter.size}"
                )
            packed = packed.ljust(parameter.address, b"\0") + value
        return packed, buffers, owners


def _extents(given: Sequence[int]) -> Extents:
    if not 1 <= len(given) <= 3:
        raise SanitizerError(
            "launch-limit", f"a grid or a block has one to three extents, unlike {tuple(given)}"
        )
    x, y, z = (*map(int, given), 1, 1)[:3]
    return x, y, z


def _coordinates(index: int, extents: Extents) -> Extents:
    return index % extents[0], index // extents[0] % extents[1], index // extents[0] // extents[1]


def _clusters_of(blocks: Sequence[int] | None, grid: Extents, cluster: Extents) -> NDArray[np.intp]:
    """The numbers of the clusters that hold `blocks`, or of all."""
    counts = np.array(grid) // cluster
    if blocks is None:
        return np.arange(counts.prod())
    places = np.array([_coordinates(number, grid) for number in blocks], np.intp).reshape(-1, 3) // cluster
    return np.unique(places @ (1, counts[0], counts[0] * counts[1]))


def _error_for(
    finding: native.Finding, program: DecodedProgram, grid: Extents, block: Extents
) -> OnnxfuseError:
    kind = finding.kind.decode()
    if kind == "host-memory":
        return OnnxfuseError(f"the emulator ran out of memory in kernel {program.name}")
    thread = (
        finding.thread if block[1:] == (1, 1) else f"{finding.thread} {_coordinates(finding.thread, block)}"
    )
    return SanitizerError(
        kind,
        f"kernel {program.name}, block {_coordinates(finding.block, grid)}, thread {thread}, "
        f"at {quoted(program.statements[finding.instruction])}: {finding.detail.decode(errors='replace')}",
    )
