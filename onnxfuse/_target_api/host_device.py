"""What devices share whose launches finish before they return, and whose callers hold NumPy arrays."""

import contextlib
import statistics
import timeit
from collections.abc import Callable, Sequence
from typing import Any

from onnxfuse._support.errors import InputError

_TIMED_RUNS = 3


class HostDevice:
    array_type = ort_provider = None

    def active(self) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def synchronize(self) -> None:
        pass

    def follow_caller(self) -> None:
        pass

    def microseconds(self, launch: Callable[[], None]) -> float:
        return 1e6 * statistics.median(timeit.repeat(launch, number=1, repeat=_TIMED_RUNS))

    def adopt(self, tensor: Any) -> Any:
        raise InputError("a tensor on a GPU needs the cuda device; give this device a NumPy array")

    def to_device(self, values: Sequence[Any]) -> list[Any]:
        return list(values)
