"""Run the nodes that have no kernel in ONNX Runtime."""

import logging
import threading
from collections.abc import Mapping
from typing import Any

import onnx
import onnx_ir as ir

from onnxfuse._graph.edges import reads
from onnxfuse._graph.fatal_nodes import require_runnable
from onnxfuse._graph.io.foreign_types import disguise
from onnxfuse._graph.onnx_runtime import extract, open_session, run_session
from onnxfuse._plan.partition import Fallback
from onnxfuse._plan.program import Program
from onnxfuse._runtime.values import dtype_of, on_host
from onnxfuse._support.errors import InputError, UnavailableError
from onnxfuse._target_api.device import OrtProvider

_has_warned = threading.Event()


class FallbackRunner:
    """On a GPU, with ONNX Runtime's CPU provider behind it.

    The CUDA provider may open and then fail to run: it may lack cuDNN, or code for this GPU, and some of
    its kernels take less than the CPU's do.
    """

    def __init__(
        self,
        program: Program,
        fallback: Fallback,
        gpu: OrtProvider | None,
        precision: str,
        threads: int | None,
    ) -> None:
        self._program, self._fallback = program, fallback
        self._on_cpu = _Provider(program, fallback, None, precision, threads)
        self._on_gpu = _Provider(program, fallback, gpu, precision, threads) if gpu else None

    def run(self, values: Mapping[ir.Value, Any], sequence_types: dict[ir.Value, Any]) -> dict[ir.Value, Any]:
        """`sequence_types` has the types of earlier results that are not tensors, and gains ours."""
        require_runnable(self._fallback.reasons, values, self._program.context.constants)
        if self._on_gpu is None:
            return self._on_cpu.run(values, sequence_types)
        try:
            return self._on_gpu.run(values, sequence_types)
        except (InputError, UnavailableError) as error:
            reason = str(error)
        results = self._on_cpu.run(values, sequence_types)  # raises if it is the values that are at fault
        if not self._on_gpu.has_run:
            self._on_gpu = None
        _warn_of_cpu_fallbacks(reason)
        return results


class _Provider:
    """A fallback on the CUDA provider of `gpu`, or else on the CPU provider."""

    def __init__(
        self,
        program: Program,
        fallback: Fallback,
        gpu: OrtProvider | None,
        precision: str,
        threads: int | None,
    ) -> None:
        self._program, self._fallback, self._threads = program, fallback, threads
        self._precision = precision
        # In this order, so that the session is released before the stream that it borrows.
        self._opened: tuple[Any, list[Any] | None] = (
            None,
            None,
        )  # with the shapes that it is for, if it must know
        self._gpu = gpu
        self.has_run = False
        made = {value for node in fallback.reasons for value in node.outputs}
        needed = dict.fromkeys(value for node in fallback.reasons for value in reads(node))
        self._inputs = [
            value for value in needed if value not in made and value not in program.context.constants
        ]

    def run(self, values: Mapping[ir.Value, Any], sequence_types: dict[ir.Value, Any]) -> dict[ir.Value, Any]:
        if not self._fallback.outputs:
            return {}
        session, known_shapes = self._opened
        if known_shapes is None:
            try:
                if session is None:
                    self._opened = (session := self._open(values, sequence_types, None)), None
                return self._run(session, values, sequence_types)
            except InputError:
                if self.has_run:
                    raise
        # A Scan, or an op that ONNX Runtime knows only by its definition, may need its inputs' shapes.
        shapes = [getattr(values[x], "shape", None) for x in self._inputs]
        session = session if shapes == known_shapes else self._open(values, sequence_types, shapes)
        results = self._run(session, values, sequence_types)
        self._opened = session, shapes
        return results

    def _run(
        self, session: Any, values: Mapping[ir.Value, Any], sequence_types: dict[ir.Value, Any]
    ) -> dict[ir.Value, Any]:
        outputs = self._fallback.outputs
        feeds = {value.name or "": values[value] for value in self._inputs}
        for value, output in zip(outputs, session.get_outputs(), strict=True):
            if not output.type.startswith("tensor("):
                sequence_types[value] = _parse_type(output.type)
        if self._gpu and self._gpu.can_bind(session):
            results = self._gpu.run(session, feeds)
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
            program.model, self._fallback.reasons, inputs, self._fallback.outputs, program.context.constants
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
        may_round = self._precision == "tf32" and program.positions().nodes.isdisjoint(self._fallback.reasons)
        return self._gpu.open(model, may_round, **settings)


def _warn_of_cpu_fallbacks(reason: str) -> None:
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
