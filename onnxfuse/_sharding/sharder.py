"""The sharding pipeline: simplify, canonicalize, find the blocks, and write each rank's model."""

import onnx_ir as ir

from onnxfuse._fusion.format.file_format import is_fused
from onnxfuse._graph.names import make_names_unique
from onnxfuse._graph.passes.simplify import normalize, simplify
from onnxfuse._graph.ranks import COUNT_KEY, RANK_KEY, collectives_in
from onnxfuse._graph.tracing.example_shapes import default_context, example_trace
from onnxfuse._graph.tracing.trace import Trace
from onnxfuse._ops.registry import Ranks
from onnxfuse._sharding.blocks import find_blocks, require_divisible
from onnxfuse._sharding.canonicalize import canonicalize
from onnxfuse._sharding.rank_model import rank_model
from onnxfuse._support.errors import InputError

_OLDEST_OPSET = 11  # whose Pad and Slice take their sizes as inputs


class Sharder:
    """Simplifies `model` in place and finds its blocks. `model_of` then gives each rank's model."""

    def __init__(self, model: ir.Model, ranks: int, sequence_parallel: bool = False) -> None:
        if is_fused(model) or collectives_in(model):
            raise InputError(f"it is already {'fused' if is_fused(model) else 'split'}: name the original")
        if model.opset_imports.get("", 0) < _OLDEST_OPSET:
            raise InputError(f"it needs opset {_OLDEST_OPSET} or later")
        self._model, self._ranks, self._sequence_parallel = model, ranks, sequence_parallel
        # A weight that a caller could replace could not be sharded.
        for value in [x for x in model.graph.inputs if x.is_initializer()]:
            model.graph.inputs.remove(value)
        normalize(model)
        simplify(model)
        canonicalize(self._traced())
        model.graph.sort()
        self._trace = self._traced()
        self.blocks = find_blocks(self._trace)
        require_divisible(self.blocks, ranks)

    def model_of(self, own: int) -> ir.Model:
        ranks = Ranks(own, self._ranks)
        model = rank_model(self._model, self._trace, self.blocks, ranks, self._sequence_parallel)
        model.metadata_props.update({RANK_KEY: str(own), COUNT_KEY: str(self._ranks)})
        make_names_unique(model.graph)
        simplify(model)
        return model

    def _traced(self) -> Trace:
        return example_trace(self._model, default_context(self._model), {}).trace
