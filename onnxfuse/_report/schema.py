"""The fusion report as plain data: exactly what its JSON file holds."""

from typing import TypedDict

FORMAT_VERSION = 1


class Summary(TypedDict):
    kernels_before: int
    kernels_after: int
    fallback_nodes: int
    bytes_before: int
    bytes_after: int
    flops: int
    fusions: dict[str, int]


class Assumptions(TypedDict):
    """What the figures were counted for."""

    shapes: dict[str, list[int]]
    arch: str
    precision: str
    # False when some shape depends on data, so that the figures past it rest on a guess.
    exact: bool


class SourceNode(TypedDict):
    name: str
    op_type: str


class FusedOp(TypedDict):
    id: str
    kind: str
    function: str
    nodes: list[SourceNode]
    kernels: list[str]
    schedule: str
    bytes: int
    flops: int


class Refusal(TypedDict):
    """Reads as "{kind} not fused at {node}: {reason}"."""

    kind: str
    node: str
    reason: str


class Fallback(TypedDict):
    node: str
    op_type: str
    reason: str


class Report(TypedDict):
    format_version: int
    model: str
    assumptions: Assumptions
    summary: Summary
    simplifications: dict[str, int]
    fused_ops: list[FusedOp]
    refusals: list[Refusal]
    fallbacks: list[Fallback]
