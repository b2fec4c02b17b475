"""ONNX Runtime's `IOBinding`, for our sessions."""

import bisect
import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from onnxfuse._graph.caches import Cache
from onnxfuse._runtime.ort_api.ort_values import array_of_value, gpu_for, value_of_array, view, view_of_value
from onnxfuse._runtime.values import is_on_gpu, is_ort_value, on_host
from onnxfuse._support.errors import InputError
from onnxfuse._target_api.host_memory import address_of

if TYPE_CHECKING:
    from onnxfuse._runtime.ort_api.interface import OrtInterface


class _Span(NamedTuple):
    """The memory of an array."""

    is_on_gpu: bool
    start: int
    end: int

    @classmethod
    def of(cls, array: Any) -> "_Span | None":
        if isinstance(array, np.ndarray):
            return cls(False, start := address_of(array), start + array.nbytes)
        pointer = getattr(getattr(array, "data", None), "ptr", None)
        return None if pointer is None else cls(True, pointer, pointer + array.nbytes)


class _SharedCaches(NamedTuple):
    """Those whose input and output are one buffer, which no other input overlaps."""

    caches: frozenset[Cache]
    spans: list[_Span]  # in order
    inputs_by_output: dict[str, Any]

    def overlap(self, span: _Span) -> bool:
        earlier = bisect.bisect_left(self.spans, (span.is_on_gpu, span.end))
        last = self.spans[earlier - 1] if earlier else None
        return last is not None and last.is_on_gpu == span.is_on_gpu and last.end > span.start


class _Output(NamedTuple):
    buffer: Any = None  # an array over the caller's memory, or None to allocate one at each run
    is_on_gpu: bool = False


class IOBinding:
    """Inputs are read where they lie, at each run. An output is copied to the buffer that is bound to it,
    after all inputs have been read, so the two may share memory. A KV cache that does is updated in place.
    """

    def __init__(self, session: "OrtInterface") -> None:
        self._session, self._device = session, session._device
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, _Output] = {}
        self._results: dict[str, Any] = {}
        self._input_spans: dict[str, _Span | None] = {}
        self._output_spans: dict[str, _Span | None] = {}
        self._cache_names = {x.name for cache in session._caches for x in cache}
        self._shared: _SharedCaches | None = None  # kept, since a decoder runs once for each token

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        # ONNX Runtime copies a strided array now, so its callers may reuse that one.
        is_strided = isinstance(arr_on_cpu, np.ndarray) and not arr_on_cpu.flags.c_contiguous
        self._bind_input(name, arr_on_cpu.copy() if is_strided else arr_on_cpu)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        gpu = gpu_for(device_type, device_id, self._device)
        self._bind_input(name, view(gpu, element_type, shape, buffer_ptr))

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        self._bind_input(name, array_of_value(_checked(ortvalue), self._device))

    def _bind_input(self, name: str, array: Any) -> None:
        # ONNX Runtime uploads at this point, so its callers may free or reuse the host's memory now.
        is_uploaded = isinstance(array, np.ndarray) and self._device and self._device.ort_provider
        self._inputs[name] = array.copy() if is_uploaded else array
        self._input_spans[name] = span = _Span.of(self._inputs[name])
        if name in self._cache_names or (span and self._shared and self._shared.overlap(span)):
            self._shared = None

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        gpu = gpu_for(device_type, device_id, self._device)
        if buffer_ptr is None:
            self._bind_output(name, _Output(is_on_gpu=gpu is not None))
        elif element_type is None or shape is None:
            raise InputError(f"the buffer of output {name!r} needs an element_type and a shape")
        else:
            self._bind_buffer(name, view(gpu, element_type, shape, buffer_ptr))

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        self._bind_buffer(name, view_of_value(_checked(ortvalue), self._device))

    def _bind_buffer(self, name: str, buffer: Any) -> None:
        self._bind_output(name, _Output(buffer=buffer, is_on_gpu=is_on_gpu(buffer)))

    def _bind_output(self, name: str, output: _Output) -> None:
        self._outputs[name], self._results[name] = output, output.buffer
        if name in self._cache_names:
            self._output_spans[name], self._shared = _Span.of(output.buffer), None

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()
        self._input_spans.clear()
        self._shared = None

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._output_spans.clear()
        self._shared = None
        self._results.clear()

    def synchronize_inputs(self) -> None:
        if gpu := self._device and self._device.ort_provider:
            with self._on_device():
                gpu.synchronize()

    def synchronize_outputs(self) -> None:
        """They are complete when the run returns."""

    def get_outputs(self) -> list[Any]:
        """OrtValues, in the order of binding."""
        with self._on_device():
            return list(map(value_of_array, self._all_results()))

    def copy_outputs_to_cpu(self) -> list[Any]:
        with self._on_device():
            return [x.copy() if isinstance(x, np.ndarray) else on_host(x) for x in self._all_results()]

    def _all_results(self) -> list[Any]:
        for name, result in self._results.items():
            if result is None:
                raise InputError(f"output {name!r} has no value: call run_with_iobinding first")
        return list(self._results.values())

    def _run(self, session: "OrtInterface", run_options: Any) -> None:
        if session is not self._session or session._device is not self._device:
            raise InputError("the binding belongs to another session, or to this one before set_providers")
        if not self._outputs:
            raise InputError("no output is bound")
        names, shared = list(self._outputs), self._shared or self._shared_caches()
        arrays = session._run_with_caches(names, self._inputs, run_options, shared.caches)
        # What comes back as its own input was updated in its buffer.
        own = shared.inputs_by_output
        results = {
            name: x for name, x in zip(names, arrays, strict=True) if x is None or x is not own.get(name)
        }
        # All are checked before any is written.
        for name, result in results.items():
            buffer = self._outputs[name].buffer
            if buffer is not None and not _fits(result, buffer):
                raise InputError(
                    f"output {name!r} is {_described(result)}, but its buffer is {_described(buffer)}"
                )
        with self._on_device():
            self._deliver(results)

    def _shared_caches(self) -> _SharedCaches:
        paired = self._paired_caches()
        spans, overlapped = sorted(filter(None, self._input_spans.values())), set()
        reach = _Span(False, 0, 0)  # of those so far, the one that ends last
        for span in spans:
            if span.is_on_gpu == reach.is_on_gpu and span.start < reach.end:
                overlapped |= {span, reach}
            if span.is_on_gpu != reach.is_on_gpu or span.end > reach.end:
                reach = span
        spans_of = {x: span for x, span in paired.items() if span not in overlapped}
        inputs = {x.present.name or "": self._inputs[x.past.name or ""] for x in spans_of}
        shared = _SharedCaches(frozenset(spans_of), sorted(spans_of.values()), inputs)
        if len(spans_of) == len(paired):  # or binding any input again might free another
            self._shared = shared
        return shared

    def _paired_caches(self) -> dict[Cache, _Span]:
        paired = {}
        for cache in self._session._caches:
            past, present = cache.past.name or "", cache.present.name or ""
            if (span := self._input_spans.get(past)) and span == self._output_spans.get(present):
                array, buffer = self._inputs[past], self._outputs[present].buffer
                if (array.dtype, array.shape) == (buffer.dtype, buffer.shape):
                    paired[cache] = span
        return paired

    def _deliver(self, results: dict[str, Any]) -> None:
        writes = []
        for name, result in results.items():
            buffer, wants_gpu = self._outputs[name]
            if buffer is None and wants_gpu:
                assert self._device
                (self._results[name],) = self._device.to_device([result])
                if not is_on_gpu(self._results[name]):
                    raise InputError(f"CuPy cannot hold output {name!r}: bind it on the CPU")
            elif buffer is None:
                self._results[name] = on_host(result)
            elif wants_gpu:
                writes.append((buffer.data.ptr, result))
            else:
                buffer[...] = on_host(result)
        if writes:
            assert self._device
            self._device.follow_caller()
            self._device.write(writes)
            self._device.synchronize()

    @contextlib.contextmanager
    def _on_device(self) -> Iterator[None]:
        with self._session._turn, self._device.active() if self._device else contextlib.nullcontext():
            yield


def _checked(ortvalue: Any) -> Any:
    if not is_ort_value(ortvalue):
        raise InputError(f"expected an onnxruntime.OrtValue, not {type(ortvalue).__name__}")
    return ortvalue


def _fits(value: Any, buffer: Any) -> bool:
    return hasattr(value, "shape") and (value.dtype, value.shape) == (buffer.dtype, buffer.shape)


def _described(value: Any) -> str:
    return f"{value.dtype}{list(value.shape)}" if hasattr(value, "shape") else "not a tensor"
