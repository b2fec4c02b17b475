"""Data sets whose outputs come from a model run node by node in ONNX Runtime."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnxfuse._errors import InputError, OnnxfuseError
from onnxfuse._graph.load import load_model
from onnxfuse._graph.onnx_runtime import open_session, run_session
from onnxfuse._report.wording import shapes_text
from onnxfuse._verify import golden_data
from onnxfuse._verify.generated_inputs import guess_inputs
from onnxfuse._verify.golden_data import DataSet
from onnxfuse._verify.tolerance import Tolerance


def signature(arguments: Iterable[Any]) -> dict[str, str]:
    return {argument.name: argument.type for argument in arguments}


def input_signature(session: Any) -> dict[str, str]:
    """Of ONNX Runtime's session or of ours."""
    return signature([*session.get_inputs(), *session.get_overridable_initializers()])


class Reference:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._model = load_model(path)
        self._session = open_session(path, optimize=False)

    def on_stored_inputs(self, folders: Iterable[Path]) -> Iterator[DataSet]:
        for folder in folders:
            inputs = golden_data.read_values(folder, "input", input_signature(self._session))
            try:
                outputs = self._run(inputs)
            except OnnxfuseError as error:
                raise InputError(f"{self._path} does not run on the inputs in {folder}: {error}") from error
            yield DataSet(folder.name, inputs, outputs, golden_data.read_tolerance(folder))

    def on_generated_inputs(self, shapes: Mapping[str, Sequence[int]]) -> DataSet:
        """Use the first guess that the model accepts and answers with more than NaN."""
        runnable: list[DataSet] = []
        errors: list[OnnxfuseError] = []
        for inputs in guess_inputs(self._model, shapes):
            try:
                outputs = self._run(inputs)
            except OnnxfuseError as error:
                errors.append(error)
                continue
            sizes = shapes_text({name: value.shape for name, value in inputs.items()})
            data_set = DataSet(f"generated inputs ({sizes})", inputs, outputs, Tolerance())
            if any(map(shows_something, outputs.values())):
                return data_set
            runnable = runnable or [data_set]
        if runnable:
            return runnable[0]
        raise InputError(
            f"{self._path} rejects every generated input, so pass real ones with --data: {errors[0]}"
        )

    def _run(self, inputs: dict[str, Any]) -> dict[str, Any]:
        names = list(signature(self._session.get_outputs()))
        return dict(zip(names, run_session(self._session, names, inputs), strict=True))


def shows_something(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(shows_something, value))
    return value is not None and bool(np.any(value == value))
