"""The emulated GPU, as its users see it."""

import ctypes
import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxfuse._emulator import native
from onnxfuse._emulator.decoder import Program, decode
from onnxfuse._emulator.errors import SanitizerError, quoted
from onnxfuse._emulator.memory import Allocation, Memory
from onnxfuse._emulator.parser import Declaration
from onnxfuse._emulator.storage import LOWEST_ADDRESS, STATIC_SHARED_LIMIT, window_address
from onnxfuse._emulator.targets import SHARED_KIB_PER_BLOCK, Extents, kernel_refusal, launch_refusal
from onnxfuse._emulator.windows import Tensor, Windows
from onnxfuse._errors import InputError, OnnxfuseError

# As many as the serial number in a stamp can tell apart: see core/ordering.h.
_MOST_BLOCKS = 2**26 - 1

_NO_MEMORY = Allocation(LOWEST_ADDRESS, np.zeros(0, np.uint8), None)


@dataclass(frozen=True)
class Pointer:
    """A pointer argument, and the bytes that the kernel may reach through it. Address 0 is null."""

    address: int
    nbytes: int
    writable: bool = True


@dataclass(frozen=True)
class Counters:
    """What launches did. These are counts of PTX, not timings."""

    warp_instructions: int = 0
    tensor_core_instructions: int = 0
    load_sectors: int = 0
    store_sectors: int = 0
    bank_conflicts: int = 0

    @property
    def global_sectors(self) -> int:
        return self.load_sectors + self.store_sectors

    def __add__(self, other: "Counters") -> "Counters":
        return Counters(*(own + its for own, its in zip(astuple(self), astuple(other), strict=True)))


class Kernel:
    """A decoded kernel, with its module's variables, which keep their values from launch to launch."""

    def __init__(self, program: Program) -> None:
        self.name = program.name
        self.program = program
        self.code = np.frombuffer(program.code, np.uint64).copy()  # The copy is aligned.
        self.constants = np.array(program.storage.constant_planes(), np.uint32)
        self.variables = [_module_variable(each) for each in program.storage.module_variables]


def _module_variable(declaration: Declaration) -> Tensor:
    data = np.frombuffer(bytearray(declaration.initial.ljust(declaration.size, b"\0")), np.uint8)
    allocation = Allocation(LOWEST_ADDRESS, data, None)
    return Tensor(f"variable {declaration.name}", allocation, 0, data.size, declaration.space == "global")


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
        self._memory = Memory(tracks_writes=checks)
        self._core = native.library()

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

    def forget(self, address: int, nbytes: int) -> None:
        """Count these bytes as never written again."""
        allocation, offset = self._find(address, nbytes, "forgetting")
        allocation.mark(offset, nbytes, written=False)

    def load(self, ptx: str, name: str | None = None) -> Kernel:
        """Decode the kernel called `name`, or the only one."""
        program = decode(ptx, name)
        if refusal := kernel_refusal(program, self.arch):
            raise SanitizerError("launch-limit", f"kernel {program.name}: {refusal}")
        return Kernel(program)

    def launch(
        self,
        kernel: Kernel,
        grid: Sequence[int],
        block: Sequence[int],
        arguments: Sequence[Pointer | np.generic],
        shared_bytes: int = 0,
    ) -> Counters:
        """Run a kernel to its end, with `shared_bytes` of dynamic shared memory."""
        grid, block = _extents(grid), _extents(block)
        program, storage = kernel.program, kernel.program.storage
        if refusal := launch_refusal(program, self.arch, grid, block, shared_bytes):
            raise SanitizerError("launch-limit", f"kernel {kernel.name}: {refusal}")
        if math.prod(grid) > _MOST_BLOCKS:
            raise SanitizerError(
                "unsupported", f"kernel {kernel.name}: at most {_MOST_BLOCKS} blocks are emulated"
            )
        parameters, tensors = self._bind(kernel, arguments)
        windows = Windows(tensors, storage.narrowest_global_store if self.checks else None)
        shared = [
            native.SharedVariable(start, shared_bytes if size is None else size, name.encode())
            for name, start, size in storage.shared
        ]
        order = self._random.permutation(math.prod(grid)).astype(np.uint32)
        launch = native.Launch(
            code=kernel.code.ctypes.data,
            constants=kernel.constants.ctypes.data,
            constant_count=len(kernel.constants),
            parameters=parameters,
            windows=windows.table,
            window_count=len(tensors),
            shared_variables=(native.SharedVariable * len(shared))(*shared),
            shared_variable_count=len(shared),
            block_order=order.ctypes.data,
            block_count=len(order),
            instruction_limit=self.instruction_limit,
            grid=grid,
            block=block,
            register_words=storage.register_words,
            local_bytes=storage.local_bytes,
            shared_bytes=STATIC_SHARED_LIMIT + shared_bytes if shared_bytes else storage.static_shared_bytes,
            dynamic_shared_bytes=shared_bytes,
            global_granule_shift=storage.narrowest_global_store.bit_length() - 1,
            shared_granule_shift=storage.narrowest_shared_store.bit_length() - 1,
            checks=self.checks,
        )
        self._core.run_launch(ctypes.byref(launch))
        if launch.finding.kind:
            raise _error_for(launch.finding, program, grid, block)
        return Counters(*launch.counters)

    def _find(self, address: int, nbytes: int, purpose: str) -> tuple[Allocation, int]:
        """An empty range touches nothing, so it may be anywhere."""
        return self._memory.find(address, nbytes, purpose) if nbytes else (_NO_MEMORY, 0)

    def _for_writing(self, address: int, nbytes: int) -> NDArray[np.uint8]:
        allocation, offset = self._find(address, nbytes, "the host's write")
        allocation.mark(offset, nbytes, written=True)
        return allocation.data[offset : offset + nbytes]

    def _bind(self, kernel: Kernel, arguments: Sequence[Pointer | np.generic]) -> tuple[bytes, list[Tensor]]:
        """The bytes of the kernel's parameters, and the tensors that it can reach, in window order."""
        parameters = kernel.program.parameters
        if len(arguments) != len(parameters):
            raise SanitizerError(
                "arguments", f"kernel {kernel.name} takes {len(parameters)} arguments, not {len(arguments)}"
            )
        packed = b""
        tensors = list(kernel.variables)
        for number, (argument, parameter) in enumerate(zip(arguments, parameters, strict=True)):
            which = f"kernel {kernel.name}, argument {number}"
            if isinstance(argument, np.generic):
                value = argument.tobytes()
            elif not isinstance(argument, Pointer):
                raise SanitizerError(
                    "arguments", f"{which}: a {type(argument).__name__} is not a Pointer or a NumPy scalar"
                )
            elif argument.address == 0:
                value = bytes(8)
            else:
                allocation, offset = self._find(argument.address, argument.nbytes, which)
                tensors.append(
                    Tensor(f"argument {number}", allocation, offset, int(argument.nbytes), argument.writable)
                )
                value = window_address(len(tensors) - 1, tensors[-1].address).to_bytes(8, "little")
            if len(value) != parameter.size:
                raise SanitizerError(
                    "arguments", f"{which}: {len(value)} bytes given for a parameter of {parameter.size}"
                )
            packed = packed.ljust(parameter.address, b"\0") + value
        return packed, tensors


def _extents(given: Sequence[int]) -> Extents:
    if not 1 <= len(given) <= 3:
        raise SanitizerError(
            "launch-limit", f"a grid or a block has one to three extents, unlike {tuple(given)}"
        )
    x, y, z = (*map(int, given), 1, 1)[:3]
    return x, y, z


def _coordinates(index: int, extents: Extents) -> Extents:
    return index % extents[0], index // extents[0] % extents[1], index // extents[0] // extents[1]


def _error_for(finding: native.Finding, program: Program, grid: Extents, block: Extents) -> OnnxfuseError:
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
