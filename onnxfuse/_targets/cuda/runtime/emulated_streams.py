"""The emulator's streams. Launches run one at a time, and are checked against all that could overlap them."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from onnxfuse._codegen.launch import GlobalScratch
from onnxfuse._distributed.mpi_streams import BYTE, Deferred, MpiStreams
from onnxfuse._distributed.world import World
from onnxfuse._emulator.streams import Access, StreamOrder
from onnxfuse._ir.tensor import Tensor
from onnxfuse._lowering.collectives.ring import Stream
from onnxfuse._plan.launch_plan import LaunchPlan
from onnxfuse._target_api.device import Batch, Command
from onnxfuse._targets.cuda.runtime.emulated import EmulatedDevice, pointer_to


class EmulatedStreams(MpiStreams):
    def __init__(self, device: EmulatedDevice, world: World) -> None:
        super().__init__(device, world)
        self._machine, self._order = device.machine, StreamOrder()

    def kernels(self, commands: Sequence[Command], plan: LaunchPlan, stream: Stream) -> Batch:
        def run() -> None:
            for command in commands:
                self._launch(command, plan, stream)

        return Deferred(run)

    def transfer(self, command: Command, plan: LaunchPlan, stream: Stream) -> Batch:
        return Deferred(partial(self._send, command, plan, stream))

    def mark(self, stream: Stream) -> Any:
        return super().mark(stream), self._order.mark(stream)

    def wait(self, stream: Stream, mark: Any) -> None:
        super().wait(stream, mark[0])
        self._order.wait(stream, mark[1])

    def finish(self) -> None:
        super().finish()
        self._order = StreamOrder()

    def _launch(self, command: Command, plan: LaunchPlan, stream: Stream) -> None:
        machine, call = self._machine, plan.calls[command.call]
        pointers = [
            (x, pointer_to(span, plan)) for x, span in zip(call.buffers, command.buffers, strict=True)
        ]
        reads = [Access(x.address, x.nbytes) for _, x in pointers if not x.writable]
        name = f"kernel {call.code.name}"
        self._order.check(name, stream, reads, ())
        self._claim(command, plan)
        # Windows write different parts of one tensor, so there it counts which bytes change.
        before = {
            x: machine.snapshot(x.address, x.nbytes)
            for kind, x in pointers
            if x.writable and isinstance(kind, Tensor)
        }
        self._device.batch([command], plan).run()
        writes = [
            Access(
                x.address,
                x.nbytes,
                machine.snapshot(x.address, x.nbytes) != before[x] if x in before else None,
            )
            for kind, x in pointers
            if x.writable and kind is not GlobalScratch.STATUS
        ]
        self._order.add(name, stream, reads, writes)

    def _send(self, command: Command, plan: LaunchPlan, stream: Stream) -> None:
        transfer = plan.calls[command.call].transfer
        assert transfer
        reads, writes = (
            [Access(command.buffers[x.buffer].address + x.start, x.nbytes) for x in messages]
            for messages in (transfer.sent, transfer.received)
        )
        self._order.add(f"the transfer of {transfer.terms}", stream, reads, writes, is_transfer=True)
        self._land()
        self._claim(command, plan)
        sent, received = (
            [self._machine.read(*x[:2]) for x in reads],
            [np.empty(x.nbytes, BYTE) for x in writes],
        )

        def deliver() -> None:
            self._device.write([(x.address, array) for x, array in zip(writes, received, strict=True)])

        self._start(transfer, sent, received, stream, deliver)

    def _claim(self, command: Command, plan: LaunchPlan) -> None:
        for claimed in (pointer_to(x, plan) for x in command.claims):
            self._machine.forget(claimed.address, claimed.nbytes)
