"""`onnxfuse.InferenceSession`."""

import contextlib
import functools
import gc
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from onnxfuse._distributed.membership import opening
from onnxfuse._distributed.streamed_commands import Streams
from onnxfuse._distributed.world import World
from onnxfuse._fusion.format.file_format import FusedOp, default_precision, expand_fused_ops, is_fused
from onnxfuse._graph.caches import Cache
from onnxfuse._graph.io.load import open_files, path_of
from onnxfuse._graph.io.model_files import ModelFiles
from onnxfuse._graph.io.spill import set_weights_aside
from onnxfuse._graph.onnx_runtime import open_session, run_session
from onnxfuse._graph.tensors import owned, replace_tensors
from onnxfuse._optimize.pipeline import Options, fuse
from onnxfuse._plan.tuning_file import read_tuning_file
from onnxfuse._runtime.debug.headroom import Headroom
from onnxfuse._runtime.engine import Engine, Outcome
from onnxfuse._runtime.feeds import Inputs
from onnxfuse._runtime.fused_cache import Original, find_fused, fuse_and_store
from onnxfuse._runtime.interpreter import Interpreter
from onnxfuse._runtime.ort_api.arguments import Arguments, read_arguments
from onnxfuse._runtime.ort_api.custom_ops import refuse_custom_ops
from onnxfuse._runtime.ort_api.interface import OrtInterface
from onnxfuse._runtime.ort_api.metadata import metadata_of
from onnxfuse._runtime.ort_api.providers import DeviceChoice, choose_device
from onnxfuse._runtime.ort_api.run_options import termination_check
from onnxfuse._runtime.ort_api.session_options import apply_session_options, thread_limit, weight_names
from onnxfuse._runtime.partition_cache import Visit
from onnxfuse._runtime.values import is_on_gpu, on_host
from onnxfuse._support.errors import BusyError, InputError
from onnxfuse._support.files import is_rank_pattern
from onnxfuse._support.gc import collector_paused
from onnxfuse._support.locks import ProcessLock
from onnxfuse._target_api.device import Device
from onnxfuse._target_api.target import precision_on
from onnxfuse._targets.registry import open_rank, open_session_device

_CHECKER = "onnxfuse._runtime.checker"
_Opened = tuple[DeviceChoice, Device | None, Streams | None]


@dataclass(frozen=True)
class Stats:
    launches: int = 0  # of the last run; moving its inputs in and its outputs out is not counted
    fallback_nodes: int = 0  # nodes that ONNX Runtime ran in the last run, however often
    kernels: int = 0  # distinct compiled kernels that are loaded


_stats = functools.lru_cache(maxsize=64)(Stats)  # a frozen dataclass is slow to make


class InferenceSession(OrtInterface):
    """Runs a model, with the interface of `onnxruntime.InferenceSession`. A plain model is optimized first.

        InferenceSession(path, device="auto", precision=None, threads=None, *, arch, tuning, rank_timeout)
        InferenceSession(path_or_bytes, sess_options=None, providers=None, provider_options=None)

    Either form takes the other's arguments as keywords. A setting that cannot be honoured is refused.

    `device` is "cuda", "emulator", "cpu" or "auto", which leaves the choice to `providers` if there are any.
    `precision` overrides the fused file's default.
    `threads` limits the cpu device's threads, and ONNX Runtime's.
    Threads may share a session. On "cpu" with `threads=1` their runs proceed side by side.
    `arch` is the architecture to emulate, or "sm_90" to do without Hopper's own kernels. `tuning` is the
    path of a file from `onnxfuse tune`.

    A model with collectives is one rank's, and every rank opens and runs its own in step. `{rank}` in `path`
    stands for the rank's number. A rank that waits `rank_timeout` seconds for another gives up.
    """

    def __init__(self, *positional: Any, **keywords: Any) -> None:
        source, arguments = read_arguments(positional, keywords)
        self._arguments, self._threads = arguments, arguments.threads and int(arguments.threads)
        self._model_path = os.fspath(source) if isinstance(source, str | os.PathLike) else None
        self._tuning_file = None if arguments.tuning is None else read_tuning_file(arguments.tuning)
        self._world: World | None = None
        path = path_of(source)
        files = open_files(path) if path and not is_rank_pattern(path) else None
        with collector_paused():
            stored = find_fused(files) if files else None
            if stored and not self._apply_options(*stored):
                opened = self._open_device(choose_device(arguments))
                self._adopt(stored.model, expand_fused_ops(stored.model), opened, files)
            else:
                self._open_original(files or source, files)

    def _open_original(self, source: Any, files: ModelFiles | None) -> None:
        with opening(source, self._arguments.rank_timeout) as (model, self._world):
            original = Original(metadata_of(model), weight_names(model))
            has_overrides = self._apply_options(model, original)
            opened = self._open_device(choose_device(self._arguments))
            if is_fused(model):
                fused_ops = expand_fused_ops(model)
            elif files and not has_overrides and not self._world:
                fused_ops = fuse_and_store(files, model, original, _fuse)
            else:
                fused_ops = _fuse(model)
            self._adopt(model, fused_ops, opened, files)

    def _apply_options(self, model: ir.Model, original: Original) -> bool:
        """Whether they override a dimension, which the model is then to be fused for."""
        self._metadata, options = original.metadata, self._arguments.sess_options
        if options is None:
            return False
        refuse_custom_ops(model)
        has_overrides = apply_session_options(options, model, original.weight_names)
        self._threads = self._threads or thread_limit(options)
        return has_overrides

    def _adopt(
        self, model: ir.Model, fused_ops: list[FusedOp], opened: _Opened, files: ModelFiles | None
    ) -> None:
        self._fused_ops, self._expanded_model, self._graph = fused_ops, model, model.graph
        self._places = {value.name: place for place, value in enumerate(model.graph.outputs)}
        self._has_defaults = bool(self.get_overridable_initializers())
        gc.collect(0)  # what fusing has left would keep the original weights alive
        if files:
            files.require_unchanged()  # reading a truncated file would end the process
        self._start(*opened)
        if files:
            files.require_unchanged()

    def _open_device(self, choice: DeviceChoice) -> _Opened:
        """With the choice that it came to. There is no device for a CPU without a compiler."""
        arch, threads = self._arguments.arch, self._threads
        if self._world:
            if choice.gpu is not None:
                raise InputError("a rank cannot take a device_id: make its GPU the current one")
            return choice, *open_rank(choice.name, arch, threads, self._world, _CHECKER)
        try:
            return choice, open_session_device(choice.name, arch, threads, _CHECKER, choice.gpu), None
        except BusyError as error:
            if not choice.may_use_cpu:
                raise
            logging.getLogger("onnxfuse").warning("the model runs on the cpu device: %s", error)
        return self._open_device(DeviceChoice(name="cpu"))

    def _start(self, choice: DeviceChoice, device: Device | None, streams: Streams | None) -> None:
        """Sets the session's state last, so that a failure leaves it on the device that it had."""
        model, threads, precision = self._expanded_model, self._threads, self._arguments.precision
        if precision is None:
            precision = default_precision(model)
            precision = "fp32" if precision == "tf32" and not choice.allows_tf32 else precision
        arithmetic = precision_on(device.target, precision) if device else "fp32"
        if self._world:
            self._world.agree([f"the precision {arithmetic}"])
        # Weights are packed when a plan first needs them, which may be days from now.
        if device is None or device.shares_host_memory:
            set_weights_aside(model)
        else:
            replace_tensors(model, owned)
        if device is None:
            # Its optimizations change the results of some valid models.
            self._onnx_runtime = open_session(model, optimize=False, threads=threads)
        else:
            interpreter = Interpreter(device, streams)
            self._engine = Engine(model, interpreter, arithmetic, threads, self._tuning_file, self._fused_ops)
        self._choice, self._device, self.device = choice, device, choice.name
        self.precision, self._arithmetic = precision, arithmetic  # the latter is what the device computes at
        # Ranks must meet each other's runs in one order.
        takes_turns = device and (self._world or not device.runs_concurrently)
        self._turn = ProcessLock() if takes_turns else contextlib.nullcontext()
        self._inputs, self.stats = Inputs(model.graph.inputs, device), Stats()
        self._last_visits: list[Visit] = []

    def _move(self, arguments: Arguments) -> None:
        if (choice := choose_device(arguments)) != self._choice:
            if self._world:
                raise InputError("a rank cannot move to another device: open a new session")
            self._start(*self._open_device(choice))
        self._arguments = arguments

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """The named outputs, or all. They are CuPy arrays if any input is one, or another DLPack tensor on
        the GPU, and else NumPy arrays.
        """
        return self._run_with_caches(output_names, input_feed, run_options, frozenset())

    def _run_with_caches(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any,
        in_place: frozenset[Cache],
    ) -> list[Any]:
        if self._world is None:
            return self._results(output_names, input_feed, run_options, in_place)
        self._world.timeout = self._arguments.rank_timeout
        with self._world.together("the end of a run"):
            return self._results(output_names, input_feed, run_options, in_place)

    def _results(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any,
        in_place: frozenset[Cache],
    ) -> list[Any]:
        places = None if output_names is None else self._output_places(output_names)
        checkpoint = None if run_options is None else termination_check(run_options, self._has_defaults)
        try:
            if self._device is None:
                return self._results_of_onnx_runtime(places, input_feed)
            is_host = self._device.array_type is None
            to_host = is_host or not any(map(is_on_gpu, input_feed.values()))
            with self._turn, self._device.active():
                results = self._run(input_feed, to_host, checkpoint, in_place).values
                results = list(map(results.__getitem__, places)) if places else results
                if is_host:
                    return results
                return list(map(on_host, results)) if to_host else self._device.to_device(results)
        except InputError as error:
            self._inputs.blame_sizes(input_feed, error)  # raises a clearer one if it can
            raise

    def _results_of_onnx_runtime(self, places: list[int] | None, input_feed: Mapping[str, Any]) -> list[Any]:
        outputs = [self._graph.outputs[x] for x in places] if places else self._graph.outputs
        feeds = {value.name or "": fed for value, fed in self._inputs.checked(input_feed).items()}
        results = run_session(self._onnx_runtime, [value.name or "" for value in outputs], feeds)
        self.stats = Stats(fallback_nodes=sum(node.op_type != "Constant" for node in self._graph))
        return results

    def _run(
        self,
        input_feed: Mapping[str, Any],
        to_host: bool,
        checkpoint: Callable[[], None] | None = None,
        in_place: frozenset[Cache] = frozenset(),
    ) -> Outcome:
        outcome = self._engine.run(feeds := self._inputs.checked(input_feed), to_host, checkpoint, in_place)
        if (interpreter := self._engine.interpreter).new_partitions:
            self._engine.look_ahead(feeds)
        self._last_visits, kernels = outcome.visits, interpreter.loader.kernels
        self.stats = _stats(outcome.launches, len(outcome.fallback_nodes), len(kernels))
        return outcome

    def _output_places(self, names: Sequence[str]) -> list[int]:
        if isinstance(names, str):
            raise InputError(f"output_names must be a list of names or None, not the string {names!r}")
        try:
            return list(map(self._places.__getitem__, names))
        except KeyError as error:
            known = ", ".join(map(repr, self._places))
            raise InputError(f"there is no output {error.args[0]!r}; the outputs are {known}") from None

    def _measure_headroom(self) -> Headroom | None:
        """What later runs will note their largest float16 value in. bfloat16 has float32's range."""
        if self._arithmetic != "fp16":
            return None
        self._engine.headroom = headroom = Headroom()
        return headroom


def _fuse(model: ir.Model) -> list[FusedOp]:
    fuse(model, None, {}, Options(is_reported=False, leaves_windows_open=True))
    return expand_fused_ops(model)
