import numpy as np
import pytest

import onnxfuse
from tests.ops.tables import Table, ops_without_a_case, within
from tests.support import parse, random

TABLES = {
    "slices, some named twice": Table(
        "float[4, 4, 3] x, int64[N, 2] i, float[N, 3] rows, int64[2, 1, 3] j, float[2, 1] cells",
        ["ScatterND(x, i, rows)", "ScatterND(x, j, cells)"],
        sizes={"N": [1, 40, 0]},
        feeds={"i": within(4), "j": within(3)},
    ),
    "elements": Table(
        "int32[4, 5] x, int32[3, 4] i, int32[3, 4] updates",
        ["ScatterElements(x, i, updates)", "Neg(ScatterElements(x, i, Abs(updates), axis=-1))"],
        feeds={"i": within(4)},
    ),
    "opset 9": Table(
        "float[5] x, int64[2] i, float[2] updates", ["Scatter(x, i, updates)"], 9, feeds={"i": np.ones}
    ),
    "slices that are combined": Table(
        "float[4, 4, 35] x, int64[N, 2] i, float[N, 35] rows",
        [
            "ScatterND(x, i, rows, reduction='add')",
            "Concat(ScatterND(x, i, rows, reduction='max'), Neg(x), axis=0)",
        ],
        sizes={"N": [300, 0]},
        feeds={"i": within(4)},
    ),
    "elements that are combined": Table(
        "int8[4, 5] x, int32[3, 4] i, int8[3, 4] updates, bool[4, 5] flags, bool[3, 4] more",
        [
            "ScatterElements(x, i, updates, reduction='mul')",
            "Neg(ScatterElements(x, i, Abs(updates), axis=1, reduction='min'))",
            "ScatterElements(flags, i, more, reduction='add')",
        ],
        feeds={"i": within(4)},
    ),
}


@pytest.mark.parametrize("name", TABLES)
def test_matches_onnx_runtime(name, device):
    TABLES[name].check(device)


def test_every_op_has_a_case():
    assert not ops_without_a_case("scatters", TABLES)


def test_sums_keep_the_order_of_their_updates_and_a_maximum_keeps_nan(device):
    model = parse("""
        g (float[9] x, int64[999] i, float[999] u, float[999] v) => (float[9] sums, float[9] largest) {
            sums = ScatterElements<reduction = "add">(x, i, u)
            largest = ScatterElements<reduction = "max">(x, i, v)
        }""")
    x, i, u, v = random(9), within(9)(999), random(999), random(999, seed=1)
    v[5] = np.nan
    ours = onnxfuse.InferenceSession(model, device).run(None, {"x": x, "i": i, "u": u, "v": v})
    sums, largest = x.copy(), x.copy()
    with np.errstate(invalid="ignore"):
        np.add.at(sums, i, u)
        np.maximum.at(largest, i, v)
    np.testing.assert_array_equal(ours, [sums, largest])


@pytest.mark.parametrize("reduction", ["none", "add"])
def test_an_index_outside_its_own_axis_is_an_error(reduction, device):
    model = parse(f"""
        g (float[3, 3] x, int64[1, 2] i, float[1] u) => (float[3, 3] y) {{
            y = ScatterND<reduction = "{reduction}">(x, i, u)
        }}""")
    with pytest.raises(onnxfuse.InputError, match="out of range"):
        onnxfuse.InferenceSession(model, device).run(
            None, {"x": random(3, 3), "i": np.int64([[0, 4]]), "u": random(1)}
        )
