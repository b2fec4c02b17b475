"""`onnxfuse.patch_onnxruntime`: the sessions that other packages open run on onnxfuse.

It wraps `__init__` of ONNX Runtime's own class, which also reaches subclasses and names imported earlier.
A session that onnxfuse takes is given a subclass of its class, whose methods call ours. So it goes on
working once the patch is undone, and no other session pays for a check at each run.
"""

import functools
import logging
import operator
import os
import types
from collections.abc import Callable, Mapping
from typing import Any, Self

from onnxfuse._graph.io.built import BuiltModelError
from onnxfuse._graph.onnx_runtime import cuda_provider_works, import_runtime, is_opening_stock_session
from onnxfuse._runtime.ort_api.arguments import Arguments
from onnxfuse._runtime.ort_api.io_binding import IOBinding
from onnxfuse._runtime.ort_api.providers import CPU, CUDA, options_by_provider
from onnxfuse._runtime.session import InferenceSession
from onnxfuse._support.errors import InputError, UnavailableError
from onnxfuse._support.locks import global_lock
from onnxfuse._targets.registry import cuda_available

_log = logging.getLogger("onnxfuse")
_lock = global_lock()
_patches: list["Patch"] = []  # those in force, of which the last counts
_originals: dict[type, Callable[..., None]] = {}  # the `__init__` of each class that is wrapped


class Patch:
    """Leaving its `with` block undoes it."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._settings = settings

    def undo(self) -> None:
        """Later sessions are ONNX Runtime's again. Those that are open stay on onnxfuse."""
        with _lock:
            if self in _patches:
                _patches.remove(self)
            if not _patches:
                for cls, original in list(_originals.items()):
                    # If another library has wrapped ours since, ours stays and passes every call on.
                    if getattr(vars(cls)["__init__"], "__wrapped__", None) is original:
                        cls.__init__ = _originals.pop(cls)  # type: ignore[misc]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def patch_onnxruntime(
    *, device: str = "auto", precision: str | None = None, threads: int | None = None
) -> Patch:
    """Make each `onnxruntime.InferenceSession` that any thread opens from now on run on onnxfuse.

    The arguments are those of `InferenceSession`. With "auto", the session's providers choose the device.
    A model or a setting that onnxfuse cannot take stays with ONNX Runtime, and a warning says why.
    """
    settings: dict[str, Any] = {"device": device, "precision": precision, "threads": threads}
    Arguments(**settings)  # raises now, and not as a warning at each session
    runtime, patch = import_runtime(), Patch(settings)
    with _lock:
        for cls, wrap in ((runtime.InferenceSession, _session_init), (runtime.IOBinding, _binding_init)):
            if cls not in _originals:
                _originals[cls] = cls.__init__
                cls.__init__ = functools.wraps(cls.__init__)(wrap(cls.__init__))
        _patches.append(patch)
    return patch


def _session_init(original: Callable[..., None]) -> Callable[..., None]:
    def init(self: Any, *positional: Any, **keywords: Any) -> None:
        patches = [] if is_opening_stock_session() else _patches[-1:]
        if patches and (ours := _opened(patches[0]._settings, *positional, **keywords)):
            self.__class__ = _subclass(self.__class__, _session_class())
            self.onnxfuse, self._model_path = ours, ours._model_path
        else:
            original(self, *positional, **keywords)

    return init


def _binding_init(original: Callable[..., None]) -> Callable[..., None]:
    """For callers that write `IOBinding(session)`, and not `session.io_binding()`."""

    def init(self: Any, session: Any) -> None:
        if isinstance(ours := getattr(session, "onnxfuse", session), InferenceSession):
            self.__class__ = _subclass(self.__class__, _binding_class())
            IOBinding.__init__(self, ours)
        else:
            original(self, session)

    return init


def _opened(
    settings: Mapping[str, Any],
    path_or_bytes: Any,
    sess_options: Any = None,
    providers: Any = None,
    provider_options: Any = None,
    **keywords: Any,
) -> InferenceSession | None:
    """None if ONNX Runtime is to run it. Like ONNX Runtime, this ignores keywords that it does not know."""
    if not isinstance(path_or_bytes, str | bytes | os.PathLike):
        return None
    try:
        # A GPU that only ONNX Runtime can use beats our cpu device.
        wants_gpu = CUDA in options_by_provider(providers, provider_options)
        keeps_gpu = wants_gpu and not cuda_available() and cuda_provider_works()
        ours = InferenceSession(
            path_or_bytes,
            sess_options=import_runtime().SessionOptions() if sess_options is None else sess_options,
            providers=providers or [CPU],
            provider_options=provider_options if providers else None,
            enable_fallback=not keeps_gpu and keywords.get("enable_fallback", True),
            read_config_from_model=keywords.get("read_config_from_model", False),
            **settings,
        )
        if ours._device is None:
            raise UnavailableError("the cpu device has no kernels")
    except BuiltModelError:
        return None
    # A fault of ours must not break a program that ONNX Runtime can serve.
    except Exception as error:
        name = "a model" if isinstance(path_or_bytes, bytes) else repr(os.fspath(path_or_bytes))
        _log.warning("%s stays with ONNX Runtime: %s", name, error)
        return None
    return ours


@functools.cache
def _subclass(cls: type, replacement: type) -> type:
    """`cls`, with `replacement` between it and ONNX Runtime's class, so that its overrides still count."""
    bases = (replacement,) if issubclass(replacement, cls) else (cls, replacement)
    members = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "_unpatched_class": cls}
    return types.new_class(cls.__name__, bases, exec_body=lambda body: body.update(members))


@functools.cache
def _binding_class() -> type:
    return type("IOBinding", (IOBinding, import_runtime().IOBinding), {})


@functools.cache
def _session_class() -> type:
    """It holds our session and does not inherit from it, since a subclass may set any attribute."""
    stock: Any = import_runtime().InferenceSession

    class Forwarder(stock):
        def __init__(self, *positional: Any, **keywords: Any) -> None:
            """Reached only when an open session is initialized again."""
            del self.onnxfuse
            self.__class__ = self._unpatched_class
            stock.__init__(self, *positional, **keywords)

        def __reduce_ex__(self, protocol: Any) -> Any:
            """For a subclass that can be pickled. Later protocols would insist on the object's own class."""
            maker, arguments, *rest = super().__reduce_ex__(1)
            maker, *arguments = (self._unpatched_class if x is type(self) else x for x in (maker, *arguments))
            return maker, tuple(arguments), *rest

    for name in dir(stock):
        if not name.startswith("_"):
            setattr(Forwarder, name, _forwarded(name))
    for name in ("_providers", "_provider_options"):
        setattr(Forwarder, name, property(operator.attrgetter(f"onnxfuse.{name}")))
    return Forwarder


def _forwarded(name: str) -> Callable[..., Any]:
    def method(self: Any, *positional: Any, **keywords: Any) -> Any:
        if (ours := getattr(self.onnxfuse, name, None)) is None:
            raise InputError(f"this session runs on onnxfuse, which has no {name}")
        try:
            return ours(*positional, **keywords)
        except InputError as error:
            raise _invalid_argument()(*error.args) from error

    return method


@functools.cache
def _invalid_argument() -> type[Exception]:
    """A patched package catches ONNX Runtime's error, and cannot be taught ours."""
    theirs = import_runtime().capi.onnxruntime_pybind11_state.InvalidArgument
    return type("InvalidArgument", (InputError, theirs), {})
