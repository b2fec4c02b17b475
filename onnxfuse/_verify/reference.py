"""Data sets whose outputs come from a model run node by node in ONNX Runtime."""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfuse._errors import InputError, OnnxfuseError
from onnxfuse._graph.edges import defined_values, nested_graphs
from onnxfuse._graph.names import value_names
from onnxfuse._graph.onnx_runtime import open_session, run_session
from onnxfuse._graph.ranks import collectives_in
from onnxfuse._graph.schemas import is_op
from onnxfuse._verify.comparison import blankness
from onnxfuse._verify.generated_inputs import Guess, guess_inputs
from onnxfuse._verify.golden_data import DataSet
from onnxfuse._verify.tolerance import Tolerance

_RANDOM_OPS = (
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
)
_OTHER_SEEDS = 3  # that must all give the same outputs for a model to count as constant


def signature(arguments: Iterable[Any]) -> dict[str, str]:
    return {argument.name: argument.type for argument in arguments}


def input_signature(session: Any) -> dict[str, str]:
    """Of ONNX Runtime's session or of ours."""
    return signature([*session.get_inputs(), *session.get_overridable_initializers()])


def taken_by(session: Any, feeds: Mapping[str, Any]) -> dict[str, Any]:
    """An input that only the other model has is left out, and the outputs tell whether it mattered."""
    known = input_signature(session)
    return {name: x for name, x in feeds.items() if name in known}


def seed_random_ops(model: ir.Model) -> bool:
    """By their names, so that a new session of this model, or of one made from it, draws the same numbers."""
    nodes = [node for graph in nested_graphs(model.graph) for node in graph if is_op(node, *_RANDOM_OPS)]
    for node in nodes:
        node.attributes.setdefault(
            "seed", ir.AttrFloat32("seed", zlib.crc32(ascii(node.name).encode()) % 2**24)
        )
    return bool(nodes)


def name_like(model: ir.Model, other: ir.Model) -> dict[str, str]:
    """Pairs off the inputs, and the outputs, that have no namesake in `other`, if they are as many."""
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
        self._model, self._path, self._is_random = model, path, seed_random_ops(model)
        # From the file if that will do, so that no step of ours comes between, and no copy is held.
        self._session = open_session(model if is_renamed or self._is_random else path, optimize=False)
        self.inputs, self.outputs = input_signature(self._session), signature(self._session.get_outputs())

    def on_stored_inputs(self, stored: DataSet) -> DataSet:
        try:
            return replace(stored, outputs=self._run(stored.inputs))
        except OnnxfuseError as error:
            raise InputError(f"{self._path} does not run on the inputs in {stored.name}: {error}") from error

    def on_generated_inputs(self, shapes: Mapping[str, Sequence[int]], seed: int = 0) -> DataSet:
        """Use the first guess that the model accepts, and whose answer can show a fault."""
        runnable: list[DataSet] = []
        errors: list[OnnxfuseError] = []
        for guess in guess_inputs(self._model, shapes):
            try:
                outputs = self._run(inputs := guess.feeds(seed))
            except OnnxfuseError as error:
                errors.append(error)
                continue
            data_set = DataSet(f"generated inputs, seed {seed}", inputs, outputs, Tolerance(), guess.contents)
            if shows_something(list(outputs.values())):
                if self._depends_on_inputs(guess, seed, outputs):
                    return data_set
                data_set = replace(data_set, ignores_inputs=True)
            runnable = runnable or [data_set]
        if runnable:
            return runnable[0]
        raise InputError(
            f"{self._path} rejects every generated input, so pass real ones with --data: {errors[0]}"
        )

    def _depends_on_inputs(self, guess: Guess, seed: int, outputs: dict[str, Any]) -> bool:
        for other in range(seed + 1, seed + 1 + _OTHER_SEEDS):
            try:
                if not _is_same(list(self._run(guess.feeds(other)).values()), list(outputs.values())):
                    return True
            except OnnxfuseError:
                return True
        return False

    def _run(self, inputs: dict[str, Any]) -> dict[str, Any]:
        session = open_session(self._model, optimize=False) if self._is_random else self._session
        return dict(zip(self.outputs, run_session(session, list(self.outputs), inputs), strict=True))


def shows_something(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(shows_something, value))
    return value is not None and not blankness(np.asarray(value))


def _is_same(first: Any, second: Any) -> bool:
    if isinstance(first, list):
        return len(first) == len(second) and all(map(_is_same, first, second))
    first, second = np.asarray(first), np.asarray(second)
    return first.shape == second.shape and bool(
        ((first == second) | (first != first) & (second != second)).all()
    )
