"""Steps a decoder-only language model, whose inputs have the names that Hugging Face's exporters give."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfuse._fusion.format.file_format import expand_fused_ops
from onnxfuse._graph.io.load import load_model
from onnxfuse._graph.tracing.example_shapes import default_context, example_trace, input_shapes
from onnxfuse._runtime.session import InferenceSession
from onnxfuse._runtime.values import on_host
from onnxfuse._support.errors import InputError

_PAST, _PRESENT = "past_key_values", "present"
_LEAST_CAPACITY = 256  # tokens
_TOKEN_INPUTS = ("input_ids", "attention_mask", "position_ids", "use_cache_branch")


class Decoder:
    """A model without a KV cache is given all its tokens again at each step."""

    def __init__(self, path: Path, session: InferenceSession) -> None:
        self._session, self._tokens = session, list[int]()
        inputs, outputs = {x.name: x for x in session.get_inputs()}, {x.name for x in session.get_outputs()}
        self._presents = {x: x.replace(_PAST, _PRESENT, 1) for x in inputs if x.startswith(_PAST)}
        if unknown := [x for x in inputs if x not in self._presents and x not in _TOKEN_INPUTS]:
            raise InputError(f"{path} is not a decoder-only language model: it needs {unknown[0]!r}")
        needed = {"input_ids": inputs, **dict.fromkeys(["logits", *self._presents.values()], outputs)}
        if missing := [name for name, names in needed.items() if name not in names]:
            raise InputError(f"{path} is not a decoder-only language model: it has no {missing[0]!r}")
        self._types = {name: _dtype(x.type) for name, x in inputs.items()}
        shapes = _cache_shapes(path, {name: inputs[name].shape for name in self._presents})
        self._cache: dict[str, Any] = {name: np.zeros(x, self._types[name]) for name, x in shapes.items()}
        # GroupQueryAttention takes a cache with room to spare, unless another node measures it.
        caches = [x for x in session._caches if len(x.past.uses()) == 1 and x.past.name in self._presents]
        is_masked = "attention_mask" in inputs  # which tells the true length
        self._in_place = frozenset(caches if is_masked and len(caches) == len(self._presents) else ())

    def step(self, tokens: Sequence[int]) -> np.ndarray:
        """Appends `tokens`, and gives the logits of the one that follows."""
        first = len(self._tokens) if self._cache else 0
        self._tokens += tokens
        values = {
            "input_ids": [self._tokens[first:]],
            "attention_mask": np.ones((1, len(self._tokens))),
            "position_ids": [range(first, len(self._tokens))],
            "use_cache_branch": [first > 0],
        }
        feeds = {name: np.asarray(x, self._types[name]) for name, x in values.items() if name in self._types}
        if self._in_place:
            self._make_room()
        names = ["logits", *self._presents.values()]
        logits, *cache = self._session._run_with_caches(names, feeds | self._cache, None, self._in_place)
        self._cache = dict(zip(self._presents, cache, strict=True))
        return on_host(logits.reshape(-1, logits.shape[-1])[-1])

    def _make_room(self) -> None:
        """The cache doubles, and stays on the device."""
        capacity, device = next(iter(self._cache.values())).shape[2], self._session._device
        if len(self._tokens) > capacity:
            room = [(0, 0), (0, 0), (0, max(2 * len(self._tokens), _LEAST_CAPACITY) - capacity), (0, 0)]
            arrays = [np.pad(on_host(x), room) for x in self._cache.values()]
            with device.active() if device else contextlib.nullcontext():
                self._cache = dict(
                    zip(self._cache, device.to_device(arrays) if device else arrays, strict=True)
                )


def _dtype(type_name: str) -> np.dtype:
    """From a name such as tensor(float)."""
    if not type_name.startswith("tensor("):
        raise InputError(f"a decoder's inputs must be tensors, and one is a {type_name}")
    return ir.DataType[type_name.removeprefix("tensor(").removesuffix(")").upper()].numpy()


def _cache_shapes(path: Path, declared: dict[str, Sequence[Any]]) -> dict[str, list[int]]:
    """Of an empty cache, which is (batch, head, token, channel)."""
    if odd := [name for name, shape in declared.items() if len(shape) != 4]:
        raise InputError(f"the cache {odd[0]!r} of {path} does not have four axes")
    if fixed := [name for name, shape in declared.items() if isinstance(shape[2], int)]:
        raise InputError(
            f"the cache {fixed[0]!r} of {path} has a fixed length, and generate needs one that grows"
        )
    if not all(isinstance(size, int) for shape in declared.values() for size in shape[1::2]):
        # Some exporters leave the head size open, and only the nodes tell it.
        expand_fused_ops(model := load_model(path))
        fitting = input_shapes(example_trace(model, default_context(model), {}).trace)
        declared = {name: fitting[name] for name in declared}
    return {name: [1, shape[1], 0, shape[3]] for name, shape in declared.items()}
