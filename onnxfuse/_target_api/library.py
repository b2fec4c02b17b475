"""A back end's part in a built library."""

from collections.abc import Sequence
from typing import Protocol

from onnxfuse._plan_ir.host_expr import SYMBOL, HostOp
from onnxfuse._plan_ir.launches import KernelSource
from onnxfuse._target_api.target import Target
from onnxfuse._toolchain import Unit

# What a library learns only on the machine that runs it. Its plans may use them like any size.
THREADS, CACHE_BYTES = HostOp(SYMBOL, "threads"), HostOp(SYMBOL, "cache_bytes")


class LibraryBackend(Protocol):
    @property
    def targets(self) -> Sequence[Target]:
        """Each gets its own plans. The library takes the first that the machine can run."""

    @property
    def branches_freely(self) -> bool:
        """Whether an If around a partition costs next to nothing."""

    def units(self, kernels: Sequence[Sequence[KernelSource]]) -> list[Unit]:
        """The C that holds each target's `kernels`, and that implements the device functions of library.h."""
