"""What all runs of a session share: compiled kernels and packed weights. Neither ever changes."""

from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

from onnxfuse._codegen.weights import Weight
from onnxfuse._graph.io.external_data import is_in_private_file, release_mapped_pages
from onnxfuse._plan_ir.launches import Launch
from onnxfuse._plan_ir.plan import ALIGNMENT
from onnxfuse._support.parallel import meanwhile
from onnxfuse._target_api.device import Device, Memory
from onnxfuse._target_api.host_memory import HostMemory
from onnxfuse._toolchain import CompileError

_MOST_KERNELS = 4096
_PARALLEL_BYTES = 2**22
_LEAST_MAPPED_BYTES = 2**22  # a smaller table is soon read whole, and a copy has huge pages
_MOST_PACKERS = 4  # each holds a second copy of one weight


class UncompilableError(CompileError):
    def __init__(self, failures: dict[str, str]) -> None:
        super().__init__(next(iter(failures.values())))
        self.failures = failures  # the compiler's complaint about each kernel, by name


class Loader:
    """Its callers hold the session's build lock."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self.kernels: dict[str, Any] = {}
        self.weights: dict[Weight, Memory] = {}

    def load_kernels(self, launches: Iterable[Launch[int]]) -> None:
        if len(self.kernels) > _MOST_KERNELS:
            self.kernels.clear()  # those that a command list launches live on in it
        missing = {x.kernel: x.shared_bytes for x in launches if x.kernel and x.name not in self.kernels}
        failures = {}
        results = self._device.target.compile_all([x.source for x in missing]) if missing else []
        for kernel, compiled in zip(missing, results, strict=True):
            if isinstance(compiled, CompileError):
                failures[kernel.name] = str(compiled)
            else:
                self.kernels[kernel.name] = self._device.load(kernel, compiled, missing[kernel])
        if failures:
            raise UncompilableError(failures)

    def load(self, launches: Iterable[Launch[int]], weights: Iterable[Weight]) -> None:
        """In the host's memory, other threads pack the weights while the kernels compile."""
        device = self._device
        new = [x for x in dict.fromkeys(weights) if x not in self.weights]
        if device.shares_host_memory:
            self.weights |= {x: memory for x in new if (memory := _in_place(x))}
        missing = {x: device.allocate(x.nbytes) for x in new if x not in self.weights}

        def upload(weight: Weight) -> Weight:
            array = weight.array()
            device.write([(missing[weight].address, array)])
            device.synchronize()
            release_mapped_pages()
            return weight

        order = sorted(missing, key=lambda x: -x.nbytes)
        is_parallel = device.shares_host_memory and sum(x.nbytes for x in order) >= _PARALLEL_BYTES
        uploads = meanwhile(upload, order, _MOST_PACKERS) if is_parallel else nullcontext(map(upload, order))
        with uploads as uploaded:
            self.load_kernels(launches)
            for weight in uploaded:
                self.weights[weight] = missing[weight]


def _in_place(weight: Weight) -> Memory | None:
    """A large weight that needs no packing, such as an embedding table, stays in the session's own file.

    Only the pages that runs read then take memory.
    """
    array = weight.as_stored() if weight.nbytes >= _LEAST_MAPPED_BYTES else None
    if array is None or not is_in_private_file(array) or array.ctypes.data % ALIGNMENT:
        return None
    return HostMemory(array.ctypes.data, array)
