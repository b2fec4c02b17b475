"""Reuses the memory of outputs that the caller has dropped.

The allocator gives large blocks back to the system, so each run would fault their pages in again. For a
decoder's cache that takes longer than filling it.
"""

import contextlib
import math
import weakref
from collections import defaultdict, deque
from collections.abc import Sequence

import numpy as np

from onnxfuse._target_api.device import ArraySpec

_LEAST_BYTES = 2**16
_SIGNIFICANT_BITS = 4  # of a block's size, so that a growing cache keeps its blocks for a while


class OutputPool:
    """It takes no lock, since a finalizer can run at any time. Each step on a deque is atomic."""

    def __init__(self) -> None:
        self._idle: deque[np.ndarray] = deque()

    def arrays(self, specs: Sequence[ArraySpec]) -> list[np.ndarray]:
        """Idle blocks that these do not fit are freed."""
        sizes = [math.prod(shape) * dtype.itemsize for dtype, shape in specs]
        if max(sizes, default=0) < _LEAST_BYTES:
            return [np.empty(shape, dtype) for dtype, shape in specs]
        blocks = defaultdict[int, list[np.ndarray]](list)
        with contextlib.suppress(IndexError):
            while True:
                blocks[len(block := self._idle.pop())].append(block)
        arrays = []
        for (dtype, shape), nbytes in zip(specs, sizes, strict=True):
            if nbytes < _LEAST_BYTES:
                arrays.append(np.empty(shape, dtype))
                continue
            room = nbytes + -nbytes % (1 << nbytes.bit_length() - _SIGNIFICANT_BITS)
            block = blocks[room].pop() if blocks[room] else np.empty(room, np.uint8)
            # Through a memoryview, so that every later view has `lent` as its base, and not the block.
            lent = np.frombuffer(block.data, np.uint8, nbytes)
            weakref.finalize(lent, self._idle.append, block).atexit = False
            arrays.append(lent.view(dtype).reshape(shape))
        return arrays
