"""Run an If or a Loop from the host. Where ONNX leaves a case unspecified, this follows ONNX Runtime."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfuse._graph.control_flow import ControlFlow, If, Loop, scalar_shape
from onnxfuse._graph.tracing.infer import declared
from onnxfuse._plan.program import Program
from onnxfuse._runtime.values import is_on_gpu, on_host
from onnxfuse._support.errors import InputError
from onnxfuse._target_api.device import Device

Operand = Callable[[ir.Value], Any]
RunBody = Callable[[ir.Graph, Sequence[Any]], list[Any]]  # from a body's inputs to its outputs


def drive(flow: ControlFlow, operand: Operand, run: RunBody, program: Program, device: Device) -> list[Any]:
    """The node's outputs. `program` is that of the graph that holds the node."""
    if isinstance(flow, If):
        holds = _scalar(operand(flow.condition), flow.node, "condition")
        return run(flow.then_branch if holds else flow.else_branch, [])
    carried, scanned = _iterate(flow, operand, run)
    return carried + [
        _stacked(rows, flow.node, device)
        if rows
        else _empty_scan_output(value, flow.node, program.inside(flow.body))
        for value, rows in zip(flow.scanned, scanned, strict=True)
    ]


def _iterate(loop: Loop, operand: Operand, run: RunBody) -> tuple[list[Any], list[list[Any]]]:
    number_shape, condition_shape = map(scalar_shape, loop.body.inputs[:2])
    trip_count = (
        None if loop.most_trips is None else _scalar(operand(loop.most_trips), loop.node, "trip count")
    )
    keep_going = loop.condition is None or _scalar(operand(loop.condition), loop.node, "condition")
    carried = list(map(operand, loop.initial))
    scanned: list[list[Any]] = [[] for _ in loop.scanned]
    for number in itertools.count() if trip_count is None else range(trip_count):
        if not keep_going:
            break
        counters = [np.full(number_shape, number, np.int64), np.full(condition_shape, True)]
        condition, *results = run(loop.body, counters + carried)
        # The body's condition applies even if the node has no condition input.
        keep_going, carried = _scalar(condition, loop.node, "condition"), results[: len(carried)]
        for rows, row in zip(scanned, results[len(carried) :], strict=True):
            rows.append(row)
    return carried, scanned


def _scalar(array: Any, node: ir.Node, role: str) -> int:
    wanted = np.dtype(bool if role == "condition" else np.int64)
    if array.size != 1 or array.dtype != wanted:
        raise InputError(
            f"the {role} of {node.name!r} must be one {wanted}, not {array.dtype}{list(array.shape)}"
        )
    return int(on_host(array).item())


def _stacked(rows: Sequence[Any], node: ir.Node, device: Device) -> Any:
    first = rows[0]
    for row in rows:
        if row.shape != first.shape:
            raise InputError(
                f"a scan output of {node.name!r} changes shape from {list(first.shape)} to {list(row.shape)}"
            )
    if not first.size or not any(map(is_on_gpu, rows)):
        return np.stack(list(map(on_host, rows)))
    memory = device.allocate(len(rows) * first.nbytes)
    device.write([(memory.address + place * first.nbytes, row) for place, row in enumerate(rows)])
    (stacked,) = device.read([(memory.address, first.dtype, (len(rows), *first.shape))], to_host=False)
    return stacked


def _empty_scan_output(value: ir.Value, node: ir.Node, body: Program) -> np.ndarray:
    """A scan output after zero iterations. Each dimension that is not static is 0."""
    stated, traced = declared(value), body.example.trace.find(value)
    shapes = [guess.shape for guess in (stated, traced) if guess]
    dtype = traced.dtype if traced else value.dtype
    if dtype is None:
        raise InputError(f"{node.name!r} made no iteration, and its scan output {value.name!r} has no type")
    axes = zip(*(shape for shape in shapes if len(shape) == len(shapes[0])), strict=True)
    sizes = [next((dim for dim in dims if isinstance(dim, int)), 0) for dims in axes]
    return np.empty((0, *sizes), dtype.numpy())
