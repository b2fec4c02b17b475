"""Load a model from any source as a private, checked and sorted `ir.Model`."""

import contextlib
import logging
import os
import re
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxfuse._graph.copying import copy_model
from onnxfuse._graph.edges import nested_graphs, root_graphs
from onnxfuse._graph.io.built import BUILD_KEY, built_models_in, refusal
from onnxfuse._graph.io.densify import densified
from onnxfuse._graph.io.encode import first_cause
from onnxfuse._graph.io.external_data import FILES_KEY, DataFiles, external_files, release_mapped_pages
from onnxfuse._graph.io.foreign_types import disguised
from onnxfuse._graph.io.limits import require_within_limits
from onnxfuse._graph.io.model_files import ModelFiles
from onnxfuse._graph.io.read_file import Parsed, file_content, parse_bytes, read_file
from onnxfuse._graph.io.validate import sort_nodes, validate
from onnxfuse._graph.names import make_names_unique
from onnxfuse._graph.tensors import labelled_like, replace_tensors, unpacked
from onnxfuse._support.errors import InputError

__all__ = ["MappedPath", "external_files", "load_model", "open_files", "path_of"]

_LARGE_BYTES = 2**18


@dataclass(frozen=True)
class MappedPath:
    """A model file whose weights are read where they lie, as external data always is.

    That saves copying them, but the file must not change while the model is in use.
    """

    path: Path

    def __fspath__(self) -> str:
        return os.fspath(self.path)


def load_model(source: Any, *, may_be_built: bool = False) -> ir.Model:
    """Load a path, bytes, a ModelProto, an `ir.Model` or a graphsurgeon Graph, and leave it unchanged."""
    files = source if isinstance(source, ModelFiles) else None
    path = files.path if files else path_of(source)
    if path and built_models_in(path):
        raise refusal(path)
    with _loading(path):
        model = copy_model(source) if isinstance(source, ir.Model) else _deserialize(*_parse(source, path))
    if BUILD_KEY in model.metadata_props and not may_be_built:
        raise refusal(path)
    with _loading(path):
        data_files = files.data if files else DataFiles(path)
        replace_tensors(model, lambda tensor: _own(tensor, data_files))
        model.meta[FILES_KEY] = frozenset(external_files(model))
        _settle_ir_version(model)
        for graph in root_graphs(model):
            _shorten_default_domain(graph)
            make_names_unique(graph)
        validate(model)
        for graph in root_graphs(model):
            sort_nodes(graph)
    return model


def path_of(source: Any) -> Path | None:
    return Path(os.fsdecode(source)) if isinstance(source, str | os.PathLike) else None


def open_files(path: Path) -> ModelFiles:
    if built_models_in(path):
        raise refusal(path)
    with _loading(path):
        return ModelFiles(path, file_content(path))


@contextlib.contextmanager
def _loading(path: Path | None) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        message = f"cannot load {'the model' if path is None else path}: {error}"
        raise InputError(" ".join(message.splitlines())) from error


def _parse(source: Any, path: Path | None) -> Parsed:
    if isinstance(source, ModelFiles):
        return parse_bytes(source.model)
    if path is not None:
        return read_file(path) if isinstance(source, MappedPath) else _with_copied_weights(*read_file(path))
    if isinstance(source, bytes | bytearray | memoryview):
        return _with_copied_weights(*parse_bytes(memoryview(source).cast("B")))
    if isinstance(source, onnx.ModelProto):
        return source, {}
    # Whoever holds such a graph has imported the package already.
    graphsurgeon = sys.modules.get("onnx_graphsurgeon")
    if graphsurgeon is not None and isinstance(source, graphsurgeon.Graph):
        try:
            return graphsurgeon.export_onnx(source.copy(), do_type_check=False), {}
        except Exception as error:
            raise InputError(f"graphsurgeon cannot export it: {_summary(error)}") from error
    raise InputError(
        f"expected a path, bytes, a ModelProto, an ir.Model or a gs.Graph, not {type(source).__name__}"
    )


def _with_copied_weights(proto: onnx.ModelProto, weights: dict[str, memoryview]) -> Parsed:
    """A copy is aligned, is freed on its own, and stays as it is if the file is rewritten."""
    copies = {}
    for name, content in weights.items():
        copies[name] = np.frombuffer(content, np.uint8).copy().data.toreadonly()
        if len(content) >= _LARGE_BYTES:
            release_mapped_pages()
    return proto, copies


def _deserialize(proto: onnx.ModelProto, weights: dict[str, memoryview]) -> ir.Model:
    if not proto.HasField("graph"):
        raise InputError("it has no graph")
    require_within_limits(proto)
    proto = disguised(densified(proto))
    # onnx-ir would keep the last of each without a word.
    for kind, entries in (("input", proto.graph.input), ("initializer", proto.graph.initializer)):
        for name, count in Counter(entry.name for entry in entries).items():
            if count > 1:
                raise InputError(f"it has {count} {kind}s named {name!r}")
    for tensor in proto.graph.initializer:
        for entry in (x for x in tensor.external_data if x.key in ("offset", "length")):
            if not re.fullmatch(r"\s*[-+]?[0-9]{1,30}\s*", str(entry.value)):
                raise InputError(f"tensor {tensor.name!r} has {entry.value!r} for its data's {entry.key}")
    try:
        with _silenced("onnx_ir.serde"):
            model = ir.serde.deserialize_model(proto)
    except Exception as error:
        raise InputError(f"it is malformed or unsupported: {_summary(error)}") from error
    for name, value in model.graph.initializers.items():
        if name in weights and isinstance(value.const_value, ir.serde.TensorProtoTensor):
            value.const_value = unpacked(value.const_value, weights[name])
    return model


@contextlib.contextmanager
def _silenced(name: str) -> Iterator[None]:
    """Drop a logger's records: what onnx-ir only warns of, `validate` reports as an error."""

    def drop(record: logging.LogRecord) -> bool:
        return False

    logging.getLogger(name).addFilter(drop)
    try:
        yield
    finally:
        logging.getLogger(name).removeFilter(drop)


def _summary(error: BaseException) -> str:
    cause = first_cause(error)
    return str(cause).partition("\n")[0].partition(". ")[0][:200] or type(cause).__name__


def _own(tensor: ir.TensorProtocol, data_files: DataFiles) -> ir.TensorProtocol:
    """The tensor with its size checked, and with no tie left to the message that it came in."""
    if isinstance(tensor, ir.ExternalTensor):
        return data_files.map(tensor)
    if isinstance(tensor, ir.serde.TensorProtoTensor):
        return unpacked(tensor)
    if isinstance(tensor, ir.StringTensor):
        strings = list(tensor.string_data())
        if len(strings) != tensor.size:
            raise InputError(f"tensor {tensor.name!r} holds {len(strings)} strings, but needs {tensor.size}")
        return labelled_like(ir.StringTensor(strings, shape=tensor.shape), tensor)
    return tensor


def _settle_ir_version(model: ir.Model) -> None:
    """Up to IR 3 every initializer had to be an input; from IR 4 that would make it overridable."""
    # Exporters run ahead of the installed onnx, and the next version only adds types and optional fields.
    if model.ir_version > onnx.IR_VERSION + 1:
        raise InputError(
            f"it has ONNX's format version {model.ir_version}, "
            f"but the installed onnx has {onnx.IR_VERSION}: upgrade onnx"
        )
    if model.ir_version >= 4:
        return
    if model.ir_version < 1:
        raise InputError("it has no IR version")
    model.ir_version = 4
    for graph in nested_graphs(model.graph):
        fed = [value for value in graph.inputs if not value.is_initializer()]
        graph.inputs.clear()
        graph.inputs.extend(fed)


def _shorten_default_domain(root: ir.Graph) -> None:
    if "ai.onnx" in root.opset_imports:
        root.opset_imports.setdefault("", root.opset_imports.pop("ai.onnx"))
    for graph in nested_graphs(root):
        for node in graph:
            if node.domain == "ai.onnx":
                node.domain = ""
