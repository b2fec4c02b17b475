"""A model whose every name tries to be markup."""

import numpy as np

from tests.support import parse, random

NAME = (
    "</script><img src=x onerror=alert(1)>\"'`|*[a](http://b)@DATA@ &amp;]]>\\|[red]\x1b[2J\n# \u202e\x00_x_"
)
SHOWN = (
    NAME.replace("\x1b", r"\x1b").replace("\n", r"\n").replace("\u202e", r"\u202e").replace("\x00", r"\x00")
)


def hostile_model():
    model = parse(
        """
        g (float[M, 32] x) => (float[M, 2] y, int64[M, 2] place) {
            p = MatMul(x, w) a = Tanh(p) q = MatMul(a, w) y, place = TopK<sorted = 0>(q, k)
        }""",
        w=random(32, 32) / 5,
        k=np.int64([2]),
    )
    graph = model.graph
    for node in graph.node:
        node.name = NAME + node.name
    for value in (*graph.input, *graph.output, *graph.initializer):
        value.name += NAME.replace("\x00", "")
    for names in (names for node in graph.node for names in (node.input, node.output)):
        names[:] = [name + NAME.replace("\x00", "") for name in names]
    return model
