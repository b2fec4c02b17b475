"""What a device must do."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from onnxfuse._plan.launch_plan import LaunchPlan
from onnxfuse._targets.generate import Hardware

# An address, and the type and shape of the array there.
Located = tuple[int, np.dtype[Any], tuple[int, ...]]


class Span(NamedTuple):
    address: int
    nbytes: int = 0
    writable: bool = False
    measure: int | None = None  # if set, the plan's `nbytes` has its size


@dataclass(frozen=True)
class Command:
    """One launch of an arrangement, with real addresses. Its grid and sizes are those of a plan's call."""

    kernel: Any
    call: int
    buffers: tuple[Span, ...]
    claims: tuple[Span, ...]  # memory whose earlier contents are void from here on

    @cached_property
    def pointers(self) -> tuple[np.uint64, ...]:
        return tuple(np.uint64(x.address) for x in self.buffers)


class Memory(Protocol):
    """Freed when the last reference goes."""

    address: int


class Batch(Protocol):
    """Commands that are run together, perhaps many times."""

    def run(self) -> None: ...


class Device(Protocol):
    @property
    def target(self) -> Hardware: ...

    def active(self) -> AbstractContextManager[Any]:
        """Every other call is made inside this, which also turns the device's errors into ours."""

    def allocate(self, nbytes: int) -> Memory: ...

    def adopt(self, tensor: Any) -> Any:
        """Another library's tensor on this device, as an array that `write` takes."""

    def write(self, arrays: Sequence[tuple[int, Any]]) -> None:
        """Copies each array to its address. It must stay as it is until the next `read` or `synchronize`."""

    def read(self, arrays: Sequence[Located], to_host: bool) -> list[Any]:
        """New copies, once all earlier work has finished."""

    def read_into(self, address: int, array: np.ndarray) -> None:
        """Complete after the next `read` or `synchronize`."""

    def synchronize(self) -> None: ...

    def load(self, name: str, compiled: Any, shared_bytes: int) -> Any:
        """`compiled` is what `compile_for` gives for this device."""

    def batch(self, commands: Sequence[Command], plan: LaunchPlan) -> Batch: ...
