"""The memory that one run owns. Runs take it from a pool, so concurrent ones never share any."""

import math
from collections.abc import Callable

import numpy as np

from onnxfuse._plan_ir.launches import COUNTERS
from onnxfuse._plan_ir.plan import ALIGNMENT, Stream
from onnxfuse._target_api.device import Device, Memory

WORD = np.dtype(np.uint32)
COUNTER_BYTES = COUNTERS * WORD.itemsize
# A workspace starts with the buffers that must be zero when a run starts.
COUNTER_OFFSETS = {Stream.MAIN: 0, Stream.SECOND: COUNTER_BYTES}
STATUS_OFFSET = 2 * COUNTER_BYTES
HEADER_BYTES = STATUS_OFFSET + ALIGNMENT
_GROWTH = 1.25  # a decoder asks for a little more at every step


class Workspace:
    def __init__(self, device: Device, allocate: Callable[[int], Memory]) -> None:
        self._device, self._allocate = device, allocate
        self._memory, self.nbytes = allocate(0), 0
        self.address = self._memory.address
        self.is_clean = False  # a run that ends well leaves the header zero

    def prepare(self, nbytes: int) -> None:
        """Before a run writes anything to it."""
        if nbytes > self.nbytes:
            nbytes = max(nbytes, math.ceil(self.nbytes * _GROWTH))
            # The old memory goes first, since there may not be room for both.
            self._memory, self.nbytes, self.is_clean = self._allocate(0), 0, False
            self._memory, self.nbytes = self._allocate(nbytes), nbytes
            self.address = self._memory.address
        if not self.is_clean:
            self._device.write([(self.address, np.zeros(HEADER_BYTES, np.uint8))])
        self.is_clean = False

    def poison(self) -> None:
        """With NaN, so that a kernel which fails to write is not saved by what an earlier one left."""
        self._device.write([(self.address, np.full(self.nbytes, 0xFF, np.uint8))])
        self._device.synchronize()
        self.is_clean = False


class WorkspacePool:
    """It grows to the most runs that have been under way at once."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self.idle: list[Workspace] = []

    def take(self) -> Workspace:
        try:
            return self.idle.pop()
        except IndexError:
            return Workspace(self._device, self._device.allocate)
