"""The inputs that a model is timed on, and whether two runs on them agree."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnxfuse._fusion.format.file_format import expand_fused_ops, is_fused, read_record
from onnxfuse._graph.io.load import load_model
from onnxfuse._graph.tracing.example_shapes import Shapes, default_context, example_trace, input_shapes
from onnxfuse._runtime.session import InferenceSession
from onnxfuse._runtime.values import on_host
from onnxfuse._support.errors import InputError
from onnxfuse._verify.built.session import BuiltSession, UnusableWeightsError
from onnxfuse._verify.comparison import compare
from onnxfuse._verify.data import golden_data
from onnxfuse._verify.data.generated_inputs import guess_inputs
from onnxfuse._verify.reference import input_signature, shows_something, signature
from onnxfuse._verify.tolerance import NEGLIGIBLE, Setting, Tolerance

Feeds = dict[str, Any]


def feeds_to_time(
    path: Path, session: InferenceSession | BuiltSession, shapes: Shapes, data: Path | None
) -> list[Feeds]:
    """The data sets of `data`, or else a made-up one, at `shapes` or at those that the report assumes."""
    if data is not None:
        if shapes:
            raise InputError("--data has its own shapes: leave out --shape")
        return stored_inputs(path, session, data)
    model = load_model(path)
    if is_fused(model):
        shapes = shapes or read_record(model).shapes
        expand_fused_ops(model)
    complaint = "its outputs are constant or all NaN"
    for guess in guess_inputs(
        model, input_shapes(example_trace(model, default_context(model), shapes).trace)
    ):
        try:
            if shows_something(session.run(None, feeds := guess.feeds(0))):
                return [feeds]
        except UnusableWeightsError:
            raise
        except InputError as error:
            complaint = str(error)
    raise InputError(f"{path} does not take made-up inputs, so pass real ones with --data: {complaint}")


def stored_inputs(path: Path, session: InferenceSession | BuiltSession, data: Path) -> list[Feeds]:
    signatures = input_signature(session), signature(session.get_outputs())
    places = golden_data.data_sets_named(data)
    return [golden_data.read_data_set(x, *signatures, path, with_outputs=False).inputs for x in places]


def on_device(session: InferenceSession, feeds: Feeds) -> Feeds:
    if (device := session._device) is None:
        return feeds
    plain = {name: x for name, x in feeds.items() if is_plain_array(x)}
    with device.active():
        return feeds | dict(zip(plain, device.to_device(list(plain.values())), strict=True))


def is_plain_array(x: Any) -> bool:
    """Whether CuPy and ONNX Runtime's binding both take it."""
    return (
        isinstance(x, np.ndarray)
        and x.size > 0
        and x.dtype.kind in "biuf"
        and x.dtype.type.__module__ == "numpy"
    )


def disagreement(
    outputs: Mapping[str, Any], expected: Mapping[str, Any], precision: str, settings: Iterable[Setting] = ()
) -> str | None:
    """The first, by the tolerance of `onnxfuse verify`."""
    tolerance = Tolerance(precision=precision, negligible=NEGLIGIBLE).with_settings(settings)
    found = (
        x
        for name, value in expected.items()
        for x in compare(name, on_host(outputs.get(name)), on_host(value), tolerance)
    )
    return next((f"{x.name}: {x.mismatch}" for x in found if x.mismatch), None)


def named_outputs(session: Any, outputs: Sequence[Any]) -> dict[str, Any]:
    return dict(zip((x.name for x in session.get_outputs()), outputs, strict=True))
