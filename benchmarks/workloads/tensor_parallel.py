"""One rank's model and inputs, for each kind of ring and for a whole transformer."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper

from onnxfuse._graph.io.load import load_model
from onnxfuse._ops.contrib.collectives import OWN_DOMAIN
from onnxfuse._ops.registry import Ranks
from onnxfuse._sharding.sharder import Sharder

HIDDEN, INNER = 1024, 4096
_UP = "p = MatMul({}, up) h = Relu(p) q = MatMul(h, down)"
BLOCKS = {
    "AllReduce": f"{_UP.format('x')} y = com.microsoft.AllReduce(q)",
    "AllGather, ReduceScatter": f"a = com.microsoft.AllGather<axis = 0>(x) {_UP.format('a')} "
    f"y = {OWN_DOMAIN}.ReduceScatter<axis = 0>(q)",
    "AllToAll": f"a = com.microsoft.AllToAll(x) {_UP.format('a')} y = com.microsoft.AllToAll(q)",
}


class Case(NamedTuple):
    name: str
    model: Any
    feeds: dict[str, np.ndarray]


def block(kind: str, size: int, hidden: int, inner: int, dtype: str = "float") -> onnx.ModelProto:
    """A rank's share of a feed-forward block, with its weights as inputs."""
    own = inner // size
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 21, "com.microsoft": 1, "{OWN_DOMAIN}": 1]>
        g ({dtype}[S, {hidden}] x, {dtype}[{hidden}, {own}] up, {dtype}[{own}, {hidden}] down)
            => ({dtype}[?, {hidden}] y) {{ {BLOCKS[kind]} }}""")
    onnx.helper.set_model_props(model, {"onnxfuse.ranks": str(size)})
    return model


def own_rows(kind: str, tokens: int, size: int) -> int:
    return -(-tokens // size) if "AllGather" in kind else tokens


def block_cases(ranks: Ranks, all_tokens: list[int]) -> Iterator[Case]:
    generator = np.random.default_rng(ranks.own)
    for kind, tokens in itertools.product(BLOCKS, all_tokens):
        model = block(kind, ranks.size, HIDDEN, INNER)
        while len(model.graph.input) > 1:
            value = model.graph.input.pop()
            weight = generator.standard_normal(
                [x.dim_value for x in value.type.tensor_type.shape.dim], np.float32
            )
            model.graph.initializer.append(numpy_helper.from_array(weight / np.float32(32), value.name))
        x = generator.standard_normal((own_rows(kind, tokens, ranks.size), HIDDEN), np.float32)
        yield Case(f"{kind}, {tokens} tokens", model, {"x": x})


def transformer_cases(ranks: Ranks, folder: Path) -> Iterator[Case]:
    inputs = map(onnx.load_tensor, folder.glob("test_data_set_0/input_*.pb"))
    feeds = {x.name: numpy_helper.to_array(x) for x in inputs}
    for option in ("", " --sequence"):
        sharder = Sharder(load_model(folder / "model.onnx"), ranks.size, bool(option))
        yield Case(folder.name + option, sharder.model_of(ranks.own), feeds)
