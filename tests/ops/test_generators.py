import pytest

from tests.ops.tables import Table, ops_without_a_case

LENGTH = "Gather(Shape(x), 0)"

TABLES = {
    "sizes launch nothing": Table(
        "float[N, 3, M] x",
        [
            "Shape(x)",
            "Shape(x, start=1)",
            "Shape(x, start=-9, end=-1)",
            "Shape(x, start=2, end=1)",
            "Size(x)",
        ],
        sizes={"N": [2, 0], "M": [5, 1]},
        launches=0,
    ),
    "fills": Table("float[N, 3] x", ["ConstantOfShape(Shape(x))"], sizes={"N": [2, 0, 30]}),
    "ranges": Table(
        "float[N] x",
        [
            f"Range(0, {LENGTH}, 1)",
            f"Range({LENGTH}, -3, -2)",
            f"Range(3, {LENGTH}, 4)",
            f"Range(1.0, Cast({LENGTH}, to=1), 2.0)",
        ],
        sizes={"N": [7, 1, 0, 200]},
    ),
    "runtimes disagree on fractional steps": Table(
        "float[N] x", [f"Range(0.0, Cast({LENGTH}, to=1), 0.1)"], sizes={"N": 3}, fallback_nodes=1
    ),
}


@pytest.mark.parametrize("name", TABLES)
def test_matches_onnx_runtime(name, device):
    TABLES[name].check(device)


def test_every_op_has_a_case():
    assert not ops_without_a_case("generators", TABLES)
