"""Relative positions as VITS exports them: tables padded to 2n - 1 rows, and skews by pads and reshapes."""

import numpy as np
import pytest

import onnxfuse
from tests.ops.tables import Table
from tests.support import assert_matches_reference, random, regions

N = "Shape(q, start=2, end=3)"
ROWS = f"Sub(Add({N}, {N}), [1])"


def shape(*sizes):
    return f"Concat({', '.join(sizes)}, axis=0)"


def padded(table):
    amount = f"Sub({N}, [5])"
    return f"Pad({table}, {shape('[0]', amount, '[0, 0]', amount, '[0]')})"


def pad_last(x, before, after, fill="None"):
    return f"Pad({x}, {shape(before, after)}, {fill}, [-1])"


def by_key(x):
    """From [i, j - i + n - 1] to [i, j]."""
    flat = pad_last(f"Reshape({pad_last(x, '[0]', '[1]')}, [0, 0, -1])", "[0]", f"Sub({N}, [1])")
    rows = f"Reshape({flat}, {shape('[0, 0]', f'Add({N}, [1])', ROWS)})"
    return f"Slice({rows}, {shape('[0]', f'Sub({N}, [1])')}, {shape(N, ROWS)}, [2, 3])"


def by_distance(x, fill="None", first=1):
    flat = pad_last(f"Reshape({pad_last(x, '[0]', f'Sub({N}, [1])', fill)}, [0, 0, -1])", N, "[0]")
    rows = f"Reshape({flat}, {shape('[0, 0]', N, f'Add({N}, {N})')})"
    return f"Slice({rows}, [{first}], Add({ROWS}, [{first}]), [3])"


def attention(has_key_table=True, also=(), **skew):
    scores = "MatMul(q, k)"
    if has_key_table:
        relative = f"MatMul(q, Transpose({padded('key_table')}, perm=[0, 2, 1]))"
        scores = f"Add({scores}, {by_key(relative)})"
    weights = f"Softmax(Where(hidden, -10000.0, {scores}))"
    result = f"Add(MatMul({weights}, v), MatMul({by_distance(weights, **skew)}, {padded('value_table')}))"
    return Table(
        "float[B, 2, N, 24] q, float[B, 2, 24, N] k, float[B, 2, N, 24] v, bool[B, 1, 1, N] hidden",
        [result, *(x.format(weights=weights) for x in also)],
        sizes={"B": 1, "N": 20},
        weights={"key_table": random(1, 9, 24), "value_table": random(1, 9, 24, seed=1)},
    ).model()


def test_it_is_one_fused_op_of_three_launches(device):
    model = attention()
    assert [kind for kind, _ in regions(model)] == ["attention"]
    assert_matches_reference(model, device, launches=3, B=2, N=20)


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "arch"), [("fp32", "sm_80"), ("fp16", "sm_80"), ("bf16", "sm_90a")])
def test_it_holds_over_many_blocks_of_keys(precision, arch):
    assert_matches_reference(attention(), "emulator", precision, launches=3, arch=arch, B=1, N=270)


def test_a_sequence_may_be_shorter_than_the_window_or_longer_than_a_block():
    assert_matches_reference(attention(), "cpu", B=1, N=[270, 5, 3, 2, 1])


def test_the_value_table_may_be_the_only_one():
    assert_matches_reference(attention(has_key_table=False), "cpu", launches=2, B=1, N=21)


def test_memory_grows_with_the_length_and_not_with_its_square():
    reports = (onnxfuse.optimize(attention(), shapes={"q": (1, 2, n, 24)}).report for n in (1024, 4096))
    short, long = (x["summary"]["bytes_after"] for x in reports)
    assert long < 4 * short


def test_an_infinite_query_meets_the_tables_padding(device):
    q, k = random(2, 2, 20, 24), -np.abs(random(2, 2, 24, 20))
    q[0, 0, 0, 0] = np.inf
    hidden = np.arange(40).reshape(2, 1, 1, 20) < 6
    assert_matches_reference(attention(), device, feeds={"q": q, "k": k, "hidden": hidden}, B=2, N=20)


@pytest.mark.parametrize("change", [{"fill": "1.0"}, {"first": 0}, {"also": ["Neg({weights})"]}])
def test_a_lookalike_is_left_to_smaller_kernels(change):
    model = attention(**change)
    assert "attention" not in dict(regions(model))
    assert_matches_reference(model, "cpu", B=1, N=20)
