"""The cache of fused models, which spares a later session on the same file simplifying and fusing it.

An entry is the fused model with its fused ops inlined. The weights that fusing left alone are not in it: it
refers to them where they lie in the original's files. So it is found by the original's path, and used only if
all of those files still have the digests that it records.
"""

import contextlib
import functools
import hashlib
import importlib.util
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from onnxfuse._fusion.format.file_format import FusedOp, expand_fused_ops, label_nodes
from onnxfuse._graph.io.encode import encode_referring
from onnxfuse._graph.io.external_data import release_mapped_pages
from onnxfuse._graph.io.load import load_model
from onnxfuse._graph.io.model_files import ModelFiles
from onnxfuse._runtime.ort_api.metadata import ModelMetadata
from onnxfuse._support.errors import ExhaustedError, InputError
from onnxfuse._support.parallel import meanwhile
from onnxfuse._toolchain.cache import find_binaries, most_bytes, store_binary

_SECTION = "models"
_FEWEST_NODES = 100  # a smaller model is fused as quickly as it is found
_MOST_BYTES_PER_NODE = 2**20  # hashing that much takes as long as fusing a node
_MOST_OF_THE_CACHE = 1 / 4  # for one entry, with the weights that fusing computed
_CHUNK_BYTES = 2**23


class Original(NamedTuple):
    """What a session needs of a model, and fusing changes."""

    metadata: ModelMetadata
    weight_names: list[str]


class Stored(NamedTuple):
    model: ir.Model
    original: Original


def find_fused(files: ModelFiles) -> Stored | None:
    (entry,) = find_binaries(_SECTION, [_key(files)])
    if entry is None:
        return None
    details = entry.details
    try:
        contents = {location: files.content_of(location) for location in details["digests"]}
        with _hashing(contents) as digests:
            model = load_model(files.with_model(entry.binary))
            if digests() != details["digests"]:
                return None
    except InputError:  # loading the original will say so, if the fault is its own
        return None
    return Stored(model, Original(ModelMetadata(**details["metadata"]), details["weight_names"]))


def fuse_and_store(
    files: ModelFiles, model: ir.Model, original: Original, fuse: Callable[[ir.Model], list[FusedOp]]
) -> list[FusedOp]:
    """`model` is from `files`, and `fuse` leaves its fused ops expanded."""
    contents, nodes = files.contents, sum(1 for _ in model.graph.all_nodes())
    if nodes < max(_FEWEST_NODES, sum(map(len, contents.values())) / _MOST_BYTES_PER_NODE):
        return fuse(model)
    with _hashing(contents) as digests:
        fused_ops = fuse(model)
        details = {**original._asdict(), "metadata": asdict(original.metadata), "digests": digests()}
    for fused_op in fused_ops:
        label_nodes(fused_op)
    most = int(_MOST_OF_THE_CACHE * most_bytes())
    with contextlib.suppress(InputError, ExhaustedError):  # a session can do without
        if encoded := encode_referring(model, contents, most):
            files.require_unchanged()
            store_binary(_SECTION, [_key(files)], encoded, details)
    return expand_fused_ops(model)  # which takes the labels off


@contextlib.contextmanager
def _hashing(contents: Mapping[str, memoryview]) -> Iterator[Callable[[], dict[str, str]]]:
    """On other cores. The yielded function waits for the digests."""
    chunks = [(name, at) for name, content in contents.items() for at in range(0, len(content), _CHUNK_BYTES)]

    def digest(chunk: tuple[str, int]) -> bytes:
        name, at = chunk
        found = hashlib.sha256(contents[name][at : at + _CHUNK_BYTES]).digest()
        release_mapped_pages()
        return found

    def digests() -> dict[str, str]:
        wholes = {name: hashlib.sha256() for name in contents}
        for (name, _), part in zip(chunks, parts, strict=True):
            wholes[name].update(part)
        return {name: x.hexdigest() for name, x in wholes.items()}

    with meanwhile(digest, chunks) as parts:
        yield digests


def _key(files: ModelFiles) -> object:
    return [str(files.path.absolute()), _fuser()]


@functools.cache
def _fuser() -> list[str]:
    """Our source, so that an edited checkout counts too, and the versions of what it calls."""
    walk = os.walk(Path(__file__).parents[1])
    paths = sorted(Path(folder, name) for folder, _, names in walk for name in names if name.endswith(".py"))
    # It folds constants. This file has its version, and is read far sooner than imported.
    if (runtime := importlib.util.find_spec("onnxruntime")) and runtime.origin:
        paths.append(Path(runtime.origin))
    source = hashlib.sha256(b"".join(map(Path.read_bytes, paths)))
    return [source.hexdigest(), np.__version__, onnx.__version__, ir.__version__]
