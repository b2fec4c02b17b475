"""Trace the bodies of an If or Loop at example shapes, and guess which of them runs how often."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from onnxfuse._graph.control_flow import ControlFlow, If, Loop, scalar_shape
from onnxfuse._graph.edges import reads
from onnxfuse._graph.schemas import is_op
from onnxfuse._graph.tracing.fit_sizes import ExampleShapeEnv, Violation
from onnxfuse._graph.tracing.trace import Trace, is_size_list
from onnxfuse._ir.tensor import Placeholder, ShapeTensor, Tensor
from onnxfuse._ops.registry import known_integers
from onnxfuse._symbolic.expression import Atom, Dim, leaves_of, lone_atom, substitute

# A larger limit stands for no limit at all.
_MOST_COUNTED_TRIPS = 2**31 - 2


@dataclass
class Path:
    """The body of an If or Loop that the report counts, and how often it runs."""

    body: ir.Graph
    runs: int
    is_known: bool  # it follows from the shapes, whatever the data


@dataclass
class ExampleTrace:
    """A whole graph's trace at example shapes, with the traces of its bodies."""

    trace: Trace
    exact: bool  # the model can run these sizes, and no shape and no path had to be guessed
    bodies: dict[ir.Graph, ExampleTrace]
    paths: dict[ir.Node, Path]
    violations: list[Violation]
    needs_probe: bool  # some shape can only be learned by running a node

    def nested(self) -> Iterator[ExampleTrace]:
        """This trace and those of the bodies inside it, each before those that it holds."""
        yield self
        for body in self.bodies.values():
            yield from body.nested()


Given = Mapping[ir.Value, Tensor | None]
# Traces a body from its inputs and captures, which it asks for anew whenever the shape environment changes.
TraceBody = Callable[[ir.Graph, ExampleShapeEnv, Callable[[], Given]], ExampleTrace]


@dataclass
class ExampleFlow:
    bodies: dict[ir.Graph, ExampleTrace]
    path: Path
    outputs: list[Tensor | None]
    exact: bool
    violations: list[Violation]  # in the outer graph's symbols


def trace_flow(flow: ControlFlow, outer: Trace, trace_body: TraceBody) -> ExampleFlow:
    if isinstance(flow, If):
        return _trace_if(flow, outer, trace_body)
    return _trace_loop(flow, outer, trace_body)


class _Scope:
    """Translates sizes into and out of a body, which has its own symbols since branches may disagree."""

    def __init__(self, node: ir.Node, outer: Trace) -> None:
        self.shape_env, self._node, self._outer = ExampleShapeEnv(), node, outer
        self._origins: dict[Atom, Dim] = {}

    def captures(self) -> dict[ir.Value, Tensor | None]:
        constants = self._outer.context.constants
        return {x: self.inward(x, self._outer.find(x)) for x in reads(self._node) if x not in constants}

    def inward(self, value: ir.Value, tensor: Tensor | None) -> Tensor | None:
        return self._passed(value, tensor, lambda _, size: self._inner(size))

    def outward(self, value: ir.Value, tensor: Tensor | None, varying: Collection[int] = ()) -> Tensor | None:
        def outer(place: int, size: Dim) -> Dim:
            hint, outer_size = self.shape_env.hint(size), self._in_outer_symbols(size)
            is_outer = place not in varying and self._origins.keys() >= set(leaves_of(size))
            if is_outer and self._outer.shape_env.hint(outer_size) == hint:
                return outer_size
            return self._outer.shape_env.symbol((value, place, hint), hint)

        return self._passed(value, tensor, outer)

    def violations(self, body: ExampleTrace) -> list[Violation]:
        """The body's constraints on outer sizes: the hints that it changed, and those still violated."""
        changed = [
            Violation(
                (-1, number), self._node.op_type, size - self._in_outer_symbols(self._inner(size)), True
            )
            for number, size in enumerate(list(self._origins.values()))
            if self.shape_env.hint(self._inner(size)) != self._outer.shape_env.hint(size)
        ]
        return changed + [x._replace(excess=self._in_outer_symbols(x.excess)) for x in body.violations]

    def _in_outer_symbols(self, size: Dim) -> Dim:
        """`size` for the outer graph. Symbols that only the body has are replaced by their hints."""
        return substitute(size, {x: self._origins.get(x, self.shape_env.hints[x]) for x in leaves_of(size)})

    def _inner(self, size: Dim) -> Dim:
        symbols = {}
        for atom in leaves_of(size):
            symbols[atom] = self.shape_env.symbol(atom, self._outer.shape_env.hints[atom], is_guess=True)
            if atom.expr not in self._origins.values() and (symbol := lone_atom(symbols[atom])):
                self._origins[symbol] = atom.expr
        return substitute(size, symbols)

    def _passed(
        self, value: ir.Value, tensor: Tensor | None, convert: Callable[[int, Dim], Dim]
    ) -> Tensor | None:
        """`tensor` as a session meets it in `value`: in memory, unless it is a list that decides a shape."""
        if tensor is None:
            return None
        is_read = value in self._outer.context.shape_deciders and is_size_list(tensor.dtype, tensor.shape)
        if is_read and (elements := known_integers(tensor)):
            return _converted(ShapeTensor(tensor.dtype, tensor.shape, tuple(elements)), convert)
        return _converted(Placeholder(tensor.dtype, tensor.shape), convert)


def _sizes(tensor: Tensor | None) -> list[Dim]:
    """The dimensions, then the elements if the host knows them."""
    if tensor is None:
        return []
    return [
        *tensor.shape,
        *(tensor.values if isinstance(tensor, ShapeTensor) and tensor.dtype.is_integer() else ()),
    ]


def _converted(tensor: Tensor, convert: Callable[[int, Dim], Dim]) -> Tensor:
    sizes = tuple(convert(place, size) for place, size in enumerate(_sizes(tensor)))
    shape, elements = sizes[: tensor.rank], sizes[tensor.rank :]
    return (
        ShapeTensor(tensor.dtype, shape, elements)
        if elements and shape == tensor.shape
        else Placeholder(tensor.dtype, shape)
    )


def _host_scalar(trace: Trace, value: ir.Value) -> Any:
    """The one element of `value`, or None if only the data can tell."""
    tensor = trace.find(value)
    if tensor is None or tensor.size != 1:
        return None
    if isinstance(tensor, Placeholder) and tensor.data is not None:
        return tensor.data.numpy().item()
    return tensor.values[0] if isinstance(tensor, ShapeTensor) else None


def _trace_if(flow: If, outer: Trace, trace_body: TraceBody) -> ExampleFlow:
    scopes = {branch: _Scope(flow.node, outer) for branch in flow.bodies}
    bodies = {branch: trace_body(branch, scope.shape_env, scope.captures) for branch, scope in scopes.items()}
    condition = _host_scalar(outer, flow.condition)
    violations = {branch: scope.violations(bodies[branch]) for branch, scope in scopes.items()}
    # Sizes are guessed to suit the first branch. The other is taken only if it alone can run them.
    taken = wanted = flow.then_branch if condition is None or condition else flow.else_branch
    if condition is None and violations[wanted] and not violations[flow.else_branch]:
        taken = flow.else_branch
    scope, body = scopes[taken], bodies[taken]
    outputs = [
        scope.outward(value, body.trace.find(result))
        for value, result in zip(flow.node.outputs, taken.outputs, strict=True)
    ]
    path = Path(taken, 1, is_known=condition is not None)
    return ExampleFlow(bodies, path, outputs, path.is_known and body.exact, violations[wanted])


def _trace_loop(loop: Loop, outer: Trace, trace_body: TraceBody) -> ExampleFlow:
    # For each carried value, the sizes that change between iterations, and their second values.
    varying: dict[ir.Value, dict[int, int]] = {taken: {} for taken, _ in loop.carried}
    while True:
        scope = _Scope(loop.node, outer)
        body = _trace_iteration(loop, outer, scope, varying, trace_body)
        count = sum(map(len, varying.values()))
        for taken, given in loop.carried:
            before, after = _sizes(body.trace.find(taken)), _sizes(body.trace.find(given))
            for place, size in enumerate(before):
                if after[place : place + 1] != [size]:
                    later = after[place] if place < len(after) else size
                    varying[taken].setdefault(place, max(scope.shape_env.hint(later), 1))
        if count == sum(map(len, varying.values())):
            break

    trips = _trip_count(loop, outer, body.trace)
    path = Path(loop.body, 1 if trips is None else outer.shape_env.hint(trips), is_known=trips is not None)
    outputs = [
        scope.outward(value, body.trace.find(given), varying[taken])
        for value, (taken, given) in zip(loop.node.outputs, loop.carried, strict=False)
    ]
    for value, scanned in zip(loop.node.outputs[len(outputs) :], loop.scanned, strict=True):
        row = scope.outward(value, body.trace.find(scanned))
        rows = outer.shape_env.symbol((loop.node, "trips"), 1, is_guess=True) if trips is None else trips
        outputs.append(row and Placeholder(row.dtype, (rows, *row.shape)))
    is_uniform = not count and loop.body.inputs[0] not in outer.context.shape_deciders
    exact = path.is_known and is_uniform and body.exact
    return ExampleFlow({loop.body: body}, path, outputs, exact, scope.violations(body))


def _trace_iteration(
    loop: Loop,
    outer: Trace,
    scope: _Scope,
    varying: Mapping[ir.Value, Mapping[int, int]],
    trace_body: TraceBody,
) -> ExampleTrace:
    """Trace the body at the sizes of the second iteration, since the first often starts out empty."""
    number, condition = loop.body.inputs[:2]
    most = None if loop.most_trips is None else _host_scalar(outer, loop.most_trips)
    has_second = most is None or outer.shape_env.hint(most) > 1

    def loosened(value: ir.Value, tensor: Tensor | None, hints: Mapping[int, int]) -> Tensor | None:
        def convert(place: int, size: Dim) -> Dim:
            if place not in hints:
                return size
            return scope.shape_env.symbol((value, place), hints[place], is_guess=True)

        tensor = scope.inward(value, tensor)
        return tensor and _converted(tensor, convert)

    def given() -> Given:
        shape = scalar_shape(number)
        return {
            **scope.captures(),
            number: loosened(
                number, ShapeTensor(ir.DataType.INT64, shape, (0,)), {len(shape): 1} if has_second else {}
            ),
            condition: Placeholder(ir.DataType.BOOL, scalar_shape(condition)),
            **{
                taken: loosened(taken, outer.find(initial), varying[taken])
                for (taken, _), initial in zip(loop.carried, loop.initial, strict=True)
            },
        }

    return trace_body(loop.body, scope.shape_env, given)


def _trip_count(loop: Loop, outer: Trace, body: Trace) -> Dim | None:
    starts = True if loop.condition is None else _host_scalar(outer, loop.condition)
    most = None if loop.most_trips is None else _host_scalar(outer, loop.most_trips)
    if (starts is not None and not starts) or (most is not None and outer.shape_env.hint(most) < 1):
        return 0
    verdict: ir.Value | None = loop.body.outputs[0]
    while verdict and (producer := verdict.producer()) and is_op(producer, "Identity"):
        verdict = producer.inputs[0]
    goes_on = verdict is loop.body.inputs[1] or _host_scalar(body, loop.body.outputs[0])
    is_counted = starts and goes_on and most is not None and outer.shape_env.hint(most) <= _MOST_COUNTED_TRIPS
    return most if is_counted else None
