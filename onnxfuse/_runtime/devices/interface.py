"""What a device must do."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from onnxfuse._codegen.cuda.target import Target
from onnxfuse._toolchain import CompiledKernel


class Span(NamedTuple):
    address: int
    nbytes: int
    writable: bool = False


@dataclass(frozen=True)
class Command:
    """One launch, with real addresses."""

    kernel: Any
    grid: tuple[int, int, int]
    threads: int
    shared_bytes: int
    arguments: tuple[Span | np.integer, ...]
    claims: tuple[Span, ...]  # memory whose earlier contents are void from here on


class Memory(Protocol):
    """Freed when the last reference goes."""

    address: int


class Batch(Protocol):
    """Commands that are run together, perhaps many times."""

    def run(self) -> None: ...


class Device(Protocol):
    target: Target

    def active(self) -> AbstractContextManager[Any]:
        """Every other call is made inside this, which also turns the device's errors into ours."""

    def allocate(self, nbytes: int) -> Memory: ...

    def adopt(self, tensor: Any) -> Any:
        """Another library's tensor on this device, as an array that `write` takes."""

    def write(self, address: int, array: Any) -> None: ...

    def read(self, address: int, dtype: np.dtype[Any], shape: tuple[int, ...], to_host: bool) -> Any:
        """A copy. It is complete on return if `to_host`, and otherwise after `synchronize`."""

    def synchronize(self) -> None: ...

    def load(self, name: str, compiled: CompiledKernel, shared_bytes: int) -> Any: ...

    def batch(self, commands: Sequence[Command]) -> Batch: ...
