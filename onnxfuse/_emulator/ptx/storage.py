"""Allocate registers, constants and variables."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from onnxfuse._emulator.errors import UnsupportedPtxError
from onnxfuse._emulator.native import CORE
from onnxfuse._emulator.ptx.parser import TYPE_BITS, Declaration

LANES: int = CORE.LANES
ALL_LANES = 0xFFFFFFFF

# Dynamic shared memory is placed after the most that static variables may take, so that its address is
# known before they all are.
STATIC_SHARED_LIMIT = 48 * 1024

# No address is lower, so a negative offset never borrows from the address range's number.
LOWEST_ADDRESS = 1 << 40


def range_address(number: int, address: int) -> int:
    return (number + 1) << CORE.WINDOW_SHIFT | address


def align(position: int, alignment: int) -> int:
    return -(-position // alignment) * alignment


@dataclass(slots=True)
class Register:
    offset: int
    bits: int


class PlacedVariable(NamedTuple):
    space: str
    address: int
    size: int


class SharedRange(NamedTuple):
    name: str
    start: int
    size: int | None  # None for dynamic shared memory, whose size comes with the launch.


_SPECIAL_PLANES = {
    **{
        f"%{name}.{axis}": getattr(CORE, f"PLANE_{name.upper()}") + number
        for name in (
            "tid",
            "ntid",
            "ctaid",
            "nctaid",
            "cluster_ctaid",
            "cluster_nctaid",
            "clusterid",
            "nclusterid",
        )
        for number, axis in enumerate("xyz")
    },
    "%cluster_ctarank": CORE.PLANE_CLUSTER_CTARANK,
    "%cluster_nctarank": CORE.PLANE_CLUSTER_NCTARANK,
    "%laneid": CORE.PLANE_LANEID,
    "%warpid": CORE.PLANE_WARPID,
    "%dynamic_smem_size": CORE.PLANE_DYNAMIC_SHARED_BYTES,
}
SPECIAL_REGISTERS = {name: plane * LANES for name, plane in _SPECIAL_PLANES.items()}


@dataclass
class KernelStorage:
    """The registers and memory that one kernel and the functions it calls need."""

    register_words: int = CORE.PLANE_FIRST_FREE * LANES
    constants: dict[tuple[int, int], int] = field(default_factory=dict)
    local_bytes: int = 0
    static_shared_bytes: int = 0
    shared: list[SharedRange] = field(default_factory=list)
    module_variables: list[Declaration] = field(default_factory=list)
    narrowest_global_store: int = 16
    narrowest_shared_store: int = 16
    _next_predicate: int = 0

    def register(self, bits: int) -> int:
        if bits == 1:
            if self._next_predicate % LANES == 0:
                self._next_predicate = self.register(32)
            self._next_predicate += 1
            return self._next_predicate - 1
        offset = self.register_words
        self.register_words += 2 * LANES if bits == 64 else LANES
        return offset

    def constant(self, value: int, bits: int = 32) -> int:
        key = (value, 64 if bits == 64 else 32)
        if key not in self.constants:
            self.constants[key] = self.register(key[1])
        return self.constants[key]

    def constant_planes(self) -> list[tuple[int, int]]:
        return [
            (offset + plane * LANES, value >> 32 * plane & 0xFFFFFFFF)
            for (value, bits), offset in self.constants.items()
            for plane in range(bits // 32)
        ]

    def place(self, declaration: Declaration) -> PlacedVariable:
        """Find room for a variable. The parameters of a called function live in local memory."""
        if declaration.space in ("local", "param"):
            start = align(self.local_bytes, max(declaration.alignment, 8))
            self.local_bytes = align(start + declaration.size, 8)
            return PlacedVariable("local", start, declaration.size)
        if declaration.space == "shared":
            return PlacedVariable("shared", self._place_shared(declaration), declaration.size)
        if declaration.is_extern:
            raise UnsupportedPtxError(f"{declaration.name} is defined in another module")
        self.module_variables.append(declaration)
        address = range_address(len(self.module_variables) - 1, LOWEST_ADDRESS)
        return PlacedVariable(declaration.space, address, declaration.size)

    def _place_shared(self, declaration: Declaration) -> int:
        if declaration.is_extern:
            placed = SharedRange("dynamic shared memory", STATIC_SHARED_LIMIT, None)
        else:
            start = align(self.static_shared_bytes, declaration.alignment)
            self.static_shared_bytes = start + declaration.size
            placed = SharedRange(f"shared variable {declaration.name}", start, declaration.size)
        self.shared.append(placed)
        if len(self.shared) >= 1 << 31 - CORE.SHARED_TAG_SHIFT:
            raise UnsupportedPtxError("the kernel has too many shared variables")
        return len(self.shared) << CORE.SHARED_TAG_SHIFT | placed.start


class Scope:
    """The names declared between one pair of braces. Only those that are used are allocated."""

    def __init__(self, storage: KernelStorage, parent: "Scope | None" = None) -> None:
        self.storage = storage
        self.parent = parent
        self.placed: dict[str, Register | PlacedVariable] = {}
        self._registers: dict[str, int] = {}
        self._numbered: dict[str, tuple[int, int]] = {}
        self._variables: dict[str, Declaration] = {}

    def declare_registers(self, text: str) -> None:
        match = re.fullmatch(r"\.reg\s*\.(\w+)\s+([^.]+)", text)
        if match is None or match[1] not in TYPE_BITS:
            raise UnsupportedPtxError("this kind of register is not emulated")
        for name in "".join(match[2].split()).split(","):
            if numbered := re.fullmatch(r"(.+)<(\d+)>", name):
                self._numbered[numbered[1]] = (TYPE_BITS[match[1]], int(numbered[2]))
            else:
                self._registers[name] = TYPE_BITS[match[1]]

    def declare_variable(self, declaration: Declaration) -> None:
        self._variables[declaration.name] = declaration

    def find(self, name: str) -> Register | PlacedVariable | None:
        if found := self.placed.get(name):
            return found
        prefix = name.rstrip("0123456789")
        bits, count = self._numbered.get(prefix, (0, 0))
        if not (count and prefix != name and int(name[len(prefix) :]) < count):
            bits = self._registers.get(name, 0)
        if bits:
            found = Register(self.storage.register(bits), bits)
        elif name in self._variables:
            found = self.storage.place(self._variables[name])
        else:
            return self.parent.find(name) if self.parent else None
        self.placed[name] = found
        return found
