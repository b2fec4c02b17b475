"""A plan as JSON. It is not a stored format: only the release that wrote it reads it."""

import dataclasses
import enum
import json
from typing import Any

from onnx_ir import DataType

from onnxfuse._plan_ir import launches, plan
from onnxfuse._plan_ir.conditions import Condition
from onnxfuse._plan_ir.host_expr import HostOp, postorder
from onnxfuse._plan_ir.plan import ExecutionPlan

_RECORDS: dict[str, Any] = {
    x.__name__: x
    for x in (
        *(ExecutionPlan, plan.Input, plan.Output, plan.Buffer, plan.Step, Condition),
        *(launches.Dispatch, launches.Rule, launches.Variant, launches.Launch, launches.KernelSource),
        *(launches.TensorMap, launches.Im2col, launches.Transfer, launches.Message),
    )
}
_ENUMS: dict[str, Any] = {
    x.__name__: x for x in (DataType, plan.BufferKind, plan.Stream, launches.GlobalScratch)
}


def plan_to_json(whole: ExecutionPlan) -> str:
    """Expressions share their parts, so they stand in one table, each after its operands."""
    numbers: dict[HostOp, int] = {}

    def encoded(x: Any) -> Any:
        if isinstance(x, HostOp):
            for op in () if x in numbers else postorder([x]):
                numbers.setdefault(op, len(numbers))
            return {"expression": numbers[x]}
        if isinstance(x, enum.Enum):
            return {type(x).__name__: x.name}
        if type(x).__name__ in _RECORDS:
            fields = getattr(x, "_fields", None) or [field.name for field in dataclasses.fields(x)]
            return {type(x).__name__: {name: encoded(getattr(x, name)) for name in fields}}
        return list(map(encoded, x)) if isinstance(x, tuple) else x

    body = encoded(whole)
    return json.dumps({"expressions": [encoded((x.op, *x.operands)) for x in numbers], "plan": body})


def plan_from_json(text: str) -> ExecutionPlan:
    document, expressions = json.loads(text), list[HostOp]()

    def decoded(x: Any) -> Any:
        if not isinstance(x, dict):
            return tuple(map(decoded, x)) if isinstance(x, list) else x
        ((tag, content),) = x.items()
        if tag in _RECORDS:
            return _RECORDS[tag](**{name: decoded(value) for name, value in content.items()})
        return _ENUMS[tag][content] if tag in _ENUMS else expressions[content]

    for entry in document["expressions"]:
        expressions.append(HostOp(*decoded(entry)))
    return decoded(document["plan"])
