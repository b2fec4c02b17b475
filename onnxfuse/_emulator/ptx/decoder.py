"""Turn a PTX kernel into the core's instructions. Calls are inlined."""

import re
from dataclasses import dataclass

from onnxfuse._emulator.errors import SanitizerError, UnsupportedPtxError, quoted
from onnxfuse._emulator.native import CORE, Guard
from onnxfuse._emulator.ptx.assembler import Assembler
from onnxfuse._emulator.ptx.instructions import emitter_for, expect
from onnxfuse._emulator.ptx.layout import BasicBlock, Branch, copy_blocks, lay_out
from onnxfuse._emulator.ptx.parser import (
    Module,
    PtxFunction,
    elements,
    parse_declaration,
    parse_module,
    split_operands,
)
from onnxfuse._emulator.ptx.storage import ALL_LANES, KernelStorage, PlacedVariable, Scope, align

_INSTRUCTION = re.compile(r"(?:@(!?)\s*([\w$%]+)\s+)?([\w.:]*)(.*);", re.S)


@dataclass(frozen=True)
class DecodedProgram:
    name: str
    target: str
    attributes: dict[str, tuple[int, ...]]
    parameters: list[PlacedVariable]
    storage: KernelStorage
    code: bytes
    statements: list[str]  # One for each instruction of `code`.


@dataclass(frozen=True)
class _Callee:
    blocks: list[BasicBlock]  # The first is the entry, and the last the exit.
    results: list[PlacedVariable]
    parameters: list[PlacedVariable]


def decode(ptx: str, name: str | None = None) -> DecodedProgram:
    try:
        module = parse_module(ptx)
    except UnsupportedPtxError as error:
        raise SanitizerError("unsupported", str(error)) from None
    entry = _choose_entry(module, name)
    scope = Scope(KernelStorage())
    for declaration in module.variables:
        scope.declare_variable(declaration)
    decoder = _FunctionDecoder(module, scope, {})
    parameters: list[PlacedVariable] = []
    end = 0
    for declaration in entry.parameters:
        parameters.append(PlacedVariable("param", align(end, declaration.alignment), declaration.size))
        decoder.assembler.scope.placed[declaration.name] = parameters[-1]
        end = parameters[-1].address + declaration.size
    try:
        decoder.decode(entry)
    except SanitizerError as error:
        raise SanitizerError(error.kind, f"kernel {entry.name}, {error.detail}") from None
    decoder.assembler.emit(None, flow=CORE.FLOW_EXIT)
    code, statements = lay_out(decoder.blocks, decoder.assembler.always)
    return DecodedProgram(
        entry.name, module.target, entry.attributes, parameters, scope.storage, code, statements
    )


def _choose_entry(module: Module, name: str | None) -> PtxFunction:
    matches = [entry for entry in module.entries.values() if name in (None, entry.name)]
    if len(matches) != 1:
        wanted = f"a kernel named {name}" if name else "one kernel"
        raise SanitizerError(
            "arguments", f"expected {wanted}, but the PTX has {', '.join(module.entries) or 'none'}"
        )
    return matches[0]


class _FunctionDecoder:
    """Handles declarations and control flow; `instructions` has everything else."""

    def __init__(self, module: Module, module_scope: Scope, callees: dict[str, _Callee | None]) -> None:
        self.module = module
        self.module_scope = module_scope
        self.callees = callees
        self.assembler = Assembler(Scope(module_scope.storage, module_scope))
        self.blocks = [self.assembler.block]
        self.way_out = BasicBlock()
        self.labels: dict[tuple[Scope, str], BasicBlock] = {}
        self.branches: list[tuple[BasicBlock, Scope, str]] = []
        self.tables: dict[str, list[str]] = {}
        self.latest_label = ""

    def decode(self, function: PtxFunction) -> None:
        assembler = self.assembler
        try:
            for statement in function.statements:
                assembler.statement = statement
                if statement == "{":
                    assembler.scope = Scope(assembler.storage, assembler.scope)
                elif statement == "}":
                    assembler.scope = assembler.scope.parent or assembler.scope
                elif statement[-1] == ":":
                    self.latest_label = statement[:-1].strip()
                    self.labels[assembler.scope, self.latest_label] = self._continue_in(BasicBlock())
                elif statement[0] == ".":
                    self._directive(statement[:-1].strip())
                else:
                    self._instruction(statement)
            for block, scope, label in self.branches:
                assembler.statement = block.branch.statement if block.branch else label
                block.target = self._find_label(scope, label)
        except UnsupportedPtxError as error:
            raise SanitizerError("unsupported", f"at {quoted(assembler.statement)}: {error}") from None
        self._continue_in(self.way_out)
        assembler.begin("ret;", assembler.always)
        assembler.counted = False

    def _directive(self, text: str) -> None:
        if text.startswith(".reg"):
            self.assembler.scope.declare_registers(text)
        elif text.startswith(".branchtargets"):
            self.tables[self.latest_label] = split_operands(text.removeprefix(".branchtargets"))
        elif not text.startswith(".pragma"):  # Pragmas only advise ptxas.
            self.assembler.scope.declare_variable(parse_declaration(text))

    def _instruction(self, statement: str) -> None:
        assembler = self.assembler
        match = _INSTRUCTION.fullmatch(statement)
        assert match is not None
        negated, predicate, opcode, rest = match.groups()
        guard = (
            (assembler.source(predicate, "pred"), ALL_LANES if negated else 0)
            if predicate
            else assembler.always
        )
        assembler.begin(statement, guard)
        operands = split_operands(rest)
        match opcode.removesuffix(".uni"):
            case "bra":
                self._branch_to_label(guard, *expect(operands, 1))
            case "ret":
                expect(operands, 0)
                self._branch(guard).target = self.way_out
            case "call":
                self._call(operands)
            case "brx.idx":
                self._branch_by_index(*expect(operands, 2))
            case _:
                emitter_for(opcode)(assembler, operands)

    def _continue_in(self, block: BasicBlock) -> BasicBlock:
        self.assembler.block.follower = block
        self.assembler.block = block
        self.blocks.append(block)
        return block

    def _branch(self, guard: Guard) -> BasicBlock:
        """End the current block with a branch, and return it for the caller to give it a target."""
        assembler = self.assembler
        block = assembler.block
        block.branch = Branch(guard, assembler.counted, assembler.statement)
        assembler.counted = False
        self._continue_in(BasicBlock())
        if guard == assembler.always:
            block.follower = None
        return block

    def _branch_to_label(self, guard: Guard, label: str) -> None:
        self.branches.append((self._branch(guard), self.assembler.scope, label))

    def _find_label(self, scope: Scope | None, label: str) -> BasicBlock:
        while scope:
            if block := self.labels.get((scope, label)):
                return block
            scope = scope.parent
        raise UnsupportedPtxError(f"there is no label {label}")

    def _skip_unguarded_lanes(self) -> BasicBlock:
        """Branch past the rest of this statement in lanes that its guard turns off. Returns the target."""
        predicate, flip = self.assembler.guard
        landing = self._branch((predicate, flip ^ ALL_LANES)).target = BasicBlock()
        self.assembler.guard = self.assembler.always
        return landing

    def _branch_by_index(self, index: str, table: str) -> None:
        assembler = self.assembler
        if table not in self.tables:
            raise UnsupportedPtxError(f"there is no table {table}")
        landing = self._skip_unguarded_lanes()
        chosen = assembler.scratch("pred")
        for number, label in enumerate(self.tables[table]):
            operands = (assembler.source(index, "u32"), assembler.storage.constant(number))
            assembler.emit("setp_u32", chosen, *operands, mode=CORE.IS_EQUAL)
            self._branch_to_label((chosen, 0), label)
        assembler.emit("trap")
        self._continue_in(landing)

    def _call(self, operands: list[str]) -> None:
        results = elements(operands.pop(0)) if operands and operands[0][0] == "(" else []
        name, arguments = expect(operands if len(operands) != 1 else [*operands, "()"], 2)
        callee = self._callee(name)
        landing = self._skip_unguarded_lanes()
        for own, its in self._paired(elements(arguments), callee.parameters):
            self.assembler.emit("copy_local", its.address, own.address, size=own.size)
        body = copy_blocks(callee.blocks)
        self.assembler.block.follower = body[0]
        self.blocks += body
        self.assembler.block = body[-1]
        self._continue_in(BasicBlock())
        for own, its in self._paired(results, callee.results):
            self.assembler.emit("copy_local", own.address, its.address, size=own.size)
        self._continue_in(landing)

    def _paired(
        self, names: list[str], declared: list[PlacedVariable]
    ) -> list[tuple[PlacedVariable, PlacedVariable]]:
        pairs = []
        for name, its in zip(expect(names, len(declared)), declared, strict=True):
            own = self.assembler.scope.find(name)
            if not isinstance(own, PlacedVariable) or (own.space, own.size) != ("local", its.size):
                raise UnsupportedPtxError(f"{name} is not a .param of {its.size} bytes")
            pairs.append((own, its))
        return pairs

    def _callee(self, name: str) -> _Callee:
        """Without recursion no thread is in a function twice, so all its copies share their registers."""
        if name not in self.module.functions:
            raise UnsupportedPtxError(f"the function {name} has no body here")
        if name not in self.callees:
            self.callees[name] = None
            function = self.module.functions[name]
            decoder = _FunctionDecoder(self.module, self.module_scope, self.callees)
            scope = decoder.assembler.scope
            placed = {each.name: scope.storage.place(each) for each in function.results + function.parameters}
            scope.placed.update(placed)
            decoder.decode(function)
            results = [placed[each.name] for each in function.results]
            parameters = [placed[each.name] for each in function.parameters]
            self.callees[name] = _Callee(decoder.blocks, results, parameters)
        callee = self.callees[name]
        if callee is None:
            raise UnsupportedPtxError("recursion is not emulated")
        return callee
