"""Every use of ONNX Runtime, which is imported only when first needed."""

import contextlib
import ctypes
import functools
import io
import os
import re
import sys
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxfuse._graph.copying import copy_model
from onnxfuse._graph.edges import nested_graphs, root_graphs
from onnxfuse._graph.extract import extract
from onnxfuse._graph.io.encode import contents, encode_inline, fits_in_one_file
from onnxfuse._graph.io.load import load_model
from onnxfuse._graph.io.save import save_model
from onnxfuse._graph.names import make_names_unique
from onnxfuse._graph.schemas import schema_of
from onnxfuse._graph.tensors import byte_count, from_bytes, raw_bytes
from onnxfuse._support.errors import InputError, OnnxfuseError, UnavailableError
from onnxfuse._support.scratch import temporary_folder

__all__ = [
    "cannot",
    "cuda_provider_listed",
    "cuda_provider_works",
    "extract",
    "import_runtime",
    "is_opening_stock_session",
    "listed_providers",
    "open_cuda_session",
    "open_session",
    "run_session",
    "stock_session",
    "to_array",
    "to_ort_value",
]

_FATAL_ONLY = 4
# The types that NumPy has only through ml_dtypes, by ONNX Runtime's names. Its `run` converts none rightly.
_EXTENDED_TYPES = {
    f"tensor({dtype.name.lower()})": dtype
    for dtype in ir.DataType
    if dtype != ir.DataType.UNDEFINED and dtype.numpy().type.__module__ == "ml_dtypes"
}
_open_sessions: weakref.WeakSet[Any] = weakref.WeakSet()
_is_opening = ContextVar("is_opening", default=False)


def _keep_inherited_sessions() -> None:
    """Leak a forked child's sessions, since closing one waits for threads that the child lacks."""
    for session in _open_sessions:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_keep_inherited_sessions)


def open_session(
    model: ir.Model | onnx.ModelProto | Path,
    *,
    optimize: bool,
    threads: int | None = None,
    providers: Sequence[Any] = ("CPUExecutionProvider",),
    shares_cores: bool = False,
    as_it_is: bool = False,
) -> Any:
    """An `onnxruntime.InferenceSession`, with all of its graph optimizations or with none.

    `as_it_is` mends nothing, so a file or a proto fails just as it would for a user of ONNX Runtime.
    """
    runtime = import_runtime()
    options = runtime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    levels = runtime.GraphOptimizationLevel
    options.graph_optimization_level = levels.ORT_ENABLE_ALL if optimize else levels.ORT_DISABLE_ALL
    options.intra_op_num_threads = threads or 0
    if shares_cores:  # or its threads spin on after each run
        options.add_session_config_entry("session.force_spinning_stop", "1")
    start = functools.partial(stock_session, options=options, providers=providers)
    if not isinstance(model, ir.Model):
        try:
            return start(model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model))
        except Exception as error:
            if as_it_is:
                raise cannot("load", error) from error
        # It may only be too large, too new or behind links. If it is broken, `load_model` says so best.
        model = load_model(model)
    model = copy_model(model)
    make_names_unique(model.graph)  # the bodies of fused ops repeat the nodes that they share
    while True:
        try:
            with _serialized(model) as source:
                return start(source)
        except (OnnxfuseError, MemoryError):
            raise
        except Exception as error:
            if not _lower_versions(model, str(error)):
                raise cannot("load", error) from error


def stock_session(
    source: bytes | str, options: Any, providers: Sequence[Any] = ("CPUExecutionProvider",)
) -> Any:
    """ONNX Runtime's own session, even under `patch_onnxruntime`. It raises ONNX Runtime's errors."""
    token = _is_opening.set(True)
    try:
        # With its fallback on, a failure is printed to stdout and retried on another provider.
        session = import_runtime().InferenceSession(
            source, options, providers=list(providers), enable_fallback=False
        )
    finally:
        _is_opening.reset(token)
    _open_sessions.add(session)
    return session


def is_opening_stock_session() -> bool:
    """Whether this thread is inside `stock_session`."""
    return _is_opening.get()


def run_session(
    session: Any, output_names: Sequence[str] | None, feeds: Mapping[str, Any], options: Any = None
) -> list[Any]:
    """As `session.run`, but arrays of bfloat16 and the other ml_dtypes go in and come out too."""
    types = {output.name: output.type for output in session.get_outputs()}
    names = list(output_names or (output.name for output in session.get_outputs()))
    try:
        fed = {name: _feedable(value) for name, value in feeds.items()}
        if not any(types.get(name) in _EXTENDED_TYPES for name in names):
            return list(session.run(names, fed, options))
        # Only `run` gives sequences and maps, and only `run_with_ort_values` the extended types.
        tensors = [name for name in names if types.get(name, "").startswith("tensor(")]
        others = [name for name in names if name not in tensors]
        results = dict(zip(others, session.run(others, fed, options), strict=True)) if others else {}
        wrap = import_runtime().OrtValue.ortvalue_from_numpy
        fed = {name: wrap(value) if isinstance(value, np.ndarray) else value for name, value in fed.items()}
        results.update(
            zip(tensors, map(to_array, session.run_with_ort_values(tensors, fed, options)), strict=True)
        )
        return [results[name] for name in names]
    except MemoryError:
        raise
    except Exception as error:
        raise cannot("run", error) from error


def listed_providers() -> list[str]:
    return list(import_runtime().get_available_providers())


@functools.cache
def cuda_provider_listed() -> bool:
    """Whether this build has the CUDA provider. Only a session's `get_providers` tells that it works."""
    runtime = import_runtime()
    if "CUDAExecutionProvider" not in runtime.get_available_providers():
        return False
    # It prints what it cannot find, and stdout is for results.
    with contextlib.redirect_stdout(io.StringIO()):
        runtime.preload_dlls()
    return True


def open_cuda_session(model: ir.Model | onnx.ModelProto, options: Mapping[str, str], **settings: Any) -> Any:
    """As `open_session`, on the CUDA provider with these `options`."""
    if cuda_provider_listed():
        providers = [("CUDAExecutionProvider", dict(options)), "CPUExecutionProvider"]
        session = open_session(model, providers=providers, **settings)
        # The provider may be listed though its libraries are missing.
        if "CUDAExecutionProvider" in session.get_providers():
            return session
    raise UnavailableError("it is not active")


def cuda_provider_works() -> bool:
    """Whether it runs a kernel of its own and one of cuDNN's. Neither is looked for until a node runs."""
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 13]>
        g (float[1, 3, 1, 1] x) => (float[1, 3, 1, 1] y) { r = Relu(x) y = LRN<size = 3>(r) }""")
    try:
        run_session(open_cuda_session(model, {}, optimize=False), None, {"x": np.ones((1, 3, 1, 1), "f")})
    except (InputError, UnavailableError):
        return False
    return True


def import_runtime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    first = "onnxruntime" not in sys.modules
    try:
        import onnxruntime
    except ImportError as error:
        raise UnavailableError(f"ONNX Runtime cannot be imported ({error}); reinstall onnxfuse") from error
    # The level is the whole process's, so a program that has its own use for ONNX Runtime keeps its choice.
    if first:
        onnxruntime.set_default_logger_severity(_FATAL_ONLY)
    return onnxruntime


@contextlib.contextmanager
def _serialized(model: ir.Model) -> Iterator[bytes | str]:
    if fits_in_one_file(model):
        yield b"".join(contents(encode_inline(model)))
        return
    with temporary_folder() as folder:
        save_model(model, folder / "model.onnx")
        yield str(folder / "model.onnx")


def _lower_versions(model: ir.Model, complaint: str) -> bool:
    """Declare the older version that ONNX Runtime asks for, if the model then means the same."""
    found = re.search(r"max supported IR version: (\d+)", complaint)
    if found and int(found[1]) < model.ir_version:
        # A new IR version adds types and fields; a model that uses one still fails.
        model.ir_version = int(found[1])
        return True
    found = re.search(r"support for domain ai\.onnx is till opset (\d+)", complaint)
    if not found or int(found[1]) >= model.opset_imports.get("", 0):
        return False
    for root in root_graphs(model):
        for node in (node for graph in nested_graphs(root) for node in graph if node.domain == ""):
            schema = schema_of(node, root.opset_imports)
            if schema is None or schema.since_version > int(found[1]):
                return False
        if root.opset_imports.get("", 0) > onnx.defs.onnx_opset_version():
            return False
        root.opset_imports[""] = min(int(found[1]), root.opset_imports.get("", int(found[1])))
    return True


def _feedable(value: Any) -> Any:
    if not isinstance(value, np.ndarray | np.generic):
        return value
    array = np.require(value, requirements=["C", "A"])
    return to_ort_value(array) if array.dtype.type.__module__ == "ml_dtypes" else array


def to_ort_value(array: np.ndarray) -> Any:
    """A copy that ONNX Runtime owns."""
    tensor = ir.Tensor(np.require(array, requirements=["C", "A"]))
    fed = import_runtime().OrtValue.ortvalue_from_shape_and_type(list(array.shape), int(tensor.dtype))
    if array.size:
        content = np.frombuffer(raw_bytes(tensor), np.uint8)
        ctypes.memmove(fed.data_ptr(), content.ctypes.data, content.size)
    return fed


def to_array(value: Any) -> np.ndarray:
    """A copy of an OrtValue on the CPU."""
    dtype = _EXTENDED_TYPES.get(value.data_type())
    if dtype is None:
        return np.array(value.numpy())
    content = np.empty(byte_count(dtype, value.shape()), np.uint8)
    if content.size:
        ctypes.memmove(content.ctypes.data, value.data_ptr(), content.size)
    return from_bytes(content.data, dtype, value.shape()).numpy()


def cannot(verb: str, error: Exception) -> InputError:
    """ONNX Runtime's `error` on one line. `verb` is "load" or "run"."""
    message = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", " ".join(str(error).split()))
    # The place in ONNX Runtime's own source, with the C++ signature that follows it.
    message = re.sub(
        r"\S+\.(?:cc|h|cpp):\d+ (?:[^()]*?::[^()]*\(.*?\)(?: const)?(?: \[with .*?\])? )?", "", message
    )
    return InputError(f"ONNX Runtime cannot {verb} the model: {message[:500] or type(error).__name__}")
