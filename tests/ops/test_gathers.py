import numpy as np
import pytest

import onnxfuse
from onnxfuse._support.errors import InputError
from tests.ops.tables import Table, ops_without_a_case, within
from tests.support import parse, random

TABLES = {
    "slices": Table(
        "float[5, 8] x, int64[N, 2] i, int32 j",
        [
            "Gather(x, i)",
            "Gather(x, i, axis=-1)",
            "Gather(x, j)",
            "Gather(x, -1)",
            "Gather(x, [4, 0], axis=1)",
        ],
        sizes={"N": [3, 0]},
        feeds={"i": within(5), "j": within(5)},
    ),
    "elements": Table(
        "float16[4, 5] x, int32[3, 4] i",
        ["GatherElements(x, i)", "GatherElements(x, i, axis=1)"],
        feeds={"i": within(4)},
    ),
    "tuples": Table(
        "int64[3, 4, 5] x, int64[3, 2] i, int64[3, 2, 1] j",
        ["GatherND(x, i)", "GatherND(x, i, batch_dims=1)", "GatherND(x, j, batch_dims=1)"],
        feeds={"i": within(3), "j": within(3)},
    ),
    "one hot": Table(
        "int64[3, 4] i, float[2] values",
        ["OneHot(i, 5, values)", "OneHot(i, [7], values, axis=0)"],
        feeds={"i": within(7)},
    ),
    "nested in other views": Table(
        "float[5, 4] x, int64[6] i",
        [
            "Gather(Gather(x, i), Gather(i, i))",
            "Gather(Concat(x, Neg(x), axis=0), i)",
            "Pad(Gather(x, Sub(Add(i, 100), 100)), [2, 0, 1, 0])",
            "Concat(x, Gather(x, i), axis=0)",
        ],
        feeds={"i": within(5)},
    ),
}


@pytest.mark.parametrize("name", TABLES)
def test_matches_onnx_runtime(name, device):
    TABLES[name].check(device)


def test_every_op_has_a_case():
    assert not ops_without_a_case("gathers", TABLES)


@pytest.mark.parametrize("index", [5, -6, 2**32, -(2**63)])
def test_an_index_out_of_range_is_an_error_that_the_session_survives(index, device):
    model = parse("g (float[5, 4] x, int64[2] i) => (float[2, 4] y) { y = Gather(x, i) }")
    session, x = onnxfuse.InferenceSession(model, device=device), random(5, 4)
    with pytest.raises(InputError, match="out of range"):
        session.run(None, {"x": x, "i": np.array([0, index])})
    np.testing.assert_array_equal(session.run(None, {"x": x, "i": np.array([4, -5])})[0], x[[4, 0]])
