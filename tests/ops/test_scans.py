import pytest

from tests.kernels.inspection import last_calls
from tests.ops.tables import Table, ops_without_a_case
from tests.support import assert_matches_reference, parse

TABLES = {
    "sums": Table(
        "float[M, N] x",
        [
            "CumSum(x, 0)",
            "CumSum(x, -1)",
            "CumSum(x, 1, exclusive=1)",
            "CumSum(x, 1, exclusive=1, reverse=1)",
        ],
        sizes={"M": [3, 1, 0, 40], "N": [1, 700, 4, 37]},
    ),
    "integers": Table(
        "int64[2, 9, 3] x, int32[1, 1] one", ["CumSum(x, 1, reverse=1)", "CumSum(one, 0, exclusive=1)"]
    ),
    "products": Table("double[3, 20] x", ["CumProd(x, 1)", "CumProd(x, 0, exclusive=1)"], opset=26),
}


@pytest.mark.parametrize("name", TABLES)
def test_matches_onnx_runtime(name, device):
    TABLES[name].check(device)


def test_every_op_has_a_case():
    assert not ops_without_a_case("scans", TABLES)


def test_positions_counted_from_a_mask_are_one_kernel(device):
    model = parse("""
        g (bool[B, S] mask) => (int64[B, S] y) <int64 one = {1}> {
            ones = Cast<to = 7>(mask)
            counts = CumSum(ones, one)
            from_zero = Sub(counts, one)
            y = Mul(from_zero, ones)
        }""")
    assert_matches_reference(model, device, launches=1, B=[2, 4000], S=[100, 12])


def test_a_long_row_is_cut_into_chunks_on_a_gpu_and_scanned_whole_on_the_cpu(device):
    model = parse("g (int32[2, N] x) => (int32[2, N] y) <int64 one = {1}> { y = CumSum(x, one) }")
    session = assert_matches_reference(model, device, launches=2, cpu_launches=1, N=50_001)
    grid = last_calls(session)[-1].grid
    assert grid[0] == 2 if device == "cpu" else grid[1] > 1
