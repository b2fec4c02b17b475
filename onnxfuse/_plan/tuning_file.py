"""The file that `onnxfuse tune` writes. docs/file-format.md describes it."""

import logging
import os
from collections.abc import Collection
from pathlib import Path
from typing import TypedDict

from onnxfuse._plan.tuning import Place, Tuning
from onnxfuse._support.errors import InputError
from onnxfuse._support.json_files import read_versioned
from onnxfuse._target_api.target import Target, same_hardware

FORMAT_VERSION = 1
_MOST_BYTES = 2**26

_log = logging.getLogger("onnxfuse")


class TunedKernel(TypedDict):
    function: str
    kind: str
    extents: list[int]
    settings: dict[str, object]


class TuningFile(TypedDict):
    format_version: int
    gpu: str
    arch: str
    precision: str
    shapes: list[dict[str, list[int]]]
    schedules: list[TunedKernel]
    left_to_onnx_runtime: list[str]


def read_tuning_file(path: str | os.PathLike[str]) -> TuningFile:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"tuning must be the path of a file from onnxfuse tune, not {type(path).__name__}")
    if os.path.isfile(path) and Path(path).stat().st_size > _MOST_BYTES:  # noqa: PTH113
        raise InputError(f"{path} is not a tuning file: it is larger than {_MOST_BYTES >> 20} MiB")
    return read_versioned(Path(path), TuningFile, "tuning file", FORMAT_VERSION)


def as_file(tuning: Tuning, gpu: str, arch: str, precision: str) -> TuningFile:
    return TuningFile(
        format_version=FORMAT_VERSION,
        gpu=gpu,
        arch=arch,
        precision=precision,
        shapes=[{name: list(shape) for name, shape in one.items()} for one in tuning.shapes],
        schedules=[
            TunedKernel(
                function=x.function, kind=x.kind, extents=list(x.extents), settings=dict(tuning.schedules[x])
            )
            for x in sorted(tuning.schedules)
        ],
        left_to_onnx_runtime=sorted(tuning.left_to_onnx_runtime),
    )


def tuning_in(file: TuningFile) -> Tuning:
    schedules = {
        Place(x["function"], x["kind"], tuple(x["extents"])): x["settings"] for x in file["schedules"]
    }
    return Tuning(schedules, frozenset(file["left_to_onnx_runtime"]), file["shapes"])


def is_for(file: TuningFile, arch: str, precision: str) -> bool:
    return same_hardware(file["arch"], arch) and file["precision"] == precision


def tuning_for(file: TuningFile | None, target: Target, precision: str, functions: Collection[str]) -> Tuning:
    """A file that does not fit costs only speed, so a deployment that moves to another GPU goes on."""
    if file is None or not target.is_tunable:
        return Tuning()
    arch = target.machine.arch
    tuning = tuning_in(file)
    if not is_for(file, arch, precision):
        _log.warning(
            "the tuning file is not used: it is for %r at %r, and this session is for %r at %r",
            *(file["arch"], file["precision"], arch, precision),
        )
        return Tuning()
    named = tuning.places.keys() | tuning.left_to_onnx_runtime
    if named and named.isdisjoint(functions):
        _log.warning("the tuning file names none of this model's fused ops; tune the model again")
    return tuning
