"""Every PTX instruction that the emulator knows, apart from control flow, as a table of opcodes."""

import functools

from onnxfuse._emulator.errors import UnsupportedPtxError
from onnxfuse._emulator.ptx.instructions import (
    accesses,
    arithmetic,
    collectives,
    conversions,
    hopper,
    mbarriers,
)
from onnxfuse._emulator.ptx.instructions.forms import Emitter, Mnemonic, expect

__all__ = ["emitter_for", "expect"]

_OPCODES = (
    arithmetic.OPCODES
    | conversions.OPCODES
    | accesses.OPCODES
    | collectives.OPCODES
    | hopper.OPCODES
    | mbarriers.OPCODES
)


@functools.cache
def emitter_for(opcode: str) -> Emitter:
    """The emitter for one mnemonic, such as "add.rn.f32". Every modifier must be accounted for."""
    mnemonic = Mnemonic(opcode)
    if mnemonic.name not in _OPCODES:
        raise UnsupportedPtxError(f"the opcode {mnemonic.name} is not emulated")
    emitter = _OPCODES[mnemonic.name](mnemonic)
    if mnemonic.modifiers:
        raise UnsupportedPtxError(f"the modifier .{mnemonic.modifiers[0]} is not emulated here")
    return emitter
