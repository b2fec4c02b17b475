"""`onnxfuse.InferenceSession`."""

import contextlib
import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfuse._distributed.membership import opening
from onnxfuse._distributed.world import DEFAULT_TIMEOUT
from onnxfuse._fusion.format.file_format import default_precision, expand_fused_ops, is_fused
from onnxfuse._graph.io.spill import set_weights_aside
from onnxfuse._graph.onnx_runtime import open_session, run_session
from onnxfuse._graph.tensors import owned, replace_tensors
from onnxfuse._optimize.pipeline import Options, fuse
from onnxfuse._plan.tuning_file import TuningFile, read_tuning_file
from onnxfuse._runtime.debug.headroom import Headroom
from onnxfuse._runtime.engine import Engine, Outcome, Visit
from onnxfuse._runtime.feeds import Inputs
from onnxfuse._runtime.interpreter import Interpreter
from onnxfuse._runtime.values import ValueInfo, is_on_gpu, on_host, value_info
from onnxfuse._support.errors import InputError
from onnxfuse._support.locks import ProcessLock
from onnxfuse._support.precision import checked_precision
from onnxfuse._target_api.device import Device
from onnxfuse._target_api.target import precision_on
from onnxfuse._targets.registry import gpu_target, open_rank, open_session_device, resolve_device


@dataclass(frozen=True)
class Stats:
    launches: int = 0  # of the last run; moving its inputs in and its outputs out is not counted
    fallback_nodes: int = 0  # nodes that ONNX Runtime ran in the last run, however often
    kernels: int = 0  # distinct compiled kernels that are loaded


_stats = functools.lru_cache(maxsize=64)(Stats)  # a frozen dataclass is slow to make


class InferenceSession:
    """Runs a model, with the interface of `onnxruntime.InferenceSession`. A plain model is optimized first.

    `device` is "cuda", "emulator", "cpu" or "auto". `precision` overrides the fused file's default.
    `threads` limits the cpu device's threads, and ONNX Runtime's.
    Threads may share a session. On "cpu" with `threads=1` their runs proceed side by side.
    `arch` is the architecture to emulate, or "sm_90a" for Hopper's own kernels. `tuning` is the path of a
    file from `onnxfuse tune`.

    A model with collectives is one rank's, and every rank opens and runs its own in step. `{rank}` in `path`
    stands for the rank's number. A rank that waits `rank_timeout` seconds for another gives up.
    """

    def __init__(
        self,
        path: Any,
        device: str = "auto",
        precision: str | None = None,
        threads: int | None = None,
        *,
        arch: str | None = None,
        tuning: str | os.PathLike[str] | None = None,
        rank_timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        if threads is not None and (not isinstance(threads, int | np.integer) or threads < 1):
            raise InputError(f"threads must be a whole number from 1 up, not {threads!r}")
        if arch is not None:
            gpu_target(arch)
        tuning_file = None if tuning is None else read_tuning_file(tuning)
        if not isinstance(rank_timeout, int | float) or not rank_timeout > 0:
            raise InputError(f"rank_timeout must be a number of seconds above 0, not {rank_timeout!r}")
        self._rank_timeout = rank_timeout
        with opening(path, rank_timeout) as (model, self._world):
            self.device = resolve_device(device)
            self._open(model, precision, None if threads is None else int(threads), arch, tuning_file)

    def _open(
        self,
        model: ir.Model,
        precision: str | None,
        threads: int | None,
        arch: str | None,
        tuning_file: TuningFile | None,
    ) -> None:
        self._device: Device | None
        if self._world:
            self._device, streams = open_rank(self.device, arch, threads, self._world)
        else:
            self._device, streams = open_session_device(self.device, arch, threads), None
        if not is_fused(model):
            fuse(model, None, {}, Options(leaves_windows_open=True))
        self.precision = checked_precision(default_precision(model) if precision is None else precision)
        if self._world:
            self._world.agree([f"the precision {self._arithmetic}"])
        self.stats = Stats()
        self._expanded_model, self._graph = model, model.graph
        self._last_visits: list[Visit] = []
        if self._device is None:
            expand_fused_ops(model)
            # Its optimizations change the results of some valid models.
            self._onnx_runtime = open_session(model, optimize=False, threads=threads)
        else:
            # Weights are packed when a plan first needs them, which may be days from now.
            if self._device.shares_host_memory:
                set_weights_aside(model)
            else:
                replace_tensors(model, owned)
            interpreter = Interpreter(self._device, streams)
            self._engine = Engine(model, interpreter, self._arithmetic, threads, tuning_file)
            # Ranks must meet each other's runs in one order.
            takes_turns = self._world or not self._device.runs_concurrently
            self._turn = ProcessLock() if takes_turns else contextlib.nullcontext()
        self._inputs, self._all_outputs = Inputs(model.graph.inputs, self._device), list(model.graph.outputs)

    @property
    def _arithmetic(self) -> str:
        """The precision that the device really computes at."""
        return precision_on(self._device.target, self.precision) if self._device else "fp32"

    def get_inputs(self) -> list[ValueInfo]:
        return [value_info(value) for value in self._graph.inputs if value.const_value is None]

    def get_overridable_initializers(self) -> list[ValueInfo]:
        return [value_info(value) for value in self._graph.inputs if value.const_value is not None]

    def get_outputs(self) -> list[ValueInfo]:
        return list(map(value_info, self._graph.outputs))

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Any]:
        """The named outputs, or all. They are CuPy arrays if any input is on the GPU, else NumPy arrays."""
        if self._world is None:
            return self._results(output_names, input_feed)
        self._world.timeout = self._rank_timeout
        with self._world.together("the end of a run"):
            return self._results(output_names, input_feed)

    def _results(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Any]:
        outputs = self._all_outputs if output_names is None else self._outputs(output_names)
        try:
            return self._computed(outputs, input_feed)
        except InputError as error:
            self._inputs.blame_sizes(input_feed, error)  # raises a clearer one if it can
            raise

    def _computed(self, outputs: Sequence[ir.Value], input_feed: Mapping[str, Any]) -> list[Any]:
        if self._device is None:
            feeds = {value.name or "": fed for value, fed in self._inputs.checked(input_feed).items()}
            results = run_session(self._onnx_runtime, [value.name or "" for value in outputs], feeds)
            self.stats = Stats(fallback_nodes=sum(node.op_type != "Constant" for node in self._graph))
            return results
        to_host = not any(map(is_on_gpu, input_feed.values()))
        with self._turn, self._device.active():
            outcome = self._run(input_feed, to_host)
            results = outcome.values
            if outputs is not self._all_outputs:
                results = list(map(dict(zip(self._all_outputs, results, strict=True)).__getitem__, outputs))
            return list(map(on_host, results)) if to_host else self._device.to_device(results)

    def _run(self, input_feed: Mapping[str, Any], to_host: bool) -> Outcome:
        outcome = self._engine.run(self._inputs.checked(input_feed), to_host)
        self._last_visits, kernels = outcome.visits, self._engine.interpreter.loader.kernels
        self.stats = _stats(outcome.launches, len(outcome.fallback_nodes), len(kernels))
        return outcome

    def _outputs(self, names: Sequence[str]) -> list[ir.Value]:
        by_name = {value.name: value for value in self._graph.outputs}
        if isinstance(names, str):
            raise InputError(f"output_names must be a list of names or None, not the string {names!r}")
        for name in names:
            if name not in by_name:
                raise InputError(
                    f"there is no output {name!r}; the outputs are {', '.join(map(repr, by_name))}"
                )
        return [by_name[name] for name in names] or self._all_outputs

    def _measure_headroom(self) -> Headroom | None:
        """What later runs will note their largest float16 value in. bfloat16 has float32's range."""
        if self._arithmetic != "fp16":
            return None
        self._engine.headroom = headroom = Headroom()
        return headroom
