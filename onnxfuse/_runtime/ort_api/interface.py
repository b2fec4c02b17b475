"""The methods of `onnxruntime.InferenceSession` that describe a session, or that come down to `run`."""

import abc
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from onnxfuse._graph.caches import Cache, updatable_caches
from onnxfuse._graph.onnx_runtime import import_runtime
from onnxfuse._runtime.ort_api.arguments import Arguments
from onnxfuse._runtime.ort_api.io_binding import IOBinding
from onnxfuse._runtime.ort_api.metadata import ModelMetadata
from onnxfuse._runtime.ort_api.ort_values import value_of_array
from onnxfuse._runtime.ort_api.providers import CPU, CUDA, options_by_provider
from onnxfuse._runtime.values import ValueInfo, value_info
from onnxfuse._support.errors import InputError
from onnxfuse._support.locks import cached_property
from onnxfuse._target_api.device import Device


class OrtInterface(abc.ABC):
    _arguments: Arguments
    _graph: ir.Graph
    _metadata: ModelMetadata
    _threads: int | None
    _device: Device | None
    _turn: AbstractContextManager[Any]

    @abc.abstractmethod
    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]: ...

    @abc.abstractmethod
    def _run_with_caches(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any,
        in_place: frozenset[Cache],
    ) -> list[Any]:
        """As `run`, but the result of a cache that is `in_place` may be its input, updated."""

    @cached_property
    def _caches(self) -> list[Cache]:
        return updatable_caches(self._graph)

    @abc.abstractmethod
    def _move(self, arguments: Arguments) -> None:
        """Goes on with the device that `arguments` choose. If it raises, nothing has changed."""

    def get_inputs(self) -> list[ValueInfo]:
        return [value_info(value) for value in self._graph.inputs if value.const_value is None]

    def get_overridable_initializers(self) -> list[ValueInfo]:
        return [value_info(value) for value in self._graph.inputs if value.const_value is not None]

    def get_outputs(self) -> list[ValueInfo]:
        return list(map(value_info, self._graph.outputs))

    def get_modelmeta(self) -> ModelMetadata:
        return self._metadata

    def get_session_options(self) -> Any:
        if (options := self._arguments.sess_options) is None:
            options = import_runtime().SessionOptions()
            options.intra_op_num_threads = self._threads or 0
        return options

    def get_providers(self) -> list[str]:
        """Those that the device stands in for. The emulator works in the host's memory, as the CPU does."""
        return list(self.get_provider_options())

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        if not (gpu := self._device and self._device.ort_provider):
            return {CPU: {}}
        given = options_by_provider(self._arguments.providers, self._arguments.provider_options)
        return {CUDA: given.get(CUDA, {}) | {"device_id": str(gpu.device_id)}, CPU: {}}

    def set_providers(
        self,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
    ) -> None:
        """Moves the session to their device. No run may be under way."""
        self._move(
            replace(self._arguments, device="auto", providers=providers, provider_options=provider_options)
        )

    def enable_fallback(self) -> None:
        """Lets `set_providers` choose the CPU if the GPU cannot be used. A run never changes device."""
        self._arguments = replace(self._arguments, enable_fallback=True)

    def disable_fallback(self) -> None:
        self._arguments = replace(self._arguments, enable_fallback=False)

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: Any = None) -> None:
        if not isinstance(iobinding, IOBinding):
            raise InputError("the binding must come from this session's io_binding()")
        iobinding._run(self, run_options)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        return list(map(value_of_array, self.run(output_names, input_dict_ort_values, run_options)))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], None],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """A new thread calls `callback(outputs, user_data, error)`. The error is empty if all went well."""
        feeds = dict(input_feed)

        def work() -> None:
            try:
                outputs, message = self.run(output_names, feeds, run_options), ""
            except Exception as error:
                outputs, message = [], str(error) or type(error).__name__
            callback(outputs, user_data, message)

        threading.Thread(target=work).start()

    # Private in ONNX Runtime, but packages read them.
    _model_path: str | None

    @property
    def _providers(self) -> list[str]:
        return self.get_providers()

    @property
    def _provider_options(self) -> dict[str, dict[str, str]]:
        return self.get_provider_options()
