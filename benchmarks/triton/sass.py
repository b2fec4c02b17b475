"""Counts a kernel's machine instructions for each unit of its work.

The work is that of the tensor cores or, for a memory-bound kernel, the bytes that it loads. Counting so
makes the figure independent of how far ptxas unrolled a loop.
"""

import math
import re
import subprocess
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import triton

_TOOLS = Path(triton.__file__).parent / "backends" / "nvidia" / "bin"
_LOAD_BYTES = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16}


class Instruction(NamedTuple):
    address: int
    is_predicated: bool
    opcode: str
    operands: str


class MainLoop(NamedTuple):
    instructions: int
    work: int  # of one warp's trip
    is_a_loop: bool


def disassemble(cubin: Path) -> list[Instruction]:
    """Up to the last exit. The subroutines for rare operands come after it."""
    text = subprocess.run(
        [_TOOLS / "nvdisasm", "-c", "-raw", cubin], capture_output=True, text=True, check=True
    ).stdout
    labels = {name: int(at, 16) for name, at in re.findall(r"(\.L_x_\d+):\s+/\*([0-9a-f]+)\*/", text)}
    found = [
        Instruction(
            int(at, 16), bool(guard), opcode, re.sub(r"`\((\S+)\)", lambda x: str(labels.get(x[1])), rest)
        )
        for at, guard, opcode, rest in re.findall(
            r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+\s+)?([\w.]+)\s*(.*?)\s*;", text
        )
    ]
    last = max(place for place, x in enumerate(found) if x.opcode == "EXIT")
    return [x for x in found[: last + 1] if x.opcode != "NOP"]


def main_loop(code: list[Instruction], work_of: Callable[[str], int]) -> MainLoop:
    """The first loop of those that do the most work in a trip. With none, the whole kernel."""
    loops = [
        [x for x in code if target <= x.address <= branch.address]
        for branch in code
        if branch.opcode.startswith("BRA") and (target := _target_of(branch)) < branch.address
    ]

    def work(body: list[Instruction]) -> int:
        return sum(work_of(x.opcode) for x in body)

    # A jump back from code that was moved out of line spans the real loops.
    working = [x for x in loops if work(x)]
    innermost = [x for x in working if not any(y[0] > x[0] and y[-1] < x[-1] for y in working)]
    body = max(innermost, key=work, default=code)
    return MainLoop(len(body), work(body), body is not code)


def _target_of(branch: Instruction) -> float:
    last = branch.operands.split()[-1]
    return int(last) if last.isdigit() else math.inf


def multiply_adds(opcode: str) -> int:
    """A warp's share."""
    if found := re.match(r"[HIQ]MMA\.(16)(8)(\d+)", opcode):
        return math.prod(map(int, found.groups()))
    if found := re.match(r"[HIQ]GMMA\.(\d+)x(\d+)x(\d+)", opcode):
        return math.prod(map(int, found.groups())) // 4
    return 0


def loaded_bytes(opcode: str) -> int:
    """By one lane, from global memory. Loads of what other blocks left there are not the main loop's."""
    name, *modifiers = opcode.split(".")
    if name not in ("LDG", "LDGSTS") or "STRONG" in modifiers:
        return 0
    return next((_LOAD_BYTES[x] for x in modifiers if x in _LOAD_BYTES), 4)


def bytes_loaded_in(executions: Iterable[tuple[str, int]]) -> int:
    """Likewise, by the PTX that ran."""
    total = 0
    for statement, count in executions:
        if (
            found := re.search(r"ld\.global(\S*?)(?:\.v(\d))?\.[a-z](\d+)\s", statement)
        ) and ".cg" not in found[1]:
            total += count * int(found[2] or 1) * int(found[3]) // 8
        elif found := re.search(r"cp\.async\.c[ag]\S+ +\[.*?\], +\[.*?\], +(\w+)", statement):
            total += count * int(found[1], 0)
    return total


def resources(cubin: Path) -> tuple[int, int]:
    """Registers, and bytes of stack, which is where spills go."""
    text = subprocess.run(
        [_TOOLS / "cuobjdump", "-res-usage", cubin], capture_output=True, text=True, check=True
    ).stdout
    registers, stack = re.findall(r"REG:(\d+) STACK:(\d+)", text)[0]
    return int(registers), int(stack)
