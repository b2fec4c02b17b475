"""Launching commands on a GPU: directly the first time, and as a CUDA graph when their sizes come again."""

import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from onnxfuse._plan_ir.launches import Launch
from onnxfuse._target_api.device import Addresses, Command
from onnxfuse._targets.cuda.runtime.driver import Context, Graph, KernelLaunch
from onnxfuse._targets.cuda.runtime.tensor_maps import encoded

# A CuPy function, its position among the bound launches, and what picks its pointers from a run's.
_Launcher = tuple[Any, int, Any]


class CudaCommands:
    def __init__(self, context: Context, stream: Any, commands: Sequence[Command]) -> None:
        self.context, self.stream, self.commands = context, stream, commands
        self.launchers = [(x.kernel.resource, x.launch, _getter(x.buffers)) for x in commands]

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
        self._list = commands
        self._launches = [
            (x.grid, (x.threads,), x.tensor_maps, scalar_arguments(x), x.shared_bytes) for x in launches
        ]
        self._has_run = False
        self._graph: Graph | None = None
        self._addresses = b""  # that the graph holds

    def run(self, addresses: Addresses) -> None:
        if self._has_run and self._list.commands:
            self._graph_at(addresses).launch(self._list.stream)
            return
        self._each(self._list.launchers, addresses)
        self._has_run = True

    def _graph_at(self, addresses: Addresses) -> Graph:
        launchers, graph, now = self._list.launchers, self._graph, addresses.tobytes()
        if graph is None:
            graph = Graph(self._list.context, self._recorded(launchers, addresses))
        elif now != self._addresses:
            self._graph = None  # lest an update that fails halfway be taken for whole
            moved = np.flatnonzero(addresses != np.frombuffer(self._addresses, np.uint64)).tolist()
            stale = sorted({number for buffer in moved for number in self._list.users.get(buffer, ())})
            for number, launch in zip(
                stale, self._recorded([launchers[x] for x in stale], addresses), strict=True
            ):
                graph.update(number, launch)
        self._addresses, self._graph = now, graph
        return graph

    def _each(self, launchers: Iterable[_Launcher], addresses: Addresses) -> None:
        """Calls each function as CuPy takes it. A decoder spends a third of its host time in this loop."""
        pointers, launches, stream = (*addresses,), self._launches, self._list.stream
        for function, launch, getter in launchers:
            grid, block, tensor_maps, scalars, shared_bytes = launches[launch]
            if tensor_maps:
                buffers = getter(pointers)
                scalars = (*[encoded(x, int(buffers[x.buffer])) for x in tensor_maps], *scalars)
            function(grid, block, getter(pointers) + scalars, shared_bytes, stream)

    def _recorded(self, launchers: Iterable[_Launcher], addresses: Addresses) -> list[KernelLaunch]:
        """The launches that `_each` would make."""
        found: list[KernelLaunch] = []

        def record(
            function: Any, grid: Any, block: Any, arguments: Any, shared_bytes: int, stream: Any
        ) -> None:
            found.append((function, grid, block, arguments, shared_bytes))

        self._each(
            [(partial(record, function), launch, getter) for function, launch, getter in launchers], addresses
        )
        return found


def scalar_arguments(launch: Launch[int]) -> tuple[Any, ...]:
    """A NumPy scalar is passed by value at its own width."""
    index: Any = np.int64 if launch.kernel and launch.kernel.index_bits == 64 else np.int32
    return (*map(index, launch.scalars),)


def _getter(places: Sequence[int]) -> Any:
    """Takes a tuple to the tuple of its items at `places`."""
    return (
        operator.itemgetter(*places)
        if len(places) > 1
        else operator.itemgetter(slice(places[0], places[0] + 1))
    )
