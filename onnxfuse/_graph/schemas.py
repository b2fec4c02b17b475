"""What the ONNX standard says about a node."""

import functools
from collections.abc import Mapping

import onnx
import onnx_ir as ir

from onnxfuse._graph.edges import subgraphs

FUSED_DOMAIN = "ai.onnxfuse"

_RANDOM_OPS = frozenset(
    {
        "Bernoulli",
        "Dropout",
        "Multinomial",
        "RandomNormal",
        "RandomNormalLike",
        "RandomUniform",
        "RandomUniformLike",
    }
)


def schema_of(node: ir.Node, opsets: Mapping[str, int]) -> onnx.defs.OpSchema | None:
    """The definition of the node's op, or None if the standard has none at these opsets."""
    return _find_schema(node.op_type, opsets.get(node.domain, 0), node.domain)


@functools.lru_cache(maxsize=4096)
def _find_schema(op_type: str, version: int, domain: str) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, version, domain)
    except onnx.defs.SchemaError:
        return None


def is_op(node: ir.Node, *op_types: str) -> bool:
    return node.op_type in op_types and node.domain == ""


def is_pure(node: ir.Node, opsets: Mapping[str, int]) -> bool:
    """Whether the node's inputs and attributes are known to decide its outputs."""
    return (
        node.domain in ("", "ai.onnx.ml")
        and node.op_type not in _RANDOM_OPS
        and schema_of(node, opsets) is not None
        and not subgraphs(node)
    )


def optional_input(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


@functools.lru_cache(maxsize=4096)
def fits_types(op_type: str, opset: int, dtypes: tuple[ir.DataType | None, ...]) -> bool:
    """Whether a standard op takes inputs of these types. None is one that is left out."""
    if (schema := _find_schema(op_type, opset, "")) is None:
        return True
    allowed = {x.type_param_str: x.allowed_type_strs for x in schema.type_constraints}
    bound: dict[str, ir.DataType] = {}
    formals = list(schema.inputs)
    for formal, dtype in zip(formals + formals[-1:] * len(dtypes), dtypes, strict=False):
        if dtype is not None and (
            f"tensor({dtype.name.lower()})" not in allowed.get(formal.type_str, [formal.type_str])
            or (formal.is_homogeneous and bound.setdefault(formal.type_str, dtype) != dtype)
        ):
            return False
    return True
