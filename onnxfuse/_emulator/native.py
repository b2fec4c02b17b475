"""Build and load the C core, and mirror the structures of core/interface.h."""

import ctypes
import functools
import re
import struct
from collections.abc import Sequence
from ctypes import c_char, c_char_p, c_uint32, c_uint64, c_void_p
from importlib import resources
from types import SimpleNamespace

from onnxfuse._emulator.errors import UnsupportedPtxError
from onnxfuse._toolchain import INTERRUPTS_HEADER, load_shared_library

_SOURCES = resources.files(__package__) / "core"
_FLAGS = (
    "-ftree-vectorize",
    "-fwrapv",  # PTX integers wrap.
    "-fno-strict-aliasing",  # Registers and memory have no type.
    "-fno-trapping-math",  # Lets both sides of a choice be computed, and so vectorized.
)

# The enumerators of interface.h, so that each is defined once.
CORE = SimpleNamespace(
    **{
        name: int(value, 0)
        for name, value in re.findall(
            r"\b([A-Z]\w+) = (\d\w*)", (_SOURCES / "interface.h").read_text("utf-8")
        )
    }
)

_INSTRUCTION = struct.Struct(f"=QQqIIIBBH{CORE.OPERANDS}I")
_NO_OPERANDS = (0,) * CORE.OPERANDS

# The offset of a predicate, and a mask that inverts it or not.
Guard = tuple[int, int]


class Shadow(ctypes.Structure):
    _fields_ = (
        ("writer", c_void_p),
        ("first_reader", c_void_p),
        ("last_reader", c_void_p),
        ("was_read", c_uint64),
    )


class Window(ctypes.Structure):
    _fields_ = (
        ("base", c_uint64),
        ("size", c_uint64),
        ("data", c_void_p),
        ("written", c_void_p),
        ("first_bit", c_uint64),
        ("shadow", ctypes.POINTER(Shadow)),
        ("shadow_offset", c_uint64),
        ("writable", c_uint32),
        ("constant", c_uint32),
        ("name", c_char_p),
        ("sectors", c_uint64),
    )


class SharedVariable(ctypes.Structure):
    _fields_ = (("start", c_uint32), ("size", c_uint32), ("name", c_char_p))


class Finding(ctypes.Structure):
    _fields_ = (
        ("kind", c_char_p),
        ("instruction", c_uint32),
        ("block", c_uint32),
        ("thread", c_uint32),
        ("detail", c_char * 256),
    )


class Launch(ctypes.Structure):
    _fields_ = (
        ("code", c_void_p),
        ("constants", c_void_p),
        ("parameters", c_char_p),
        ("windows", ctypes.POINTER(Window)),
        ("shared_variables", ctypes.POINTER(SharedVariable)),
        ("cluster_order", c_void_p),
        ("profile", c_void_p),
        ("instruction_limit", c_uint64),
        ("constant_count", c_uint32),
        ("window_count", c_uint32),
        ("shared_variable_count", c_uint32),
        ("cluster_count", c_uint32),
        ("grid", c_uint32 * 3),
        ("block", c_uint32 * 3),
        ("cluster", c_uint32 * 3),
        ("register_words", c_uint32),
        ("local_bytes", c_uint32),
        ("shared_bytes", c_uint32),
        ("dynamic_shared_bytes", c_uint32),
        ("global_granule_shift", c_uint32),
        ("shared_granule_shift", c_uint32),
        ("checks", c_uint32),
        ("dependent", c_uint32),
        ("parameter_bytes", c_uint32),
        ("entry_registers", c_uint32),
        ("counters", c_uint64 * 5),
        ("finding", Finding),
    )


@functools.cache
def library() -> ctypes.CDLL:
    sources = {
        file.name: file.read_text("utf-8") for file in _SOURCES.iterdir() if file.name.endswith((".c", ".h"))
    }
    return load_shared_library(sources | INTERRUPTS_HEADER, _FLAGS)


@functools.cache
def has_handler(name: str) -> bool:
    return hasattr(library(), f"op_{name}")


@functools.cache
def _handler(name: str | None) -> int:
    if name is None:
        return 0
    if not has_handler(name):
        raise UnsupportedPtxError("this form of the instruction is not emulated")
    return ctypes.cast(getattr(library(), f"op_{name}"), c_void_p).value or 0


def loops_in(code: bytes) -> list[range]:
    """The instructions of each outermost loop. The layout keeps them together, with the jump back last."""
    loops: list[range] = []
    for place, (_, _, target, _, _, _, flow, *_) in enumerate(_INSTRUCTION.iter_unpack(code)):
        if flow == CORE.FLOW_BRANCH and target <= place:
            loops = [*(loop for loop in loops if loop.start < target), range(target, place + 1)]
    return loops


def pack_instruction(
    handler: str | None,
    operands: Sequence[int],
    guard: Guard,
    counted: bool,
    flow: int = 0,
    mode: int = 0,
    size: int = 0,
    immediate: int = 0,
    inner: str | None = None,
) -> bytes:
    padding = _NO_OPERANDS[len(operands) :]
    return _INSTRUCTION.pack(
        _handler(handler), _handler(inner), immediate, *guard, mode, flow, counted, size, *operands, *padding
    )
