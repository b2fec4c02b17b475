"""Launching commands on a GPU: directly the first time, and as a CUDA graph when their sizes come again."""

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from onnxfuse._plan_ir.launches import Launch
from onnxfuse._support.locks import cached_property
from onnxfuse._target_api.device import Addresses, Command
from onnxfuse._targets.cuda.runtime.driver import Context, Graph, KernelLaunch
from onnxfuse._targets.cuda.runtime.tensor_maps import encoded

_int32 = functools.lru_cache(maxsize=1024)(np.int32)  # a NumPy scalar is slow to make


class CudaCommands:
    """Kept as columns, so that a run's loop over hundreds of launches is mostly Python's own C code."""

    def __init__(self, context: Context, stream: Any, commands: Sequence[Command]) -> None:
        self.context, self.stream, self.commands = context, stream, commands
        self.functions = [x.kernel.resource for x in commands]
        self.pointer_getters = [_getter(x.buffers) for x in commands]
        self.for_each_command = _getter([x.launch for x in commands])

    def bind(self, launches: Sequence[Launch[int]], nbytes: Sequence[int]) -> "BoundCudaCommands":
        return BoundCudaCommands(self, launches)

    @cached_property
    def users(self) -> dict[int, list[int]]:
        """The commands that take each buffer."""
        found = defaultdict(list)
        for number, command in enumerate(self.commands):
            for buffer in command.buffers:
                found[buffer].append(number)
        return found


class BoundCudaCommands:
    """A graph holds addresses. Where a run has others, the nodes that take them are updated."""

    def __init__(self, commands: CudaCommands, launches: Sequence[Launch[int]]) -> None:
        self._list, self._launches = commands, launches
        self._has_run = False
        self._graph: Graph | None = None
        self._addresses = b""  # that the graph holds

    def run(self, addresses: Addresses) -> None:
        stream = self._list.stream
        if self._has_run and self._list.commands:
            self._graph_at(addresses).launch(stream)
            return
        for function, grid, block, arguments, shared_bytes in self._filled(self._list, addresses):
            function(grid, block, arguments, shared_bytes, stream)
        self._has_run = True

    def _graph_at(self, addresses: Addresses) -> Graph:
        whole, graph, now = self._list, self._graph, addresses.tobytes()
        if graph is None:
            dependent = [x.kernel.is_dependent for x in whole.commands]
            graph = Graph(whole.context, self._filled(whole, addresses), dependent)
        elif now != self._addresses:
            self._graph = None  # lest an update that fails halfway be taken for whole
            moved = np.flatnonzero(addresses != np.frombuffer(self._addresses, np.uint64)).tolist()
            stale = sorted({number for buffer in moved for number in whole.users.get(buffer, ())})
            part = CudaCommands(whole.context, whole.stream, [whole.commands[x] for x in stale])
            for number, launch in zip(stale, self._filled(part, addresses), strict=True):
                graph.update(number, launch)
        self._addresses, self._graph = now, graph
        return graph

    def _filled(self, commands: CudaCommands, addresses: Addresses) -> Iterator[KernelLaunch]:
        launches, each = self._launches, commands.for_each_command
        arguments: Iterator[Any] = map(
            operator.call, commands.pointer_getters, itertools.repeat((*addresses,))
        )
        if any(x.tensor_maps for x in launches):
            arguments = map(_with_tensor_maps, arguments, each(launches))
        return zip(
            commands.functions,
            each([x.grid for x in launches]),
            each([(x.threads,) for x in launches]),
            map(operator.add, arguments, each(list(map(scalar_arguments, launches)))),
            each([x.shared_bytes for x in launches]),
            strict=True,
        )


def scalar_arguments(launch: Launch[int]) -> tuple[Any, ...]:
    """A NumPy scalar is passed by value at its own width."""
    index: Any = np.int64 if launch.kernel and launch.kernel.index_bits == 64 else _int32
    return (*map(index, launch.scalars),)


def _with_tensor_maps(pointers: tuple[Any, ...], launch: Launch[int]) -> tuple[Any, ...]:
    return (*pointers, *[encoded(x, int(pointers[x.buffer])) for x in launch.tensor_maps])


def _getter(places: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """As `operator.itemgetter`, but it gives a tuple for any number of places."""
    return (
        operator.itemgetter(*places) if len(places) > 1 else lambda items: (*map(items.__getitem__, places),)
    )
