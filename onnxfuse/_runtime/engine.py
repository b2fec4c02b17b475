"""Take a model through its partitions, fallbacks, Ifs and Loops on one device."""

import logging
import os
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, Protocol

import numpy as np
import onnx_ir as ir

from onnxfuse._emulator.errors import SanitizerError
from onnxfuse._fusion.format.file_format import FusedOp, always_windows, expand_fused_ops
from onnxfuse._graph.caches import Cache
from onnxfuse._graph.control_flow import ControlFlow, If
from onnxfuse._graph.edges import reads
from onnxfuse._graph.passes.constants import constant_values
from onnxfuse._graph.tracing.example_shapes import default_context
from onnxfuse._ops.contrib.collectives import is_collective
from onnxfuse._plan.options import CompileOptions
from onnxfuse._plan.partition import Fallback, Partition
from onnxfuse._plan.program import Program
from onnxfuse._plan.tuning_file import TuningFile, tuning_for
from onnxfuse._plan_ir.host_expr import Sizes
from onnxfuse._report.render.wording import counted
from onnxfuse._runtime.control_flow import drive
from onnxfuse._runtime.debug.headroom import Headroom
from onnxfuse._runtime.executable import Binding
from onnxfuse._runtime.interpreter import Interpreter
from onnxfuse._runtime.loader import UncompilableError
from onnxfuse._runtime.ort_fallback import FallbackRunner
from onnxfuse._runtime.padding import find_padding, imagined_padding
from onnxfuse._runtime.partition_cache import LoadedPartition, PartitionCache, Visit
from onnxfuse._runtime.recording import Histories, History, Recording
from onnxfuse._runtime.values import spec_of
from onnxfuse._support.caches import LruCache

_MOST_PROGRAMS = 16  # each for one choice of fed initializers, of caches in place and of a mask
_LEFT_BY_TUNING = "ONNX Runtime ran it faster when the model was tuned"
_Fallbacks = dict[tuple[ir.Node, int, int], FallbackRunner]


class Outcome:
    """The state of one run."""

    def __init__(self, to_host: bool, checkpoint: Callable[[], None] | None) -> None:
        self.to_host, self.checkpoint, self.launches = to_host, checkpoint, 0
        self.values: list[Any] = []  # the outputs
        self.visits: list[Visit] = []  # of the main graph
        self.fallback_nodes: set[ir.Node] = set()
        self.sequence_types: dict[ir.Value, Any] = {}  # of results that are not tensors
        self.recording: Recording | None = None  # dropped at a step that cannot be replayed


class Watcher(Protocol):
    """Told what a run does, in bodies too."""

    def partition_ran(self, visit: Visit, inputs: Sequence[Any]) -> None: ...

    def fallback_ran(self, fallback: Fallback, seconds: float) -> None: ...

    def graph_ran(self, program: Program, values: Mapping[ir.Value, Any]) -> None:
        """`values` has all that went into or came out of its partitions, fallbacks, Ifs and Loops."""


class Engine:
    """Several threads may run it at once. It plans and compiles under the interpreter's build lock."""

    def __init__(
        self,
        model: ir.Model,
        interpreter: Interpreter,
        precision: str,
        threads: int | None,
        file: TuningFile | None,
        fused_ops: Sequence[FusedOp] | None = None,
    ) -> None:
        """It expands the model's fused ops, unless the caller has and gives them."""
        fused_ops = expand_fused_ops(model) if fused_ops is None else fused_ops
        target = interpreter.device.target
        self.tuning = tuning_for(file, target, precision, [x.function for x in fused_ops])
        left = self.tuning.left_to_onnx_runtime
        self.fused_ops = [
            replace(x, fallback=x.fallback or _LEFT_BY_TUNING) if x.function in left else x for x in fused_ops
        ]
        self.interpreter, self._model, self._threads = interpreter, model, threads
        self._options = CompileOptions(target, precision, self.tuning, always_windows(model))
        self._constants, self._reads = constant_values(model), cache(reads)
        self.watcher: Watcher | None = None
        self.headroom: Headroom | None = None  # if set, runs measure it
        self.uncompilable: dict[ir.Node, str] = {}  # with the reasons
        self._graphs: LruCache[Hashable, _Graph] = LruCache(_MOST_PROGRAMS)
        is_replayable = interpreter.device.shares_host_memory and not interpreter.streams
        self._histories = Histories() if is_replayable else None
        self._has_planned_ahead = False

    def run(
        self,
        feeds: Mapping[ir.Value, Any],
        to_host: bool,
        checkpoint: Callable[[], None] | None = None,
        in_place: frozenset[Cache] = frozenset(),
    ) -> Outcome:
        """`checkpoint` is called before each pass through the body of an If or a Loop, and may raise.

        A cache that is `in_place` may be updated in the array that is fed, which is then its result.
        """
        # On a GPU, more launches and a CUDA graph for each length could cost more than this saves.
        padding = find_padding(feeds) if self.interpreter.device.shares_host_memory else None
        graph = self._main_graph(feeds, in_place, padding[0] if padding else None)
        if padding:
            feeds = {**feeds, graph.program.padding_start: np.array([padding[1]], np.int64)}
        outcome = Outcome(to_host, checkpoint)
        if (
            self._histories
            and not (in_place or self.watcher)
            and (history := self._histories.of(graph, feeds))
        ):
            outcome.values = self._replay_or_run(graph, feeds, outcome, history)
        else:
            outcome.values = self._run_graph(graph, dict(feeds), outcome)
        return outcome

    def _replay_or_run(
        self, graph: "_Graph", feeds: Mapping[ir.Value, Any], outcome: Outcome, history: History
    ) -> list[Any]:
        if recording := history.try_replay(feeds):
            outcome.launches, outcome.visits = recording.launches, recording.visits
            return history.give_back(recording)
        outcome.recording = recording = history.start_recording(feeds)
        results = self._run_graph(graph, dict(recording.feeds if recording else feeds), outcome)
        if not (recording := outcome.recording):
            return results
        recording.results, recording.launches, recording.visits = results, outcome.launches, outcome.visits
        return history.give_back(recording)

    def look_ahead(self, feeds: Mapping[ir.Value, Any]) -> None:
        """After a run that planned. Batches with padding and without have a plan each, and both may come."""
        self.interpreter.look_ahead()
        if self._has_planned_ahead or not self.interpreter.device.shares_host_memory:
            return
        self._has_planned_ahead = True
        other = (None, 0) if find_padding(feeds) else imagined_padding(feeds)
        if other:
            mask, start = other
            program = self._main_graph(feeds, mask=mask).program
            values = {value: x.copy() for value, x in feeds.items()}  # which the caller may change
            values[program.padding_start] = np.array([start], np.int64)
            self.interpreter.plan_ahead(partial(program.partition, 0, lambda x: spec_of(values.get(x))))

    def first_partition(self, feeds: Mapping[ir.Value, Any]) -> tuple[Partition, Sizes]:
        """As a run would plan it, without compiling or running anything."""
        partition = self._main_graph(feeds).partitions.plan(0, feeds, {}).partition
        return partition, partition.trace.shape_env.hints

    def _main_graph(
        self,
        feeds: Mapping[ir.Value, Any],
        in_place: frozenset[Cache] = frozenset(),
        mask: ir.Value | None = None,
    ) -> "_Graph":
        if (graph := self._graphs.get(key := (fed := frozenset(feeds), in_place, mask))) is None:
            with self.interpreter.build_lock:
                if (graph := self._graphs.get(key)) is None:
                    context = default_context(self._model, self._constants, fed)
                    context = replace(context, in_place=frozenset(x.present for x in in_place))
                    program = Program(
                        self._model,
                        self.fused_ops,
                        context,
                        self._options,
                        uncompilable=self.uncompilable,
                        mask=mask,
                    )
                    # A fallback holds weights, and the state of its random generators.
                    fallbacks = self._main_graph(feeds, in_place).fallbacks if mask else {}
                    graph = self._graphs[key] = _Graph(program, self.interpreter, fallbacks)
        return graph

    def _run_graph(self, graph: "_Graph", values: dict[ir.Value, Any], outcome: Outcome) -> list[Any]:
        program, position, end = graph.program, 0, graph.length
        handed_on = set(map(id, values.values())) if graph.is_main and graph.may_hand_on else set()
        while position < end:
            start = position
            if flow := program.control_flow_at(position):
                values |= zip(flow.node.outputs, self._drive(graph, flow, values, outcome), strict=True)
                position += 1
            else:
                position = self._run_partition(graph, position, values, outcome)
            if position < end and self.watcher is None:
                for value in graph.dead_after(start, position):
                    values.pop(value, None)
        if self.watcher:
            self.watcher.graph_ran(program, values)
        results = [values[x] if x in values else _constant(program, x) for x in graph.outputs]
        if graph.is_main and graph.may_hand_on and not outcome.recording:  # whose results are all copied
            for number, x in enumerate(results):
                is_shared = id(x) in handed_on and graph.outputs[number] not in program.context.in_place
                results[number] = x.copy() if is_shared and hasattr(x, "copy") else x
                handed_on.add(id(x))
        return results

    def _drive(
        self, graph: "_Graph", flow: ControlFlow, values: Mapping[ir.Value, Any], outcome: Outcome
    ) -> list[Any]:
        captured = {value: values[value] for value in self._reads(flow.node) if value in values}

        def run_body(body: ir.Graph, arguments: Sequence[Any]) -> list[Any]:
            if outcome.checkpoint:
                outcome.checkpoint()
            scope = captured | dict(zip(body.inputs, arguments, strict=True))
            return self._run_graph(graph.inside(body), scope, outcome)

        operand = partial(_operand, graph.program, values)
        if outcome.recording and isinstance(flow, If):
            outcome.recording.guard(operand(flow.condition))
        else:
            outcome.recording = None
        return drive(flow, operand, run_body, graph.program, self.interpreter.device)

    def _run_partition(
        self, graph: "_Graph", position: int, values: dict[ir.Value, Any], outcome: Outcome
    ) -> int:
        """Adds the results of the partition and of its fallback to `values`, and returns its end."""
        try:
            loaded, binding, inputs = graph.partitions.bind(position, values, outcome.sequence_types)
        except UncompilableError as error:
            with self.interpreter.build_lock:
                if dropped := graph.partitions.drop(position):  # unless another thread has seen to it
                    self.uncompilable |= _nodes_to_leave(dropped, error)
            return self._run_partition(graph, position, values, outcome)
        partition, visit = loaded.partition, Visit(loaded.partition, binding)
        # Tensors that others will read stay on the device.
        to_host = (
            outcome.to_host and graph.is_main and not partition.fallback and partition.end == graph.length
        )
        if outcome.recording and not partition.fallback and outcome.recording.reserve(binding):
            results = outcome.recording.run(self.interpreter, binding, inputs)
        else:
            outcome.recording = None
            results = self._launch(loaded, binding, inputs, to_host)
        values |= zip(partition.graph.results, results, strict=True)
        outcome.launches += len(binding.linked.commands)
        if graph.is_main:
            outcome.visits.append(visit)
        if self.watcher:
            self.watcher.partition_ran(visit, inputs)
        if fallback := partition.fallback:
            start = time.perf_counter()
            values |= self._fallback_runner(graph, fallback).run(values, outcome.sequence_types)
            outcome.fallback_nodes.update(fallback.reasons)
            if self.watcher:
                self.watcher.fallback_ran(fallback, time.perf_counter() - start)
        return partition.end

    def _launch(
        self, loaded: LoadedPartition, binding: Binding, inputs: Sequence[Any], to_host: bool
    ) -> list[Any]:
        launch = partial(self.headroom.measure, loaded.partition) if self.headroom else None
        try:
            return self.interpreter.run(binding, inputs, to_host, launch)
        except SanitizerError as error:
            steps = (x.step for x in binding.linked.commands if binding.launches[x.launch].name in str(error))
            if fused_op := next(
                filter(None, (loaded.partition.graph.steps[x].fused_op for x in steps)), None
            ):
                option = "--skip" if any(map(is_collective, fused_op.nodes)) else "--fallback"
                error.detail += f"; `optimize {option} {fused_op.id}` avoids that fused op"
            raise

    def _fallback_runner(self, graph: "_Graph", fallback: Fallback) -> FallbackRunner:
        # A forked child opens its own, since it has none of the threads of ONNX Runtime's sessions.
        if (key := (next(iter(fallback.reasons)), len(fallback.reasons), os.getpid())) not in graph.fallbacks:
            provider, precision = self.interpreter.device.ort_provider, self._options.precision
            graph.fallbacks[key] = FallbackRunner(graph.program, fallback, provider, precision, self._threads)
        return graph.fallbacks[key]


class _Graph:
    """The main graph or a body, with all that has been built to run it."""

    def __init__(self, program: Program, interpreter: Interpreter, fallbacks: _Fallbacks) -> None:
        graph, self.program, self._interpreter = program.context.graph, program, interpreter
        self.length, self.outputs = len(program.context.nodes), list(graph.outputs)
        self.is_main = graph is program.model.graph
        # An output may be an input, or another output, that no kernel copied.
        self.may_hand_on = len(set(self.outputs)) < len(self.outputs) or any(
            (node := x.producer()) is None or node in program.context.control_flow for x in self.outputs
        )
        self.partitions, self.fallbacks = PartitionCache(program, interpreter), fallbacks
        self._bodies: dict[ir.Graph, _Graph] = {}
        self._dead: dict[tuple[int, int], list[ir.Value]] = {}

    def inside(self, body: ir.Graph) -> "_Graph":
        if body not in self._bodies:
            with self._interpreter.build_lock:
                self._bodies.setdefault(
                    body, _Graph(self.program.inside(body), self._interpreter, self.fallbacks)
                )
        return self._bodies[body]

    def dead_after(self, start: int, end: int) -> list[ir.Value]:
        """What these nodes use or make, and no later one needs."""
        if (start, end) not in self._dead:
            used = (
                x for node in self.program.context.nodes[start:end] for x in (*reads(node), *node.outputs)
            )
            self._dead[start, end] = [x for x in set(used) if not self.program.is_needed(x, end)]
        return self._dead[start, end]


def _nodes_to_leave(partitions: Sequence[Partition], error: UncompilableError) -> dict[ir.Node, str]:
    """The fused ops, or else the nodes, whose kernels did not compile."""
    reasons: dict[ir.Node, str] = {}
    for partition in partitions:
        for step, planned in zip(partition.graph.steps, partition.plan.steps, strict=True):
            variants = partition.specializers[planned.dispatch].dispatch.variants
            for name in {x.name for variant in variants for x in variant.launches} & error.failures.keys():
                reasons |= dict.fromkeys(step.nodes, f"its kernel does not compile ({error.failures[name]})")
    if not reasons:
        raise error
    logging.getLogger("onnxfuse").warning(
        "a kernel does not compile, which is a bug in onnxfuse, so ONNX Runtime runs %s from %r on: %s",
        counted(len(reasons), "node"),
        next(iter(reasons)).name,
        error,
    )
    return reasons


def _operand(program: Program, values: Mapping[ir.Value, Any], value: ir.Value) -> Any:
    return values[value] if value in values else _constant(program, value)


def _constant(program: Program, value: ir.Value) -> np.ndarray:
    constant = program.context.constants[value]
    array = constant.numpy()
    is_text = constant.dtype == ir.DataType.STRING
    return np.char.decode(array.astype(bytes)).astype(object) if is_text else array.copy()
