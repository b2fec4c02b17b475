import pytest

from tests.ops.tables import Table, ops_without_a_case
from tests.support import random

TABLES = {
    "convolution": Table(
        "float[2, 4, 7, N] x, float[6] bias",
        [
            "Conv(x, full, bias, pads=[2, 0, 1, 1], strides=[2, 1], dilations=[1, 2])",
            "Conv(x, grouped, group=2, strides=[2, 3], auto_pad='SAME_LOWER')",
            "Conv(x, depthwise, group=4, auto_pad='SAME_UPPER')",
        ],
        sizes={"N": [6, 5]},
        weights={"full": random(6, 4, 3, 2), "grouped": random(6, 2, 2, 3), "depthwise": random(8, 1, 2, 3)},
    ),
    "one and three spatial axes": Table(
        "float[1, 2, 9] line, float[3, 2, 4] v, float[1, 2, 3, 4, 5] volume, float[3, 2, 2, 1, 3] w",
        ["Conv(line, v, auto_pad='VALID', strides=[2])", "Conv(volume, w, pads=[1, 0, 0, 0, 0, 1])"],
    ),
    "pools": Table(
        "float[2, 3, 6, N] x",
        [
            "MaxPool(x, kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 1, 1], ceil_mode=1)",
            "MaxPool(x, kernel_shape=[2, 2], dilations=[2, 1])",
            "AveragePool(x, kernel_shape=[3, 2], strides=[2, 2], auto_pad='SAME_LOWER')",
            "AveragePool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1, "
            "count_include_pad=1)",
        ],
        sizes={"N": [7, 6]},
    ),
    "the padding of integers never wins": Table(
        "int8[1, 2, 9] x", ["MaxPool(x, kernel_shape=[2], pads=[1, 1])"]
    ),
    "runtimes disagree on a window of padding alone": Table(
        "float[1, 1, 2] x",
        [f"{name}Pool(x, kernel_shape=[2], dilations=[3], pads=[1, 1])" for name in ("Max", "Average")],
        fallback_nodes=2,
    ),
    "indices of the largest": Table(
        "float[1, 2, 9] x", ["MaxPool(x, kernel_shape=[2], outputs=2)"], fallback_nodes=1
    ),
}


@pytest.mark.parametrize("name", TABLES)
def test_matches_onnx_runtime(name, device):
    TABLES[name].check(device)


def test_every_op_has_a_case():
    assert not ops_without_a_case("conv_pool", TABLES)
