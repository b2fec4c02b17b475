"""What the tables of opcodes are built from."""

from collections.abc import Callable

from onnxfuse._emulator.errors import UnsupportedPtxError
from onnxfuse._emulator.native import CORE
from onnxfuse._emulator.ptx.assembler import Assembler

INTEGERS = ("u16", "s16", "u32", "s32", "u64", "s64")
BITS = ("b16", "b32", "b64")
FLOATS = ("f32", "f64")
SHARED = ("shared", "shared::cta")
ROUNDINGS = ("rn", "rz", "rm", "rp")


class Mnemonic:
    """An opcode with the modifiers that the decoder has not yet consumed."""

    def __init__(self, opcode: str) -> None:
        self.name, *self.modifiers = opcode.split(".")

    def take(self, *choices: str) -> str | None:
        for modifier in self.modifiers:
            if modifier in choices:
                self.modifiers.remove(modifier)
                return modifier
        return None

    def need(self, *choices: str) -> str:
        if modifier := self.take(*choices):
            return modifier
        raise UnsupportedPtxError(f"{self.name} is emulated only with .{', .'.join(choices)}")


# An opcode's entry parses a mnemonic once, and returns the emitter for each statement that has it.
Emitter = Callable[[Assembler, list[str]], None]
Opcode = Callable[[Mnemonic], Emitter]


def enumerator(prefix: str, modifier: str) -> int:
    value: int = getattr(CORE, f"{prefix}_{modifier.upper()}")
    return value


def expect(operands: list[str], *counts: int) -> list[str]:
    if len(operands) not in counts:
        raise UnsupportedPtxError(f"expected {' or '.join(map(str, counts))} operands, not {len(operands)}")
    return operands


def emit_modified(assembler: Assembler, handler: str, modifiers: int, *operands: int, mode: int = 0) -> None:
    """Emit `handler`, wrapped if it needs directed rounding, .ftz or .sat."""
    if modifiers:
        assembler.emit("with_modifiers", *operands, mode=mode, inner=handler, immediate=modifiers)
    else:
        assembler.emit(handler, *operands, mode=mode)


def lanewise(handler: str, result: str, *sources: str, mode: int = 0, modifiers: int = 0) -> Emitter:
    """An instruction that is one handler, with a result and sources of the given types."""

    def emit(assembler: Assembler, operands: list[str]) -> None:
        expect(operands, 1 + len(sources))
        offsets = map(assembler.source, operands[1:], sources)
        emit_modified(
            assembler, handler, modifiers, assembler.destination(operands[0], result), *offsets, mode=mode
        )

    return emit


def without_operands(handler: str | None, flow: int = 0) -> Emitter:
    def emit(assembler: Assembler, operands: list[str]) -> None:
        expect(operands, 0)
        assembler.emit(handler, flow=flow)

    return emit
