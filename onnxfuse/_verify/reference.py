"""Data sets whose outputs come from a model run node by node in ONNX Runtime."""

import zlib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxfuse._graph.edges import defined_values, nested_graphs
from onnxfuse._graph.names import value_names
from onnxfuse._graph.onnx_runtime import open_session, run_session
from onnxfuse._graph.ranks import collectives_in
from onnxfuse._graph.schemas import is_op
from onnxfuse._support.errors import InputError, OnnxfuseError
from onnxfuse._verify.comparison import blankness
from onnxfuse._verify.data.golden_data import DataSet

_RANDOM_OPS = (
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
)


def signature(arguments: Iterable[Any]) -> dict[str, str]:
    return {argument.name: argument.type for argument in arguments}


def input_signature(session: Any) -> dict[str, str]:
    """The input types of a session, ONNX Runtime's or ours."""
    return signature([*session.get_inputs(), *session.get_overridable_initializers()])


def taken_by(session: Any, feeds: Mapping[str, Any]) -> dict[str, Any]:
    """The feeds that `session` takes. If a dropped input mattered, the outputs will show it."""
    known = input_signature(session)
    return {name: x for name, x in feeds.items() if name in known}


def open_reference(model: ir.Model | onnx.ModelProto | Path) -> Any:
    return open_session(model, optimize=False, shares_cores=True)


def named_outputs(session: Any, feeds: Mapping[str, Any]) -> dict[str, Any]:
    """Run an ONNX Runtime session, and return its outputs by name."""
    values = run_session(session, None, taken_by(session, feeds))
    return dict(zip(signature(session.get_outputs()), values, strict=True))


def outputs_of(model: ir.Model, feeds: Mapping[str, Any]) -> dict[str, Any]:
    """The model's outputs in unoptimized ONNX Runtime."""
    return named_outputs(open_reference(model), feeds)


def seed_random_ops(model: ir.Model) -> bool:
    """Seed random ops by name, so that this model and those derived from it draw the same numbers."""
    nodes = [node for graph in nested_graphs(model.graph) for node in graph if is_op(node, *_RANDOM_OPS)]
    for node in nodes:
        node.attributes.setdefault(
            "seed", ir.AttrFloat32("seed", zlib.crc32(ascii(node.name).encode()) % 2**24)
        )
    return bool(nodes)


def name_like(model: ir.Model, other: ir.Model) -> dict[str, str]:
    """Rename the inputs and outputs that have no namesake in `other`, in order, if the counts agree."""
    pairs, names = {}, value_names(model.graph)
    for own, theirs in ((model.graph.inputs, other.graph.inputs), (model.graph.outputs, other.graph.outputs)):
        first, second = (
            [x for x in values if not x.is_initializer() and x.name not in {y.name for y in rest}]
            for values, rest in ((own, theirs), (theirs, own))
        )
        for value, like in zip(first, second, strict=True) if len(first) == len(second) else ():
            for holder in (
                x
                for graph in nested_graphs(model.graph)
                for x in defined_values(graph)
                if x.name == like.name
            ):
                holder.name = names.fresh(like.name or "")
            pairs[value.name or ""], value.name = like.name or "", like.name
    return pairs


def narrow_like(model: ir.Model, other: ir.Model) -> None:
    """Fixes the sizes of its inputs that only `other` fixes, so that generated inputs fit both."""
    theirs = {x.name: x.shape for x in other.graph.inputs}
    for value in model.graph.inputs:
        if value.shape and (like := theirs.get(value.name)) and len(like) == len(value.shape):
            pairs = zip(value.shape, like, strict=True)
            value.shape = ir.Shape(
                [y if isinstance(y, int) and not isinstance(x, int) else x for x, y in pairs]
            )


class Reference:
    def __init__(self, model: ir.Model, path: Path, is_renamed: bool = False) -> None:
        if collectives_in(model):
            raise InputError(
                f"ONNX Runtime cannot run the collectives of {path}: "
                "give golden data, or the unsplit model with --against"
            )
        self.model, self.path, self._is_random = model, path, seed_random_ops(model)
        # From the file if that will do, so that no step of ours comes between, and no copy is held.
        self._session = open_reference(model if is_renamed or self._is_random else path)
        self.inputs, self.outputs = input_signature(self._session), signature(self._session.get_outputs())

    def on_stored_inputs(self, stored: DataSet) -> DataSet:
        try:
            return replace(stored, outputs=self.run(stored.inputs))
        except OnnxfuseError as error:
            raise InputError(f"{self.path} does not run on the inputs in {stored.name}: {error}") from error

    def run(self, inputs: dict[str, Any]) -> dict[str, Any]:
        session = open_reference(self.model) if self._is_random else self._session
        return dict(zip(self.outputs, run_session(session, list(self.outputs), inputs), strict=True))


def shows_something(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(shows_something, value))
    return value is not None and not blankness(np.asarray(value))
