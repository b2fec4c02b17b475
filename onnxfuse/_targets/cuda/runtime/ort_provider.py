"""ONNX Runtime's CUDA provider, working on our stream and our buffers."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir

from onnxfuse._graph.onnx_runtime import cannot, open_cuda_session
from onnxfuse._target_api.device import Located

if TYPE_CHECKING:
    from onnxfuse._targets.cuda.runtime.device import CudaDevice

# The element types that both CuPy and ONNX Runtime's binding take, by the latter's names.
_BINDABLE = {
    f"tensor({dtype.name.lower()})": dtype.numpy()
    for dtype in ir.DataType
    if dtype != ir.DataType.UNDEFINED
    and dtype.numpy().kind in "biuf"
    and dtype.numpy().type.__module__ == "numpy"
}


class CudaProvider:
    def __init__(self, gpu: CudaDevice) -> None:
        self._gpu, self.device_id = gpu, gpu.id

    def open(self, model: Any, may_round: bool, **settings: Any) -> Any:
        options = {
            "device_id": str(self.device_id),
            "user_compute_stream": str(self._gpu.stream.ptr),
            "use_tf32": str(int(may_round)),
        }
        return open_cuda_session(model, options, **settings)

    def can_bind(self, session: Any) -> bool:
        return all(x.type in _BINDABLE for x in (*session.get_inputs(), *session.get_outputs()))

    def run(self, session: Any, feeds: Mapping[str, Any]) -> list[Any]:
        """ONNX Runtime allocates the outputs, whose shapes only it knows."""
        gpu, binding = self._gpu, session.io_binding()
        # The binding keeps no reference, so these stay alive here.
        arrays = {name: self._dense(x) for name, x in feeds.items()}
        # Binding may copy an input at once, outside our stream.
        gpu.follow_caller()
        gpu.synchronize()
        try:
            for name, array in arrays.items():
                if isinstance(array, np.ndarray):
                    binding.bind_cpu_input(name, array)
                else:
                    binding.bind_input(name, "cuda", gpu.id, array.dtype.type, array.shape, array.data.ptr)
            for output in session.get_outputs():
                binding.bind_output(output.name, "cuda", gpu.id)
            session.run_with_iobinding(binding)
        except Exception as error:
            raise cannot("run", error) from error
        found = binding.get_outputs()
        return gpu.read(
            [(x.data_ptr(), _BINDABLE[x.data_type()], tuple(x.shape())) for x in found], to_host=False
        )

    def view(self, located: Located, owner: Any) -> Any:
        (address, dtype, shape), cupy = located, self._gpu.cupy
        memory = cupy.cuda.UnownedMemory(address, math.prod(shape) * dtype.itemsize, owner, self.device_id)
        return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0))

    def synchronize(self) -> None:
        self._gpu.cupy.cuda.runtime.deviceSynchronize()

    def _dense(self, array: Any) -> Any:
        cupy = self._gpu.cupy
        if not isinstance(array, cupy.ndarray):
            return np.require(array, requirements="C")
        return cupy.require(array, requirements="C") if array.size else array.get()
