"""The emulator's streams. Launches run one at a time, and are checked against all that could overlap them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxfuse._distributed.mpi_streams import BYTE, MpiStreams
from onnxfuse._distributed.streamed_commands import Deferred, describe, located
from onnxfuse._distributed.world import World
from onnxfuse._emulator.streams import Access, StreamOrder
from onnxfuse._plan_ir.launches import GlobalScratch, Launch, Transfer
from onnxfuse._plan_ir.plan import Stream
from onnxfuse._target_api.device import Addresses, BoundCommands, Command
from onnxfuse._targets.cuda.runtime.emulated import EmulatedCommands, EmulatedDevice


class EmulatedStreams(MpiStreams):
    def __init__(self, device: EmulatedDevice, world: World) -> None:
        super().__init__(device, world)
        self._emulator, self._machine, self._order = device, device.machine, StreamOrder()

    def kernels(
        self, commands: Sequence[Command], launches: Sequence[Launch[int]], nbytes: Sequence[int]
    ) -> BoundCommands:
        bound = self._emulator.command_list(commands).bind(launches, nbytes)

        def run(addresses: Addresses) -> None:
            for command in commands:
                self._launch(bound, command, addresses)

        return Deferred(run)

    def transfer(
        self, command: Command, transfer: Transfer[int], nbytes: Sequence[int], addresses: Addresses
    ) -> None:
        reads, writes = (
            [Access(address, length) for address, length, _ in located(x, command, addresses)]
            for x in (transfer.sent, transfer.received)
        )
        self._order.add(
            f"the transfer of {describe(transfer)}", command.stream, reads, writes, is_transfer=True
        )
        self._complete_transfer()
        self._emulator.command_list([command]).bind((), nbytes).forget_defined(command, addresses)
        sent = [self._machine.read(*x[:2]) for x in reads]
        received = [np.empty(x.nbytes, BYTE) for x in writes]

        def deliver() -> None:
            self._device.write([(x.address, array) for x, array in zip(writes, received, strict=True)])

        self._start(transfer, sent, received, command.stream, deliver)

    def mark(self, stream: Stream) -> Any:
        return super().mark(stream), self._order.mark(stream)

    def wait(self, stream: Stream, mark: Any) -> None:
        super().wait(stream, mark[0])
        self._order.wait(stream, mark[1])

    def finish(self) -> None:
        super().finish()
        self._order = StreamOrder()

    def _launch(self, bound: EmulatedCommands, command: Command, addresses: Addresses) -> None:
        machine, launch = self._machine, bound.launches[command.launch]
        pointers = list(zip(launch.buffers, bound.pointers(command, addresses), strict=True))
        reads = [Access(x.address, x.nbytes) for _, x in pointers if not x.writable]
        name = f"kernel {launch.name}"
        self._order.check(name, command.stream, reads, ())
        bound.forget_defined(command, addresses)
        # Chunks write different parts of one tensor, so there it counts which bytes change.
        before = {
            x: machine.snapshot(x.address, x.nbytes)
            for ref, x in pointers
            if x.writable and isinstance(ref, int)
        }
        bound.launch(command, addresses)
        writes = [
            Access(
                x.address,
                x.nbytes,
                machine.snapshot(x.address, x.nbytes) != before[x] if x in before else None,
            )
            for ref, x in pointers
            if x.writable and ref is not GlobalScratch.STATUS
        ]
        self._order.add(name, command.stream, reads, writes)
