"""Run one model on a device and compare its outputs with the expected ones."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from onnxfuse import InferenceSession
from onnxfuse._errors import InputError
from onnxfuse._fusion.file_format import is_fused
from onnxfuse._graph.load import load_model
from onnxfuse._runtime.devices import cuda_available
from onnxfuse._verify import golden_data
from onnxfuse._verify.comparison import Comparison, compare
from onnxfuse._verify.golden_data import DataSet
from onnxfuse._verify.reference import Reference, input_signature, signature
from onnxfuse._verify.results import Run, Verification


def verify_model(
    model: Path,
    *,
    against: Path | None = None,
    data: Path | None = None,
    device: str | None = None,
    precision: str | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    arch: str | None = None,
    tuning: Path | None = None,
) -> Verification:
    """Expected values come from `against` if it is given, else from golden data, else from `model` itself.

    `shapes` asks for generated inputs of those shapes, even where data sets lie beside the model.
    """
    folders = [] if shapes else _find_data_sets(model, against, data)
    device = device or ("cuda" if cuda_available() else "emulator")
    session = InferenceSession(model, device=device, precision=precision, arch=arch, tuning=tuning)

    data_sets: Iterable[DataSet]
    if folders and against is None:
        source = "golden data"
        data_sets = (_read_golden(folder, session) for folder in folders)
    else:
        reference = Reference(against or model)
        source = _describe_reference(model, against)
        data_sets = (
            reference.on_stored_inputs(folders) if folders else [reference.on_generated_inputs(shapes or {})]
        )
    headroom = session._measure_headroom()
    runs = [_run(session, data_set) for data_set in data_sets]
    return Verification(model, source, session.device, session.precision, runs, headroom)


def _find_data_sets(model: Path, against: Path | None, data: Path | None) -> list[Path]:
    if data is not None:
        return golden_data.data_sets_named(data)
    return golden_data.data_sets_in(model.parent) or golden_data.data_sets_in((against or model).parent)


def _describe_reference(model: Path, against: Path | None) -> str:
    if against is not None:
        return f"{against} in unoptimized ONNX Runtime"
    if is_fused(load_model(model)):
        return (
            "its own function bodies in unoptimized ONNX Runtime, as there is no golden data; "
            "this checks the kernels only, and --against ORIGINAL checks the whole optimization"
        )
    return "the same file in unoptimized ONNX Runtime, as there is no golden data"


def _read_golden(folder: Path, session: InferenceSession) -> DataSet:
    inputs = golden_data.read_values(folder, "input", input_signature(session))
    outputs = golden_data.read_values(folder, "output", signature(session.get_outputs()))
    return DataSet(folder.name or str(folder), inputs, outputs, golden_data.read_tolerance(folder))


def _run(session: InferenceSession, data_set: DataSet) -> Run:
    try:
        values = session.run(None, data_set.inputs)
    except InputError as error:
        raise InputError(f"{data_set.name}: {error}") from error
    ours = dict(zip(signature(session.get_outputs()), values, strict=True))
    precision = "fp32" if session.device == "cpu" else session.precision
    tolerance = dataclasses.replace(data_set.tolerance, precision=precision)
    comparisons = []
    for name, expected in data_set.outputs.items():
        if name in ours:
            comparisons += compare(name, ours[name], expected, tolerance)
        else:
            comparisons.append(Comparison(name, 0, "the model has no such output"))
    unchecked = [name for name in ours if name not in data_set.outputs]
    return Run(data_set.name, comparisons, unchecked, session.stats.launches, session.stats.fallback_nodes)
