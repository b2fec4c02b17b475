"""What each GPU architecture allows a launch."""

import math
import re

from onnxfuse._emulator.ptx.decoder import DecodedProgram
from onnxfuse._emulator.ptx.storage import LANES, STATIC_SHARED_LIMIT, align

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
_REGISTERS_PER_SM, _REGISTER_STEP, _MOST_REGISTERS = 64 * 1024, 8, 256
_SCHEDULERS = 4  # Each has its own part of the registers, and whole warps.
_LARGEST_CLUSTER, _FIRST_WITH_CLUSTERS = 8, 90
_WGMMA, _SETMAXNREG = re.compile(r"\bwgmma\."), re.compile(r"\bsetmaxnreg\.")
_FP8, _FIRST_WITH_FP8 = re.compile(r"\.e(4m3|5m2)"), 89


def _required(program: DecodedProgram, attribute: str, default: Extents) -> Extents:
    x, y, z = (*program.attributes.get(attribute, default), 1, 1)[:3]
    return x, y, z


def cluster_extents(program: DecodedProgram) -> Extents:
    return _required(program, "reqnctapercluster", (1, 1, 1))


def entry_registers(program: DecodedProgram) -> int | None:
    """The registers that ptxas gives each thread of a kernel with setmaxnreg, if its directives fix that."""
    attributes = program.attributes
    limits = list(attributes.get("maxnreg", ()))
    if "minnctapersm" in attributes and (block := attributes.get("reqntid") or attributes.get("maxntid")):
        threads = align(align(math.prod(block), LANES) * attributes["minnctapersm"][0], _SCHEDULERS * LANES)
        limits.append(_REGISTERS_PER_SM // threads // _REGISTER_STEP * _REGISTER_STEP)
    return min(align(min(limits), _REGISTER_STEP), _MOST_REGISTERS) if limits else None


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
    if any(map(_SETMAXNREG.search, program.statements)):
        if not target[2]:
            return f"it targets {program.target}, but setmaxnreg needs a target such as sm_90a"
        if entry_registers(program) is None:
            return "setmaxnreg needs .maxnreg, or .minnctapersm and a block size, to fix the count at entry"
    if "explicitcluster" in program.attributes and "reqnctapercluster" not in program.attributes:
        return "it must be launched in clusters, but does not give their size"
    most_blocks = _LARGEST_CLUSTER if int(target[1]) >= _FIRST_WITH_CLUSTERS else 1
    if not 1 <= math.prod(cluster := cluster_extents(program)) <= most_blocks:
        return f"the cluster {cluster} is not of 1 to {most_blocks} blocks"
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
    required = _required(program, "reqntid", block)
    if block != required:
        return f"the block is {block}, but the kernel requires {required}"
    cluster = cluster_extents(program)
    if any(extent % size for extent, size in zip(grid, cluster, strict=True)):
        return f"the grid {grid} is not a multiple of the cluster {cluster}"
    room = 1024 * SHARED_KIB_PER_BLOCK[arch] - program.storage.static_shared_bytes
    if not 0 <= shared_bytes <= room:
        return f"{shared_bytes} bytes of dynamic shared memory do not fit the {room} that {arch} has left"
    return None
