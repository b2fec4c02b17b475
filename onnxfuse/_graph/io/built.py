"""Recognize what `onnxfuse build` wrote. Its weights are packed for its library, which alone can run it."""

import contextlib
from pathlib import Path

from onnxfuse._graph.io.read_file import read_file
from onnxfuse._support.errors import InputError

BUILD_KEY = "onnxfuse.build"  # in the metadata: a JSON object that says what was built


class BuiltModelError(InputError):
    """A built model was given where a fused or a plain one is needed."""


def refusal(path: Path | None) -> BuiltModelError:
    return BuiltModelError(
        f"{path or 'the model'} is the output of `onnxfuse build`, which runs only in ONNX Runtime with its "
        "library registered: give the fused model or the original"
    )


def built_models_in(folder: Path) -> list[Path]:
    with contextlib.suppress(OSError):
        return sorted(filter(is_built_file, folder.glob("*.onnx")))
    return []


def is_built_file(path: Path) -> bool:
    with contextlib.suppress(InputError, OSError):  # whoever loads it will say what is wrong with it
        return path.is_file() and any(x.key == BUILD_KEY for x in read_file(path)[0].metadata_props)
    return False
