"""A folder with a wrong fused op and its data, which fails `onnxfuse verify` by itself."""

import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import onnx_ir as ir

from onnxfuse._fusion.format.file_format import Record, label_nodes, mark
from onnxfuse._graph.io.load import load_model
from onnxfuse._graph.io.save import save_model
from onnxfuse._runtime.session import InferenceSession
from onnxfuse._runtime.values import dtype_of
from onnxfuse._support.errors import InputError
from onnxfuse._support.json_files import json_bytes
from onnxfuse._support.scratch import scratch_folder
from onnxfuse._verify.comparison import Comparison
from onnxfuse._verify.data.golden_data import REPRODUCER_MARK, DataSet
from onnxfuse._verify.data.recording import record
from onnxfuse._verify.diagnosis.wrong_kernel import Checker, Unit
from onnxfuse._verify.pieces import Piece
from onnxfuse._verify.tolerance import Tolerance

_MOST_WIDENINGS = 2
_OWN_FILES = re.compile(
    rf"model\.onnx(\.data)?|data\.json|{REPRODUCER_MARK}|test_data_set_0(/(in|out)put_\d+\.pb)?"
)


def write_reproducer(
    checker: Checker, unit: Unit, folder: Path, open_alike: Callable[[ir.Model], InferenceSession]
) -> bool:
    """False, with nothing written, if the fault does not show in a small model."""
    for fused_op in checker.seen.fused_ops:
        label_nodes(fused_op)
    for piece in _pieces(checker, unit):
        try:
            model, expected = _fused_model(checker, piece), checker.expected(piece)
            outputs = open_alike(model).run(None, checker.feeds(piece))
        except InputError:
            continue
        if faults := [x for x in checker.judged(outputs, piece) if x.mismatch]:
            named = {value.name or "": x for value, x in zip(piece.outputs, expected, strict=True)}
            _write(folder, model, DataSet("", checker.feeds(piece), named, Tolerance()), faults)
            return True
    return False


def _pieces(checker: Checker, unit: Unit) -> Iterator[Piece]:
    """The op alone, then with its neighbours, which decide its tensors' layouts and so its kernel."""
    yield checker.piece(unit.outputs)
    inputs = {x: set(checker.piece(x.outputs).inputs) for x in checker.units}
    chosen = [unit]
    for _ in range(_MOST_WIDENINGS):
        read, made = set.union(*(inputs[x] for x in chosen)), {value for x in chosen for value in x.outputs}
        chosen = [x for x in checker.units if x in chosen or read.intersection(x.outputs) or made & inputs[x]]
        read = set.union(*(inputs[x] for x in chosen))
        results = [
            value for x in chosen for value in x.outputs if value not in read or value.is_graph_output()
        ]
        yield checker.piece(results, [value for x in chosen for value in x.outputs])


def _fused_model(checker: Checker, piece: Piece) -> ir.Model:
    """The piece as a fused model. The same sizes stay symbolic, since a kernel's code depends on that."""
    seen, model, names = checker.seen, load_model(checker.model(piece)), dict[object, str]()
    own = [*model.graph.inputs, *model.graph.outputs]
    for value, source in zip(own, piece.inputs + piece.outputs, strict=True):
        array = seen.values[source]
        sizes = seen.shapes.get(source, array.shape)
        value.type = ir.TensorType(dtype_of(array) or ir.DataType.UNDEFINED)
        value.shape = ir.Shape(
            [x if isinstance(x, int) else names.setdefault(x, f"size{len(names)}") for x in sizes]
        )
    shapes = {name: list(x.shape) for name, x in checker.feeds(piece).items()}
    mark(model, checker.precision, Record(shapes, len(piece.nodes), 0, {}, []))
    return model


def _write(folder: Path, model: ir.Model, data_set: DataSet, faults: list[Comparison]) -> None:
    if folder.exists() and not (folder / REPRODUCER_MARK).is_file():
        raise InputError(f"will not replace {folder}: it is not a reproducer")
    if added := [x for x in folder.rglob("*") if not _OWN_FILES.fullmatch(x.relative_to(folder).as_posix())]:
        raise InputError(f"will not replace {folder}: {added[0].name} was added to it")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with scratch_folder(folder.parent) as scratch:
        (own := scratch / "new").mkdir()
        save_model(model, own / "model.onnx")
        record(data_set, own, list(data_set.inputs))
        # Half the fault, which may be less than an ordinary tolerance.
        finite = (x for x in faults if x.largest_error and not x.non_finite)
        tolerances = {x.name: {"rtol": 0, "atol": (x.largest_error or 0) / 2} for x in finite}
        (own / "data.json").write_bytes(json_bytes({"outputs": tolerances}))
        (own / REPRODUCER_MARK).write_text(
            "onnxfuse verify wrote this. The expected outputs are those of model.onnx in ONNX Runtime,\n"
            "and onnxfuse gave others. It holds weights and activations of the model that was verified.\n"
        )
        shutil.rmtree(folder, ignore_errors=True)
        own.rename(folder)


def folder_name(model: Path, unit_name: str) -> str:
    stem = model.absolute().parent.name + "-" + model.stem
    return (
        "-".join(re.sub(r"[^A-Za-z0-9_]+", "-", x)[-48:].strip("-") for x in (stem, unit_name)).strip("-")
        or "model"
    )
