"""A built model in stock ONNX Runtime, with its library registered."""

import contextlib
import itertools
import re
import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from onnxfuse._build.built_model import op_type_of
from onnxfuse._graph.io.save import save_model
from onnxfuse._graph.onnx_runtime import (
    cannot,
    cuda_provider_works,
    import_runtime,
    run_session,
    stock_session,
)
from onnxfuse._support.errors import InputError, OnnxfuseError
from onnxfuse._support.precision import keeps_float32
from onnxfuse._support.scratch import temporary_folder
from onnxfuse._verify.built.files import BuiltModel
from onnxfuse._verify.reference import seed_random_ops

_FATAL_ONLY = 4
_OWN_NODES = "onnxfuse_partition_"  # the name of each starts so
# In the library's messages. In the body of an If or a Loop, they may come only with a run.
_DAMAGED_WEIGHTS = re.compile(r"the weights are .*")
_UNSUITABLE_MACHINE = re.compile(
    r"(this processor|this GPU|the GPU|the NVIDIA driver|this library was built for) .*"
)
# Not read as JSON, since ONNX Runtime does not escape a node's name.
_NODE_EVENT = re.compile(r'"name" *: *"(.*)_kernel_time".*"op_name" *: *"([^"]*)"')


class UnusableWeightsError(InputError):
    """No other inputs would fare better."""


class Profile(NamedTuple):
    calls: Counter[int]  # of the library, by partition
    fallback_nodes: int  # that ONNX Runtime ran, however often


class BuiltSession:
    """`is_repeatable` seeds random ops as the reference's are, and starts them anew at each run."""

    def __init__(self, built: BuiltModel, threads: int | None = None, is_repeatable: bool = False) -> None:
        self._run_options: Any = None
        self.built, self._threads = built, threads
        self._is_seeded = is_repeatable and seed_random_ops(built.model)
        op_types = {x.op_type for x in built.model.graph.all_nodes()}
        self.partitions = list(itertools.takewhile(lambda x: op_type_of(x) in op_types, itertools.count()))
        self.is_on_cuda_provider = built.device == "cuda" and cuda_provider_works()
        self.providers: list[Any] = ["CPUExecutionProvider"]
        if self.is_on_cuda_provider:
            use_tf32 = str(int(not keeps_float32(built.precision)))
            self.providers.insert(0, ("CUDAExecutionProvider", {"use_tf32": use_tf32}))
        self._session = self._open()

    def get_inputs(self) -> list[Any]:
        return list(self._session.get_inputs())

    def get_overridable_initializers(self) -> list[Any]:
        return list(self._session.get_overridable_initializers())

    def get_outputs(self) -> list[Any]:
        return list(self._session.get_outputs())

    def run(self, output_names: Sequence[str] | None, feeds: Mapping[str, Any]) -> list[Any]:
        try:
            session = self._open() if self._is_seeded else self._session
            return run_session(session, output_names, feeds, self._run_options)
        except InputError as error:
            raise self._explained(error) from error

    @contextlib.contextmanager
    def limited_to(self, seconds: float) -> Iterator[None]:
        """Stops its runs once that time is up, since a Loop need not end on made-up inputs."""
        self._run_options = options = import_runtime().RunOptions()
        (timer := threading.Timer(seconds, setattr, (options, "terminate", True))).start()
        try:
            yield
        except InputError as error:
            if options.terminate:
                raise OnnxfuseError(f"a run had not ended after {seconds:g} seconds") from error
            raise
        finally:
            timer.cancel()
            self._run_options = None

    def profile(self, feeds: Mapping[str, Any]) -> Profile:
        """What ONNX Runtime's profiler sees of a run, in a new session, since a profile ends only once."""
        with temporary_folder() as folder:
            session = self._open(folder / "profile")
            try:
                run_session(session, None, feeds)
            finally:
                path = Path(session.end_profiling())
            events = _NODE_EVENT.findall(path.read_text(encoding="utf-8", errors="replace"))
        ran = Counter(op_type for _, op_type in events)
        return Profile(
            calls=+Counter({x: ran[op_type_of(x)] for x in self.partitions}),
            fallback_nodes=len({name for name, _ in events if not name.startswith(_OWN_NODES)}),
        )

    def _open(self, profile: Path | None = None) -> Any:
        options = import_runtime().SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = _FATAL_ONLY, self._threads or 0
        if profile:
            options.enable_profiling, options.profile_file_prefix = True, str(profile)
        with contextlib.ExitStack() as stack:
            path = self.built.path
            if self._is_seeded:
                save_model(self.built.model, path := stack.enter_context(temporary_folder()) / path.name)
            try:
                # A bare name would be looked for on the library path.
                options.register_custom_ops_library(str(self.built.library.absolute()))
                return stock_session(str(path), options, self.providers)
            except MemoryError:
                raise
            except Exception as error:
                raise self._explained(cannot("load", error)) from error

    def _explained(self, error: InputError) -> OnnxfuseError:
        if found := _DAMAGED_WEIGHTS.search(str(error)):
            return UnusableWeightsError(f"{self.built.library} refuses {self.built.path}: {found[0]}")
        if found := _UNSUITABLE_MACHINE.search(str(error)):
            return OnnxfuseError(f"{self.built.library} cannot run here: {found[0]}")
        return error
