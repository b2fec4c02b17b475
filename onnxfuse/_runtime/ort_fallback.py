"""Run the nodes that have no kernel in ONNX Runtime."""

import logging
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxfuse._graph.edges import reads
from onnxfuse._graph.fatal_nodes import require_runnable
from onnxfuse._graph.io.foreign_types import disguise
from onnxfuse._graph.onnx_runtime import cannot, extract, open_cuda_session, open_session, run_session
from onnxfuse._plan.partition import Fallback
from onnxfuse._plan.program import Program
from onnxfuse._runtime.values import dtype_of, is_on_gpu, on_host
from onnxfuse._support.errors import InputError, UnavailableError
from onnxfuse._target_api.device import Device
from onnxfuse._targets.cuda.runtime.device import CudaDevice

# The element types that both CuPy and ONNX Runtime's binding take, by the latter's names.
_BINDABLE = {
    f"tensor({dtype.name.lower()})": dtype.numpy()
    for dtype in ir.DataType
    if dtype != ir.DataType.UNDEFINED
    and dtype.numpy().kind in "biuf"
    and dtype.numpy().type.__module__ == "numpy"
}
_has_warned = threading.Event()


class FallbackRunner:
    """On a GPU, with ONNX Runtime's CPU provider behind it.

    The CUDA provider may open and then fail to run: it may lack cuDNN, or code for this GPU, and some of
    its kernels take less than the CPU's do.
    """

    def __init__(
        self, program: Program, island: Fallback, device: Device, precision: str, threads: int | None
    ) -> None:
        self._program, self._island = program, island
        self._on_cpu = _Provider(program, island, None, precision, threads)
        self._on_gpu = (
            _Provider(program, island, device, precision, threads) if isinstance(device, CudaDevice) else None
        )

    def run(self, values: Mapping[ir.Value, Any], sequence_types: dict[ir.Value, Any]) -> dict[ir.Value, Any]:
        """`sequence_types` has the types of earlier results that are not tensors, and gains ours."""
        require_runnable(self._island.reasons, values, self._program.context.constants)
        if self._on_gpu is None:
            return self._on_cpu.run(values, sequence_types)
        try:
            return self._on_gpu.run(values, sequence_types)
        except (InputError, UnavailableError) as error:
            reason = str(error)
        results = self._on_cpu.run(values, sequence_types)  # raises if it is the values that are at fault
        if not self._on_gpu.has_run:
            self._on_gpu = None
        _warn_of_cpu_islands(reason)
        return results


class _Provider:
    """An island on the CUDA provider of `gpu`, or else on the CPU provider."""

    def __init__(
        self, program: Program, island: Fallback, gpu: CudaDevice | None, precision: str, threads: int | None
    ) -> None:
        self._program, self._island, self._threads = program, island, threads
        self._precision = precision
        # In this order, so that the session is released before the stream that it borrows.
        self._session: Any = None
        self._gpu = gpu
        self._shapes: list[Any] | None = None  # that the session is for, if it needs to know them
        self.has_run = False
        made = {value for node in island.reasons for value in node.outputs}
        needed = dict.fromkeys(value for node in island.reasons for value in reads(node))
        self._inputs = [
            value for value in needed if value not in made and value not in program.context.constants
        ]

    def run(self, values: Mapping[ir.Value, Any], sequence_types: dict[ir.Value, Any]) -> dict[ir.Value, Any]:
        if not self._island.outputs:
            return {}
        if self._shapes is None:
            try:
                self._session = self._session or self._open(values, sequence_types, None)
                return self._run(self._session, values, sequence_types)
            except InputError:
                if self.has_run:
                    raise
        # A Scan, or an op that ONNX Runtime knows only by its definition, may need its inputs' shapes.
        shapes = [getattr(values[x], "shape", None) for x in self._inputs]
        session = self._session if shapes == self._shapes else self._open(values, sequence_types, shapes)
        results = self._run(session, values, sequence_types)
        self._session, self._shapes = session, shapes
        return results

    def _run(
        self, session: Any, values: Mapping[ir.Value, Any], sequence_types: dict[ir.Value, Any]
    ) -> dict[ir.Value, Any]:
        outputs = self._island.outputs
        feeds = {value.name or "": values[value] for value in self._inputs}
        for value, output in zip(outputs, session.get_outputs(), strict=True):
            if not output.type.startswith("tensor("):
                sequence_types[value] = _parse_type(output.type)
        types = [x.type for x in (*session.get_inputs(), *session.get_outputs())]
        if self._gpu and all(x in _BINDABLE for x in types):
            results = _run_on_gpu(session, feeds, self._gpu)
        else:
            results = run_session(session, None, {name: on_host(fed) for name, fed in feeds.items()})
        self.has_run = True
        return dict(zip(outputs, results, strict=True))

    def _open(
        self, values: Mapping[ir.Value, Any], sequence_types: Mapping[ir.Value, Any], shapes: list[Any] | None
    ) -> Any:
        def type_of(value: ir.Value) -> Any:
            if self._program.is_input(value):
                return value.type
            return sequence_types.get(value) or ir.TensorType(
                dtype_of(values[value]) or ir.DataType.UNDEFINED
            )

        program, inputs = self._program, {value: type_of(value) for value in self._inputs}
        model = extract(
            program.model, self._island.reasons, inputs, self._island.outputs, program.context.constants
        )
        for entry, shape in zip(model.graph.input, shapes or (), strict=False):
            if shape is not None and entry.type.HasField("tensor_type"):
                entry.type.CopyFrom(
                    onnx.helper.make_tensor_type_proto(entry.type.tensor_type.elem_type, shape)
                )
        settings: dict[str, Any] = {"optimize": False, "threads": self._threads, "shares_cores": True}
        if self._gpu is None:
            return open_session(model, **settings)
        # An angle, a coordinate or an index needs all of float32 at every precision.
        may_round = self._precision == "tf32" and program.positions.nodes.isdisjoint(self._island.reasons)
        options = {
            "device_id": str(self._gpu.id),
            "user_compute_stream": str(self._gpu.stream.ptr),
            "use_tf32": str(int(may_round)),
        }
        return open_cuda_session(model, options, **settings)


def _warn_of_cpu_islands(reason: str) -> None:
    """Once in a process."""
    if _has_warned.is_set():
        return
    _has_warned.set()
    logging.getLogger("onnxfuse").warning(
        "nodes without a kernel run on the CPU, since ONNX Runtime's CUDA provider failed (%s); "
        'if it lacks libraries, pip install "onnxruntime-gpu[cuda,cudnn]" brings them',
        reason,
    )


def _parse_type(text: str) -> Any:
    """From ONNX Runtime's spelling."""
    kind = _type_proto(text)
    return disguise(kind) if "map(" in text else ir.serde.deserialize_type_proto_for_type(kind)


def _type_proto(text: str) -> onnx.TypeProto:
    kind, _, inner = text.removesuffix(")").partition("(")
    if kind == "map":
        key, _, value = inner.partition(",")
        return onnx.helper.make_map_type_proto(ir.DataType[key.upper()], _type_proto(value))
    if kind == "tensor":
        return onnx.helper.make_tensor_type_proto(ir.DataType[inner.upper()], None)
    wrapper = {"seq": onnx.helper.make_sequence_type_proto, "optional": onnx.helper.make_optional_type_proto}
    return wrapper[kind](_type_proto(inner)) if kind in wrapper else onnx.TypeProto()


def _run_on_gpu(session: Any, feeds: Mapping[str, Any], gpu: CudaDevice) -> list[Any]:
    """On our stream and our buffers. ONNX Runtime allocates the outputs, whose shapes only it knows."""
    cupy, binding = gpu.cupy, session.io_binding()
    # The binding keeps no reference, so these stay alive here.
    arrays = {
        name: (cupy if is_on_gpu(x) and x.size else np).require(x if x.size else on_host(x), requirements="C")
        for name, x in feeds.items()
    }
    # Binding may copy an input at once, outside our stream.
    gpu.follow_caller()
    gpu.synchronize()
    try:
        for name, array in arrays.items():
            if is_on_gpu(array):
                binding.bind_input(name, "cuda", gpu.id, array.dtype.type, array.shape, array.data.ptr)
            else:
                binding.bind_cpu_input(name, array)
        for output in session.get_outputs():
            binding.bind_output(output.name, "cuda", gpu.id)
        session.run_with_iobinding(binding)
    except Exception as error:
        raise cannot("run", error) from error
    found = binding.get_outputs()
    return gpu.read(
        [(x.data_ptr(), _BINDABLE[x.data_type()], tuple(x.shape())) for x in found], to_host=False
    )
