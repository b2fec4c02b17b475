"""The partitions of one graph that have been planned so far, and which of them suits a run's values."""

from collections.abc import Container, Mapping
from typing import Any, NamedTuple

import onnx_ir as ir

from onnxfuse._plan.partition import Partition
from onnxfuse._plan.program import Program
from onnxfuse._plan.signature import TensorSpec
from onnxfuse._plan_ir.plan import InputSpec
from onnxfuse._runtime.executable import Binding
from onnxfuse._runtime.interpreter import Interpreter
from onnxfuse._runtime.values import ONNX_TYPES, on_host, spec_of
from onnxfuse._support.gc import collector_paused

_MOST_PLANS = 32  # at one position; past that the oldest is planned again when it is next needed


class Visit(NamedTuple):
    """A partition that ran."""

    partition: Partition
    binding: Binding


class LoadedPartition:
    def __init__(self, partition: Partition, program: Program, interpreter: Interpreter) -> None:
        self.partition, self._inputs = partition, list(partition.inputs)
        self._executable = interpreter.load(partition.plan, partition.weights, partition.specialize)
        self._lists = [
            (place, x.shape) for place, x in enumerate(partition.plan.inputs) if x.elements is not None
        ]
        self._others = {x for x in self._inputs if not _may_be_tensor(program, x)}

    def bind(
        self, values: Mapping[ir.Value, Any], sequences: Container[ir.Value]
    ) -> tuple[Binding | None, list[Any]]:
        """The binding, if the plan suits `values`, and the plan's inputs."""
        inputs: list[Any] = list(map(values.get, self._inputs))
        specs: list[InputSpec] = [
            (dtype, x.shape, None) if hasattr(x, "shape") and (dtype := ONNX_TYPES[x.dtype]) else None
            for x in inputs
        ]
        for place, shape in self._lists:
            if (spec := specs[place]) and spec[1] == shape:
                specs[place] = spec[0], spec[1], tuple(on_host(inputs[place]).ravel().tolist())
        if self._others or sequences:
            specs = [
                None if value in self._others or value in sequences else spec
                for value, spec in zip(self._inputs, specs, strict=True)
            ]
        return self._executable.bind(tuple(specs)), inputs


class PartitionCache:
    """`sequences` are the results so far that are no tensors."""

    def __init__(self, program: Program, interpreter: Interpreter) -> None:
        self._program, self._interpreter = program, interpreter
        self.loaded: dict[int, tuple[LoadedPartition, ...]] = {}  # by position, the newest first

    def bind(
        self, position: int, values: Mapping[ir.Value, Any], sequences: Container[ir.Value]
    ) -> tuple[LoadedPartition, Binding, list[Any]]:
        """Traces the nodes at `position` again only if `values` fail the guards of every plan so far."""
        known = self.loaded.get(position, ())
        for loaded in known:
            binding, inputs = loaded.bind(values, sequences)
            if binding:
                return loaded, binding, inputs
        with self._interpreter.build_lock, collector_paused():
            if self.loaded.get(position, ()) != known:  # another thread has planned meanwhile
                return self.bind(position, values, sequences)
            loaded = self.plan(position, values, sequences)
            binding, inputs = loaded.bind(values, sequences)
            self._interpreter.new_partitions.append(loaded.partition)
        assert binding, "a plan suits the values that it was made for"
        return loaded, binding, inputs

    def plan(
        self, position: int, values: Mapping[ir.Value, Any], sequences: Container[ir.Value]
    ) -> LoadedPartition:
        program = self._program

        def specs(value: ir.Value) -> TensorSpec | None:
            is_tensor = _may_be_tensor(program, value) and value not in sequences
            return spec_of(values.get(value)) if is_tensor else None

        loaded = LoadedPartition(program.partition(position, specs), program, self._interpreter)
        values = {}  # the trace keeps `specs`, which must not keep this run's arrays
        self.loaded[position] = (loaded, *self.loaded.get(position, ()))[:_MOST_PLANS]
        return loaded

    def drop(self, position: int) -> list[Partition]:
        return [x.partition for x in self.loaded.pop(position, ())]


def _may_be_tensor(program: Program, value: ir.Value) -> bool:
    """An optional that holds a tensor looks just like that tensor."""
    return not program.is_input(value) or isinstance(value.type, ir.TensorType)
