import numpy as np
import pytest

import onnxfuse
from tests.ops.tables import Table, ops_without_a_case
from tests.support import random_feeds

INPUTS = "float[2, 3, C, 8] cache, float[2, 3, S, 8] new, int64[2] starts"
TABLES = {
    "linear": Table(
        INPUTS,
        ["TensorScatter(cache, new, starts)", "TensorScatter(cache, new)"],
        opset=24,
        sizes={"C": [7, 40], "S": [3, 1]},
        feeds={"starts": np.int64([0, 4])},
    ),
    "circular": Table(
        INPUTS,
        ["TensorScatter(cache, new, starts, mode='circular')", "TensorScatter(cache, new, axis=2)"],
        opset=24,
        sizes={"C": [7, 40, 4], "S": [3, 1, 4]},
        feeds={"starts": np.int64([6, 23])},
    ),
}


@pytest.mark.parametrize("name", TABLES)
def test_matches_onnx_runtime(name, device):
    TABLES[name].check(device)


def test_every_op_has_a_case():
    assert not ops_without_a_case("caches", TABLES)


@pytest.mark.parametrize(("name", "start"), [("linear", 5), ("linear", -1), ("circular", -1)])
def test_a_write_outside_the_cache_is_an_error(name, start, device):
    model = TABLES[name].model()
    feeds = random_feeds(model, {"starts": np.int64([0, start])}, C=7, S=3)
    with pytest.raises(onnxfuse.InputError, match="write index"):
        onnxfuse.InferenceSession(model, device).run(None, feeds)
