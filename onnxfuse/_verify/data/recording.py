"""Writes data sets in ONNX's test layout."""

import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from onnx import numpy_helper

from onnxfuse._support.errors import InputError
from onnxfuse._support.scratch import scratch_folder
from onnxfuse._verify.data.golden_data import DataSet

GENERATED_MARK = "GENERATED.txt"


def record(data_set: DataSet, parent: Path, input_names: list[str]) -> Path:
    """Write atomically to the first free `test_data_set_N`. Golden data is never overwritten."""
    parent.mkdir(parents=True, exist_ok=True)
    with scratch_folder(parent) as scratch:
        (own := scratch / "data").mkdir()
        _write_values(own, "input", data_set.inputs, input_names)
        _write_values(own, "output", data_set.outputs, list(data_set.outputs))
        if data_set.contents is not None:
            (own / GENERATED_MARK).write_text(
                "These inputs were generated, so they cannot calibrate a model.\n"
            )
        folders = (parent / f"test_data_set_{number}" for number in itertools.count())
        return own.rename(next(x for x in folders if not x.exists()))


def _write_values(folder: Path, role: str, values: Mapping[str, Any], names: list[str]) -> None:
    for name, value in values.items():
        if isinstance(value, np.ndarray):
            message: Any = numpy_helper.from_array(value, name)
        elif isinstance(value, list) and all(isinstance(x, np.ndarray) for x in value):
            message = numpy_helper.from_list(value, name)
        elif value is None:
            message = numpy_helper.from_optional(None, name)
        else:
            raise InputError(
                f"the {role} {name!r} cannot be recorded: it is neither a tensor nor a list of them"
            )
        (folder / f"{role}_{names.index(name)}.pb").write_bytes(message.SerializeToString())
