"""Every PTX instruction that the emulator knows, apart from control flow, as a table of opcodes."""

import functools

from onnxfuse._emulator.errors import UnsupportedError
from onnxfuse._emulator.ptx.instructions import accesses, arithmetic, collectives, conversions, hopper
from onnxfuse._emulator.ptx.instructions.forms import Emitter, Spelling, expect

__all__ = ["emitter_for", "expect"]

_OPCODES = arithmetic.OPCODES | conversions.OPCODES | accesses.OPCODES | collectives.OPCODES | hopper.OPCODES


@functools.cache
def emitter_for(opcode: str) -> Emitter:
    """How to decode one spelling, such as "add.rn.f32". Its every modifier must be accounted for."""
    spelling = Spelling(opcode)
    if spelling.name not in _OPCODES:
        raise UnsupportedError(f"the opcode {spelling.name} is not emulated")
    emitter = _OPCODES[spelling.name](spelling)
    if spelling.modifiers:
        raise UnsupportedError(f"the modifier .{spelling.modifiers[0]} is not emulated here")
    return emitter
