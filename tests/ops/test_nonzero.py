import numpy as np
import pytest

from onnxfuse import InferenceSession
from tests.ops.tables import Table, ops_without_a_case
from tests.support import assert_close, assert_matches_reference, parse, reference_outputs

TABLES = {
    "types": Table(
        "bool[M, 1, N] mask, int32[N] x, float[1] one",
        ["NonZero(mask)", "NonZero(x)", "NonZero(one)"],
        sizes={"M": [3, 0, 5], "N": [7, 2, 1001]},
    ),
    "a scalar": Table("float x", ["NonZero(x)", "Neg(x)"], fallback_nodes=1),
}


@pytest.mark.parametrize("name", TABLES)
def test_matches_onnx_runtime(name, device):
    TABLES[name].check(device)


def test_every_op_has_a_case():
    assert not ops_without_a_case("nonzero", TABLES)


def test_every_count_is_served_by_the_same_kernels(device):
    model = parse("""
        g (float[4, 5] x) => (float[?] y) {
            places = NonZero(x) rows = Transpose(places) picked = GatherND(x, rows) y = Exp(picked)
        }""")
    session, kernels = InferenceSession(model, device), []
    for count in (7, 19, 1, 0, 20):
        x = np.full(20, -0.0, np.float32)
        x[np.random.default_rng(count).permutation(20)[:count]] = np.resize([np.nan, 1e-44, -2], count)
        feeds = {"x": x.reshape(4, 5)}
        assert_close(session.run(None, feeds), reference_outputs(model, feeds))
        assert session.stats.fallback_nodes == 0
        kernels.append(session.stats.kernels)
    assert kernels[:4] == [kernels[0]] * 4


def test_an_arange_as_old_opsets_spell_it_shares_its_readers_kernel(device):
    model = parse("""
        g (float[N] x) => (float[1, N] y) {
            size = Shape(x)
            ones = ConstantOfShape<value = int64[1] {1}>(size)
            places = NonZero(ones)
            steps = Cast<to = 1>(places)
            y = Add(x, steps)
        }""")
    assert_matches_reference(model, device, launches=1, N=[5, 300])


def test_the_host_finds_what_follows_from_sizes_and_constants(device):
    model = parse(
        """g (float[N] x) => (float[1, ?] y) <int64[1] start = {0}> {
            size = Shape(x) part = Slice(window, start, size) places = NonZero(part) y = Gather(x, places)
        }""",
        window=np.float32([0, 1, 3, 0, 2]),
    )
    assert_matches_reference(model, device, launches=1, N=[9, 30])
    # A shorter part has a symbolic size, so kernels count it.
    assert_matches_reference(model, device, N=3)
