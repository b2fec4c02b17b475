"""Resolve operands and append the core's instructions to a basic block."""

import re
from collections.abc import Sequence

from onnxfuse._emulator.errors import UnsupportedPtxError
from onnxfuse._emulator.native import CORE, Guard, pack_instruction
from onnxfuse._emulator.ptx.layout import BasicBlock
from onnxfuse._emulator.ptx.parser import TYPE_BITS, integer, literal_bits
from onnxfuse._emulator.ptx.storage import (
    ALL_LANES,
    LANES,
    SPECIAL_REGISTERS,
    PlacedVariable,
    Register,
    Scope,
)

GENERIC_BASES = {
    "shared": CORE.WINDOW_OF_SHARED << CORE.WINDOW_SHIFT,
    "local": CORE.WINDOW_OF_LOCAL << CORE.WINDOW_SHIFT,
    "param": CORE.WINDOW_OF_PARAM << CORE.WINDOW_SHIFT,
    "global": 0,
    "const": 0,
}

_TIMERS = {
    "%globaltimer": 0,
    "%globaltimer_lo": 0,
    "%globaltimer_hi": LANES,
    "%clock64": 0,
    "%clock": 0,
    "%clock_hi": LANES,
}
_ADDRESS = re.compile(r"\[([^+\-\]]+)(?:\+?(-?\w+))?\]")


class Assembler:
    """The context for decoding one statement. Every operand resolves to an offset in the registers."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.storage = scope.storage
        self.block = BasicBlock()
        self.always: Guard = (self.storage.constant(ALL_LANES), 0)
        self._scratch: dict[int, list[int]] = {1: [], 64: []}
        self.begin("", self.always)

    def begin(self, statement: str, guard: Guard) -> None:
        self.statement = statement
        self.guard = guard
        self.counted = True
        self._scratch_used = {1: 0, 64: 0}

    def emit(
        self,
        handler: str | None,
        *operands: int,
        flow: int = 0,
        mode: int = 0,
        size: int = 0,
        immediate: int = 0,
        inner: str | None = None,
    ) -> None:
        self.block.code.append(
            pack_instruction(handler, operands, self.guard, self.counted, flow, mode, size, immediate, inner)
        )
        self.block.statements.append(self.statement)
        self.counted = False

    def emit_for_members(self, handler: str, operands: Sequence[int], members: str, mode: int = 0) -> None:
        """Emit an instruction that first waits for the lanes in a member mask."""
        padding = [0] * (CORE.MEMBERS - len(operands))
        self.emit(
            handler, *operands, *padding, self.source(members, "b32"), flow=CORE.FLOW_MEMBERS, mode=mode
        )

    def scratch(self, type_name: str = "b64") -> int:
        """A register that is free until the next statement."""
        bits = 1 if type_name == "pred" else 64
        pool, used = self._scratch[bits], self._scratch_used[bits]
        if used == len(pool):
            pool.append(self.storage.register(bits))
        self._scratch_used[bits] += 1
        return pool[used]

    def source(self, text: str, type_name: str) -> int:
        bits = TYPE_BITS[type_name]
        if text[:1].isdigit() and bits > 1:
            return self.storage.constant(literal_bits(text, type_name), bits)
        found = self.scope.find(text)
        if isinstance(found, Register):
            return _checked(found, text, type_name)
        if bits == 1:
            if text[0] != "!":
                return self.storage.constant(ALL_LANES if integer(text) else 0)
            negated = self.scratch("pred")
            self.emit("not_pred", negated, self.source(text[1:], "pred"))
            return negated
        if text in SPECIAL_REGISTERS and bits < 64:
            return SPECIAL_REGISTERS[text]
        if text in _TIMERS:
            self.emit("read_timer", time := self.scratch())
            return time + _TIMERS[text]
        name, _, offset = text.partition("+")
        if isinstance(variable := self.scope.find(name), PlacedVariable):
            if variable.space == "param" and variable.size != CORE.TENSOR_MAP_BYTES:
                raise UnsupportedPtxError(
                    "the address of a kernel parameter is emulated only for a tensor map"
                )
            return self.storage.constant((variable.address + integer(offset or "0")) % (1 << bits), bits)
        return self.storage.constant(literal_bits(text, type_name), bits)

    def destination(self, text: str, type_name: str) -> int:
        found = self.scope.find(text)
        if isinstance(found, Register):
            return _checked(found, text, type_name)
        if text == "_":
            return self.scratch(type_name)
        raise UnsupportedPtxError(f"{text} is not a register")

    def extend(self, text: str, type_name: str) -> None:
        """Fill the high half of a 64-bit register that ld or cvt has given a narrower value."""
        found = self.scope.find(text)
        if isinstance(found, Register) and found.bits == 64 and TYPE_BITS[type_name] < 64:
            if type_name[0] == "s":
                self.emit("shr_s32", found.offset + LANES, found.offset, self.storage.constant(31))
            else:
                self.emit("mov_b32", found.offset + LANES, self.storage.constant(0))

    def split_address(self, text: str) -> tuple[str, int]:
        match = _ADDRESS.fullmatch(text)
        if match is None:
            raise UnsupportedPtxError(f"{text} is not an address")
        return match[1], integer(match[2] or "0")

    def address(self, text: str, space: str) -> tuple[int, int]:
        """The base operand and the offset of `[base+offset]`."""
        base, offset = self.split_address(text)
        space = "shared" if space == "cluster" else space
        variable = self.scope.find(base)
        if isinstance(variable, PlacedVariable) and variable.space != space:
            if space != "generic" or variable.space not in GENERIC_BASES:
                raise UnsupportedPtxError(f"{base} is not in .{space} memory")
            offset += GENERIC_BASES[variable.space]
        return self.source(base, "b32" if space in ("shared", "local") else "b64"), offset

    def summed_address(self, text: str, space: str) -> int:
        """An operand that holds `[base+offset]`."""
        base, offset = self.address(text, space)
        if offset == 0:
            return base
        bits = 64 if space in ("global", "generic") else 32
        self.emit(
            f"add_b{bits}", total := self.scratch(), base, self.storage.constant(offset % (1 << bits), bits)
        )
        return total

    def note_store(self, space: str, size: int) -> None:
        if space in ("global", "generic"):
            self.storage.narrowest_global_store = min(self.storage.narrowest_global_store, size)
        if space in ("shared", "cluster", "generic"):
            self.storage.narrowest_shared_store = min(self.storage.narrowest_shared_store, size)


def _checked(register: Register, text: str, type_name: str) -> int:
    bits = TYPE_BITS[type_name]
    if register.bits < bits or (bits == 1) != (register.bits == 1):
        raise UnsupportedPtxError(f"{text} cannot hold a .{type_name}")
    return register.offset
