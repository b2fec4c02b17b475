"""Counts a kernel's machine instructions for each unit of its work.

The work is that of the tensor cores or, for a memory-bound kernel, the bytes that it loads. Counting so
makes the figure independent of how far ptxas unrolled a loop. The disassembler is the one in Triton's wheel.
"""

import bisect
import importlib.metadata
import math
import re
import subprocess
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

_LOAD_BYTES = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16}


class Instruction(NamedTuple):
    address: int
    guard: str  # such as "P0" or "!P0", or empty
    opcode: str
    operands: str


class MainLoop(NamedTuple):
    body: list[Instruction]
    work: int  # of one warp's trip
    is_a_loop: bool

    @property
    def instructions(self) -> int:
        return len(self.body)


def _run_tool(name: str, *arguments: str | Path) -> str:
    tool = importlib.metadata.distribution("triton").locate_file(f"triton/backends/nvidia/bin/{name}")
    return subprocess.check_output([str(tool), *arguments], text=True)


def disassemble(cubin: Path) -> list[Instruction]:
    return parse(_run_tool("nvdisasm", "-c", "-raw", cubin))


def parse(listing: str) -> list[Instruction]:
    """Up to the last exit. The subroutines for rare operands come after it."""
    labels = {name: int(at, 16) for name, at in re.findall(r"(\.L_x_\d+):\s+/\*([0-9a-f]+)\*/", listing)}
    found = [
        Instruction(
            address=int(at, 16),
            guard=guard,
            opcode=opcode,
            operands=re.sub(r"`\((\S+)\)", lambda x: str(labels.get(x[1])), rest),
        )
        for at, guard, opcode, rest in re.findall(
            r"/\*([0-9a-f]{4,})\*/\s+(?:@(!?U?P\w+)\s+)?([\w.]+)\s*(.*?)\s*;", listing
        )
    ]
    last = max(place for place, x in enumerate(found) if x.opcode == "EXIT")
    return [x for x in found[: last + 1] if x.opcode != "NOP"]


def main_loop(code: list[Instruction], work_of: Callable[[str], int]) -> MainLoop:
    """Of the innermost loops that work, the one that does most in a trip. With none, the whole kernel.

    Where two do as much, such as attention's masked and unmasked loops, it is the shorter.
    """

    def work(body: list[Instruction]) -> int:
        return sum(work_of(x.opcode) for x in body)

    loops = [
        body
        for branch in code
        if (target := _target_of(branch)) < branch.address
        and work(body := [x for x in code if target <= x.address <= branch.address])
        and _is_back_edge(code, branch)
    ]
    innermost = [x for x in loops if not any(y[0] > x[0] and y[-1] < x[-1] for y in loops)]
    bodies = [_without_retries(x) for x in innermost]
    body = max(bodies, key=lambda x: (work(x), -len(x)), default=code)
    return MainLoop(body=body, work=work(body), is_a_loop=bool(bodies))


def _target_of(instruction: Instruction) -> float:
    """Infinity for anything but a direct branch."""
    last = instruction.operands.rpartition(" ")[2]
    return int(last) if instruction.opcode.startswith("BRA") and last.isdigit() else math.inf


def _is_back_edge(code: list[Instruction], branch: Instruction) -> bool:
    """Whether its target dominates it. A jump back from code that ptxas moved out of line is no loop."""
    addresses = [x.address for x in code]
    head, pending, reached = bisect.bisect_left(addresses, _target_of(branch)), [0], set()
    while pending:
        if (place := pending.pop()) in reached or place in (head, len(code)):
            continue
        reached.add(place)
        x = code[place]
        pending.append(bisect.bisect_left(addresses, _target_of(x)))
        is_conditional = x.guard or "," in x.operands
        if is_conditional or not x.opcode.startswith(("BRA", "EXIT", "BPT.TRAP")):
            pending.append(place + 1)
    return code.index(branch) not in reached


def _without_retries(body: list[Instruction]) -> list[Instruction]:
    """Leaves out what a successful mbarrier wait branches over. Any other conditional code stays."""
    kept, successes, resume = [], set(), 0.0
    for x in body:
        if x.address < resume:
            continue
        kept.append(x)
        if x.guard in successes and x.address < _target_of(x) <= body[-1].address:
            resume = _target_of(x)
        elif "TRYWAIT" in x.opcode:
            successes.add(x.operands.partition(",")[0])
        else:
            successes -= set(x.operands.split(", ")[:3])  # an instruction's results come first
    return kept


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
    text = _run_tool("cuobjdump", "-res-usage", cubin)
    registers, stack = re.findall(r"REG:(\d+) STACK:(\d+)", text)[0]
    return int(registers), int(stack)
