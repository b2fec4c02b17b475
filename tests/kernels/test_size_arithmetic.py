import pytest

from tests.ops.tables import Table


@pytest.mark.parametrize(
    "case",
    [
        "Add(x, Cast(Div(Mul(Shape(x), 1000000), 7), to=1))",
        "Gather(x, Mod(Mul(Shape(x), 1000003), 4099))",
        "Range(0, Mul(Size(x), 1000000), 1000001)",
    ],
)
def test_arithmetic_on_sizes_may_pass_32_bits_though_no_tensor_does(device, case):
    Table("float[N] x", [case], sizes={"N": [4100, 5000]}).check(device)


def test_arithmetic_on_sizes_wraps_at_64_bits(device):
    cases = ["Mod(Mul(Shape(x), 6364136223846793005), 1000)"]
    Table("float[N] x", cases, sizes={"N": [1, 3]}).check(device)
