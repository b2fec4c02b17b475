"""A plan as text, for people."""

import json
from collections.abc import Iterable, Iterator, Mapping

from onnxfuse._plan_ir.conditions import Condition
from onnxfuse._plan_ir.host_expr import SYMBOL, HostExpr, HostOp, postorder
from onnxfuse._plan_ir.launches import BufferRef, Dispatch, GlobalScratch, Launch, TensorMap, Text
from onnxfuse._plan_ir.plan import BufferKind, ExecutionPlan, Stream

_PRECEDENCE = {"==": 1, "+": 2, "-": 2, "*": 3, "//": 3, "%": 3}
_ATOMIC = 4
_LONGEST_INLINE = 48  # characters; a longer subexpression gets a name


def plan_text(plan: ExecutionPlan) -> str:
    printer = _Printer()
    lines = [*printer.interface(plan), *printer.memory(plan), *_steps(plan)]
    for number, dispatch in enumerate(plan.dispatches):
        lines += printer.dispatch(number, dispatch)
    lines += ["where", *(f"  {x}" for x in printer.definitions)] if printer.definitions else []
    return "\n".join([f"plan for {plan.arch}", *(f"  {line}" for line in lines)])


def condition_text(condition: Condition, names: Mapping[str, str]) -> str:
    """On one line, with `names` in place of the symbols."""
    printer = _Printer(names)
    return " where ".join(filter(None, [printer.condition(condition), ", ".join(printer.definitions)]))


def _quoted(name: str) -> str:
    """A model's name, which may hold any character."""
    return json.dumps(name)


def _steps(plan: ExecutionPlan) -> Iterator[str]:
    for number, step in enumerate(plan.steps):
        buffers = ", ".join(f"{'out ' * (x in step.writes)}%{x}" for x in step.buffers)
        stream = f" on stream {step.stream.name.lower()}" * (step.stream != Stream.MAIN)
        waits = "".join(f" after step {x}" for x in step.waits)
        yield f"step {number}: kernel {step.dispatch}({buffers}){stream}{waits}  # {_quoted(step.label)}"


class _Printer:
    def __init__(self, names: Mapping[str, str] | None = None) -> None:
        self._names = names
        self.definitions: list[str] = []
        self._printed: dict[HostOp, tuple[str, int]] = {}  # with the precedence of its outermost operator

    def interface(self, plan: ExecutionPlan) -> Iterator[str]:
        for x in plan.inputs:
            kind = "no tensor" if x.dtype is None else f"{x.dtype.name.lower()}[{self._list(x.shape)}]"
            elements = "" if x.elements is None else f" = [{self._list(x.elements)}]"
            yield f"input {_quoted(x.name)}: {kind}{elements}{'' if x.buffer is None else f' in %{x.buffer}'}"
        for y in plan.outputs:
            place = f"= [{self._list(y.elements)}]" if y.buffer is None else f"in %{y.buffer}"
            yield f"output {_quoted(y.name)}: {y.dtype.name.lower()}[{self._list(y.shape)}] {place}"
        yield from (f"guard {self.condition(guard)}" for guard in plan.guards)

    def memory(self, plan: ExecutionPlan) -> Iterator[str]:
        for number, x in enumerate(plan.buffers):
            place = f" at {self._expression(x.offset)}" if x.kind == BufferKind.TEMPORARY else ""
            name = f"  # {_quoted(x.name)}" if x.name else ""
            size = f"{self._expression(x.nbytes)} bytes of {x.dtype.name.lower()}"
            yield f"%{number}: {x.kind.name.lower()}, {size}{place}{name}"
        yield f"temporaries: {self._expression(plan.temporary_bytes)} bytes"

    def dispatch(self, number: int, dispatch: Dispatch) -> Iterator[str]:
        yield f"kernel {number}: {dispatch.kind} at {dispatch.precision}"
        for conditions, chosen in dispatch.rules:
            when = f"if {' and '.join(map(self.condition, conditions))}" if conditions else "at any size"
            yield f"  {when}: variant {chosen}"
        for place, variant in enumerate(dispatch.variants):
            yield f"  variant {place}"
            yield from (f"    scratch {name}: {self._expression(x)} bytes" for name, x in variant.scratch)
            yield from (f"    {line}" for launch in variant.launches for line in self._launch(launch))

    def _launch(self, launch: Launch[HostExpr]) -> Iterator[str]:
        arguments = [*map(_buffer, launch.buffers)]
        arguments += [self._tensor_map(x, launch.buffers[x.buffer]) for x in launch.tensor_maps]
        arguments += map(self._expression, launch.scalars)
        yield f"{launch.name}({', '.join(arguments)})  # {self._text(launch.schedule)}"
        if launch.kernel:
            shared = self._expression(launch.shared_bytes)
            if launch.threads == 1:  # a CPU's
                yield f"  tasks ({self._list(launch.grid)}), {shared} scratch bytes for each thread"
            else:
                yield f"  grid ({self._list(launch.grid)}), {launch.threads} threads, {shared} shared bytes"

    def _tensor_map(self, tensor_map: TensorMap[HostExpr], buffer: BufferRef) -> str:
        if tensor_map.im2col is None:
            return f"tensor_map({_buffer(buffer)})"
        lower, upper, strides = map(self._list, tensor_map.im2col)
        return f"im2col_map({_buffer(buffer)}, corners ({lower}) and ({upper}), strides ({strides}))"

    def condition(self, condition: Condition) -> str:
        value, low, high = self._expression(condition.value), condition.low, condition.high
        if low == high:
            return f"({value}) == {low}" if " == " in value else f"{value} == {low}"
        if high is None:
            return f"{value} >= {low}"
        return f"{value} <= {high}" if low is None else f"{low} <= {value} <= {high}"

    def _text(self, text: Text) -> str:
        return "".join(x if isinstance(x, str) else self._operand(x, _ATOMIC) for x in text)

    def _list(self, expressions: Iterable[HostExpr]) -> str:
        return ", ".join(map(self._expression, expressions))

    def _expression(self, root: HostExpr) -> str:
        return self._operand(root, 0)

    def _operand(self, root: HostExpr, least_precedence: int) -> str:
        if isinstance(root, int):
            return str(root)
        for x in () if root in self._printed else postorder([root]):
            if x not in self._printed:
                self._printed[x] = self._operation(x)
        text, precedence = self._printed[root]
        return text if precedence >= least_precedence else f"({text})"

    def _operation(self, x: HostOp) -> tuple[str, int]:
        if x.op == SYMBOL and self._names:
            return self._names[x.operands[0]], _ATOMIC
        if x.op == SYMBOL:
            return f"s{int(x.operands[0].removeprefix('s'))}", _ATOMIC
        if precedence := _PRECEDENCE.get(x.op):
            a, b = self._operand(x.operands[0], precedence), self._operand(x.operands[1], precedence + 1)
            text = f"{a} {x.op} {b}"
        else:
            text, precedence = f"{x.op}({self._list(x.operands)})", _ATOMIC
        if len(text) <= _LONGEST_INLINE:
            return text, precedence
        self.definitions.append(f"{(name := f'e{len(self.definitions)}')} = {text}")
        return name, _ATOMIC


def _buffer(buffer: BufferRef) -> str:
    if isinstance(buffer, GlobalScratch):
        return buffer.name.lower()
    return buffer if isinstance(buffer, str) else f"${buffer}"
