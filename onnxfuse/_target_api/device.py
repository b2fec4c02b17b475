"""The run-time half of a back end: memory, kernels and launches."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, TypeAlias, runtime_checkable

import numpy as np

from onnxfuse._plan_ir.launches import KernelSource, Launch
from onnxfuse._plan_ir.plan import Stream
from onnxfuse._target_api.target import Target

ArraySpec: TypeAlias = tuple[np.dtype[Any], tuple[int, ...]]
# An address, and the type and shape of the array there.
Located: TypeAlias = tuple[int, np.dtype[Any], tuple[int, ...]]
# One uint64 for each buffer of a run. Commands refer to buffers by their position in it.
Addresses: TypeAlias = np.ndarray


class Command(NamedTuple):
    """One launch of one step, without the numbers that depend on sizes and without addresses."""

    step: int
    kernel: Any  # from `Device.load`; None for a transfer
    launch: int  # its position among the launches that a command list is bound to
    buffers: tuple[int, ...]
    writes: frozenset[int]
    weights: frozenset[int]  # all of the plan's, which no launch ever writes
    defines: tuple[int, ...]  # buffers that it is the first to use, so that what their memory held is void
    stream: Stream
    waits: tuple[int, ...]  # commands on other streams that must finish first


class BoundCommands(Protocol):
    def run(self, addresses: Addresses) -> None:
        """The launches may still be under way when this returns."""


@runtime_checkable
class ProfiledCommands(Protocol):
    """Bound commands that can time each of themselves within one whole run."""

    def microseconds_of_each(self, addresses: Addresses) -> list[float]: ...


class CommandList(Protocol):
    """Commands in the form that a device launches fastest. It serves all sizes and all runs."""

    def bind(self, launches: Sequence[Launch[int]], nbytes: Sequence[int]) -> BoundCommands:
        """For one set of sizes. `nbytes` has the size of each buffer."""


class Memory(Protocol):
    """Freed when the last reference goes."""

    address: int


class OrtProvider(Protocol):
    """The execution provider with which ONNX Runtime works in a device's own memory."""

    device_id: int

    def open(self, model: Any, may_round: bool, **settings: Any) -> Any:
        """An ONNX Runtime session. It may round float32 operands to tf32 only if `may_round`."""

    def can_bind(self, session: Any) -> bool: ...

    def run(self, session: Any, feeds: Mapping[str, Any]) -> list[Any]:
        """The outputs stay on the device. Only for a session that `can_bind`."""

    def view(self, located: Located, owner: Any) -> Any:
        """An array over the caller's memory on this device. It keeps `owner` alive."""

    def synchronize(self) -> None:
        """Waits for the work of every stream on this device, the caller's included."""


class Device(Protocol):
    runs_concurrently: bool  # if not, a session's callers take turns
    shares_host_memory: bool  # packed weights then compete with the model's own copy of them
    array_type: Any  # of the arrays in its own memory; None if those are NumPy's, or if it has none

    @property
    def target(self) -> Target: ...

    @property
    def ort_provider(self) -> OrtProvider | None:
        """None where fallbacks run on ONNX Runtime's CPU provider."""

    def active(self) -> AbstractContextManager[Any]:
        """Every other call is made inside this, which also turns the device's errors into ours."""

    def allocate(self, nbytes: int) -> Memory: ...

    def load(self, kernel: KernelSource, compiled: Any, shared_bytes: int) -> Any:
        """`compiled` is from `Target.compile_all`."""

    def command_list(self, commands: Sequence[Command]) -> CommandList: ...

    def synchronize(self) -> None: ...

    def microseconds(self, launch: Callable[[], None]) -> float:
        """The median time that the device takes for what `launch` starts."""

    def write(self, arrays: Sequence[tuple[int, Any]]) -> None:
        """Copies each array to its address. It must stay as it is until the next `read` or `synchronize`."""

    def read(self, arrays: Sequence[Located], to_host: bool) -> list[Any]:
        """New copies, once all earlier work has finished."""

    def adopt(self, tensor: Any) -> Any:
        """Another library's tensor on a GPU, as an array of this device."""

    def to_device(self, values: Sequence[Any]) -> list[Any]:
        """With each NumPy array that the device can hold as an array of its own."""

    def bind_inputs(self, arrays: list[Any]) -> list[int | None]:
        """The address of each array that kernels can read where it lies. It may replace one with a copy."""

    def new_outputs(self, specs: Sequence[ArraySpec], to_host: bool) -> tuple[list[Any], list[int | None]]:
        """New arrays that kernels can write, and their addresses. Both are None for one to `read`."""

    def follow_caller(self) -> None:
        """Later work waits for what the caller has queued, which may still use a bound array."""
