"""One rank's part of a tensor-parallel model: a feed-forward block, or a whole transformer."""

from dataclasses import dataclass

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import numpy_helper

from benchmarks.workloads.case import Instance, StoredModel, Workload
from onnxfuse._graph.io.load import load_model
from onnxfuse._ops.contrib.collectives import OWN_DOMAIN
from onnxfuse._ops.registry import Ranks
from onnxfuse._sharding.sharder import Sharder

_MLP = "p = MatMul({}, up) h = Relu(p) q = MatMul(h, down)"
COLLECTIVES = {
    "AllReduce": f"{_MLP.format('x')} y = com.microsoft.AllReduce(q)",
    "AllGather, ReduceScatter": f"a = com.microsoft.AllGather<axis = 0>(x) {_MLP.format('a')} "
    f"y = {OWN_DOMAIN}.ReduceScatter<axis = 0>(q)",
    "AllToAll": f"a = com.microsoft.AllToAll(x) {_MLP.format('a')} y = com.microsoft.AllToAll(q)",
}


@dataclass(frozen=True)
class FeedForwardShard(Workload):
    collectives: str
    ranks: Ranks
    tokens: int
    hidden: int = 1024
    inner: int = 4096

    @property
    def input_shape(self) -> tuple[int, int]:
        is_sharded = "AllGather" in self.collectives
        return -(-self.tokens // self.ranks.size) if is_sharded else self.tokens, self.hidden

    def without_weights(self, dtype: str) -> onnx.ModelProto:
        """The weights are inputs, so that a block too large to build can still be planned."""
        hidden, own = self.hidden, self.inner // self.ranks.size
        model = onnx.parser.parse_model(f"""
            <ir_version: 10, opset_import: ["": 21, "com.microsoft": 1, "{OWN_DOMAIN}": 1]>
            g ({dtype}[S, {hidden}] x, {dtype}[{hidden}, {own}] up, {dtype}[{own}, {hidden}] down)
                => ({dtype}[?, {hidden}] y) {{ {COLLECTIVES[self.collectives]} }}""")
        onnx.helper.set_model_props(model, {"onnxfuse.ranks": str(self.ranks.size)})
        return model

    def instance(self, float_type: DTypeLike) -> Instance:
        model, generator = self.without_weights("float"), np.random.default_rng(self.ranks.own)
        while len(model.graph.input) > 1:
            value = model.graph.input.pop()
            shape = [x.dim_value for x in value.type.tensor_type.shape.dim]
            weight = generator.standard_normal(shape, np.float32) / np.float32(32)
            model.graph.initializer.append(numpy_helper.from_array(weight, value.name))
        return Instance(model=model, feeds={"x": generator.standard_normal(self.input_shape, np.float32)})


@dataclass(frozen=True)
class TransformerShard(Workload):
    whole: StoredModel
    ranks: Ranks
    sequence_parallel: bool

    def instance(self, float_type: DTypeLike) -> Instance:
        whole = self.whole.instance(float_type)
        sharder = Sharder(load_model(whole.model), self.ranks.size, self.sequence_parallel)
        return Instance(model=sharder.model_of(self.ranks.own), feeds=whole.feeds)
