"""What each GPU architecture allows a launch."""

import math
import re

from onnxfuse._emulator.ptx.decoder import DecodedProgram
from onnxfuse._emulator.ptx.storage import STATIC_SHARED_LIMIT

Extents = tuple[int, int, int]

SHARED_KIB_PER_BLOCK = {
    "sm_75": 64,
    "sm_80": 163,
    "sm_86": 99,
    "sm_87": 163,
    "sm_89": 99,
    "sm_90": 227,
    "sm_100": 227,
    "sm_103": 227,
    "sm_120": 99,
    "sm_121": 99,
}
_LARGEST_GRID = (2**31 - 1, 65535, 65535)
_LARGEST_BLOCK = (1024, 1024, 64)
_MOST_THREADS = 1024
_MOST_LOCAL_BYTES = 512 * 1024
_WGMMA = re.compile(r"\bwgmma\.")
_FP8, _FIRST_WITH_FP8 = re.compile(r"\.e(4m3|5m2)"), 89


def kernel_refusal(program: DecodedProgram, arch: str) -> str | None:
    """Why `arch` cannot load this kernel, if it cannot."""
    target = re.fullmatch(r"sm_(\d+)([af]?)", program.target)
    own = int(arch.removeprefix("sm_"))
    if not target or int(target[1]) > own or (target[2] == "a" and int(target[1]) != own):
        return f"it targets {program.target or 'nothing'}, which {arch} cannot run"
    if int(target[1]) < _FIRST_WITH_FP8 and any(map(_FP8.search, program.statements)):
        return f"it targets {program.target}, but fp8 instructions need sm_{_FIRST_WITH_FP8}"
    if program.target != "sm_90a" and any(map(_WGMMA.search, program.statements)):
        return f"it targets {program.target}, but wgmma needs sm_90a"
    if program.storage.static_shared_bytes > STATIC_SHARED_LIMIT:
        return f"{program.storage.static_shared_bytes} bytes of static shared memory exceed 48 KiB"
    if program.storage.local_bytes > _MOST_LOCAL_BYTES:
        return f"{program.storage.local_bytes} bytes of local memory exceed {_MOST_LOCAL_BYTES}"
    return None


def launch_refusal(
    program: DecodedProgram, arch: str, grid: Extents, block: Extents, shared_bytes: int
) -> str | None:
    """Why `arch` cannot make this launch, if it cannot."""
    for name, extents, limits in (("grid", grid, _LARGEST_GRID), ("block", block, _LARGEST_BLOCK)):
        if not all(1 <= extent <= limit for extent, limit in zip(extents, limits, strict=True)):
            return f"the {name} {extents} is not between (1, 1, 1) and {limits}"
    most_threads = min(_MOST_THREADS, math.prod(program.attributes.get("maxntid", [_MOST_THREADS])))
    if math.prod(block) > most_threads:
        return f"the block {block} has more than {most_threads} threads"
    required = (*program.attributes.get("reqntid", block), 1, 1)[:3]
    if block != required:
        return f"the block is {block}, but the kernel requires {required}"
    room = 1024 * SHARED_KIB_PER_BLOCK[arch] - program.storage.static_shared_bytes
    if not 0 <= shared_bytes <= room:
        return f"{shared_bytes} bytes of dynamic shared memory do not fit the {room} that {arch} has left"
    return None
