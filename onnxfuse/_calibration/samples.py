"""The user's data sets: some to calibrate on, and the rest to prove the result."""

import hashlib
import pickle
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxfuse._calibration.goal import is_float
from onnxfuse._report.render.wording import counted
from onnxfuse._support.errors import InputError
from onnxfuse._verify.data.golden_data import DataSet, data_sets_named, read_data_set
from onnxfuse._verify.data.recording import GENERATED_MARK
from onnxfuse._verify.reference import Reference, shows_something

FEWEST_SETS = 16
_MOST_CALIBRATION_SETS = 32


class Samples:
    """Expected outputs always come from the original in unoptimized ONNX Runtime."""

    def __init__(self, model: ir.Model, name: str, data: Path) -> None:
        self._data, places = data, data_sets_named(data)
        if generated := next((x for x in places if (x / GENERATED_MARK).exists()), None):
            raise InputError(f"{generated} holds generated inputs, which say nothing of real ones' ranges")
        self._require_enough(len(places), "")
        self._reference = Reference(model, Path(name), is_renamed=True)
        distinct = list({_digest(self._inputs_at(x)): x for x in places}.values())
        self._require_enough(len(distinct), "different ")
        # Spread over all, since the files may be sorted by class, speaker or length.
        count = min(len(distinct) // 2, _MOST_CALIBRATION_SETS)
        chosen = {number * len(distinct) // count for number in range(count)}
        self.calibration = [self._with_outputs(distinct[x]) for x in sorted(chosen)]
        self._held_out = [x for number, x in enumerate(distinct) if number not in chosen]
        self.held_out_count = len(self._held_out)
        values = [x for one in self.calibration for x in one.outputs.values()]
        tensors = (x for value in values for x in (value if isinstance(value, list) else [value]))
        if not any(is_float(x) and shows_something(x) for x in tensors):
            raise InputError(
                f"on the inputs in {data} the model gives no varying floating-point output for a tolerance "
                "to apply to; if it ends in ArgMax or the like, make the scores its output instead"
            )

    def held_out(self) -> Iterator[DataSet]:
        """One at a time, since there may be any number."""
        return map(self._with_outputs, self._held_out)

    @property
    def typical(self) -> DataSet:
        """The calibration set of median size."""
        by_size = sorted(self.calibration, key=lambda one: sum(map(np.prod, _shapes_of(one).values())))
        return by_size[len(by_size) // 2]

    def typical_shapes(self) -> dict[str, list[int]]:
        defaults = self._reference.model.graph.initializers
        return {name: x for name, x in _shapes_of(self.typical).items() if name not in defaults}

    def _require_enough(self, count: int, adjective: str) -> None:
        if count < FEWEST_SETS:
            raise InputError(
                f"{self._data} holds {counted(count, adjective + 'data set')}, which is too little: it takes "
                f"{FEWEST_SETS} to calibrate on half and prove the result on the rest, and 64 are better. "
                "Each .npz file or test_data_set folder is one, however large its batch"
            )

    def _inputs_at(self, place: Path) -> DataSet:
        reference = self._reference
        stored = read_data_set(place, reference.inputs, reference.outputs, place, with_outputs=False)
        return replace(stored, outputs={})

    def _with_outputs(self, place: Path) -> DataSet:
        return self._reference.on_stored_inputs(self._inputs_at(place))


def _shapes_of(data_set: DataSet) -> dict[str, list[int]]:
    return {name: list(x.shape) for name, x in data_set.inputs.items() if isinstance(x, np.ndarray)}


def _digest(data_set: DataSet) -> bytes:
    return hashlib.sha256(pickle.dumps(sorted(data_set.inputs.items()))).digest()
