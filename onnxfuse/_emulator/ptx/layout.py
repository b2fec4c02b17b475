"""Order basic blocks so that divergent lanes reconverge.

The core runs first whichever lanes are earliest in the code. That reconverges them if every edge points
forward, every loop is contiguous, and each loop jumps back from its very end only. Compilers promise none
of this: they move cold blocks past the return.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from onnxfuse._emulator.native import CORE, Guard, pack_instruction


@dataclass(frozen=True)
class Branch:
    guard: Guard
    counted: bool
    statement: str


@dataclass(eq=False)
class BasicBlock:
    """Runs `code`, then goes to `target` in the lanes where `branch` is taken, and else to `follower`."""

    code: list[bytes] = field(default_factory=list)
    statements: list[str] = field(default_factory=list)
    branch: Branch | None = None
    target: "BasicBlock | None" = None
    follower: "BasicBlock | None" = None

    def successors(self) -> list["BasicBlock"]:
        return [block for block in (self.target, self.follower) if block]


def copy_blocks(blocks: list[BasicBlock]) -> list[BasicBlock]:
    copies = {block: BasicBlock(block.code, block.statements, block.branch) for block in blocks}
    for block, copy in copies.items():
        copy.target = block.target and copies[block.target]
        copy.follower = block.follower and copies[block.follower]
    return list(copies.values())


def lay_out(blocks: list[BasicBlock], always: Guard) -> tuple[bytes, list[str]]:
    """The code reachable from the first block, and the PTX statement behind each of its instructions."""
    order = list(_arrange(blocks[0], set(blocks)))
    jumps: dict[BasicBlock, list[tuple[Branch, BasicBlock]]] = {}
    positions = {}
    position = 0
    for block, following in zip(order, [*order[1:], None], strict=True):
        jumps[block] = [(block.branch, block.target)] if block.branch and block.target else []
        if block.follower and block.follower is not following:
            jumps[block].append(
                (Branch(always, False, block.branch.statement if block.branch else "bra"), block.follower)
            )
        positions[block] = position
        position += len(block.code) + len(jumps[block])

    code: list[bytes] = []
    statements: list[str] = []
    for block in order:
        code += block.code
        statements += block.statements
        for branch, target in jumps[block]:
            code.append(
                pack_instruction(
                    None, (), branch.guard, branch.counted, CORE.FLOW_BRANCH, immediate=positions[target]
                )
            )
            statements.append(branch.statement)
    return b"".join(code), statements


def _arrange(first: BasicBlock, members: set[BasicBlock]) -> Iterator[BasicBlock]:
    for component in _components(first, members):
        head = component[0]
        if len(component) == 1 and head not in head.successors():
            yield head
            continue
        latch = BasicBlock(follower=head)
        for block in component:
            if block.target is head:
                # The latch holds the back edge, so an endless loop is reported there.
                block.target, latch.branch = latch, block.branch
            if block.follower is head:
                block.follower = latch
        yield from _arrange(head, set(component))
        yield latch


def _components(first: BasicBlock, members: set[BasicBlock]) -> list[list[BasicBlock]]:
    """Strongly connected components in topological order, each led by the block that enters it."""
    depth = {first: 0}  # In `unassigned`; a block leaves `members` once it has a component.
    unassigned = [first]
    roots = [0]
    components = []
    path = [(first, iter(first.successors()))]
    while path:
        block, successors = path[-1]
        for successor in successors:
            if successor not in members:
                continue
            if successor not in depth:
                depth[successor] = len(unassigned)
                roots.append(len(unassigned))
                unassigned.append(successor)
                path.append((successor, iter(successor.successors())))
                break
            while roots[-1] > depth[successor]:
                roots.pop()
        else:
            path.pop()
            if roots[-1] == depth[block]:
                components.append(unassigned[roots.pop() :])
                del unassigned[depth[block] :]
                members.difference_update(components[-1])
    return components[::-1]
