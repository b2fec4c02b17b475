import ml_dtypes
import numpy as np
import pytest

from onnxfuse._verify.comparison import compare
from onnxfuse._verify.tolerance import Tolerance

NAN, INFINITY = float("nan"), float("inf")


def agrees(ours, golden, dtype=np.float32, **tolerance):
    (comparison,) = compare("y", np.array(ours, dtype), np.array(golden, dtype), Tolerance(**tolerance))
    return comparison.mismatch is None


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.float64, ml_dtypes.bfloat16])
def test_special_values_match_only_themselves(dtype):
    values = [NAN, INFINITY, -INFINITY, 1.0]
    for row, ours in enumerate(values):
        for column, golden in enumerate(values):
            assert agrees(ours, golden, dtype, precision="tf32") == (row == column)


def test_integers_are_exact_even_where_floats_cannot_tell_them_apart():
    assert agrees([2**62], [2**62], np.int64)
    assert not agrees([2**62 + 1], [2**62], np.int64)
    assert not agrees([True], [False], bool)
    assert not agrees(["a"], ["b"], object)


@pytest.mark.parametrize(
    ("ours", "found"),
    [(np.ones(2), "float64 2"), (np.ones((1, 2), np.float32), "float32 1x2"), (None, "no value")],
)
def test_types_and_shapes_are_exact(ours, found):
    (comparison,) = compare("y", ours, np.ones(2, np.float32), Tolerance())
    assert comparison.mismatch == f"got {found}, expected float32 2"


def test_a_small_element_of_a_large_tensor_has_room_for_rounding_unless_the_data_says_otherwise():
    golden = [100, 50, 0]
    assert agrees([100, 50, 0.009], golden)
    assert not agrees([100, 50, 0.011], golden)
    assert not agrees([100, 50, 0.009], golden, is_stated=True)


def test_tf32_widens_the_tolerance_of_float32_outputs_only():
    golden = [100, 50, 0]
    assert agrees([100, 50, 0.29], golden, precision="tf32")
    assert not agrees([100, 50, 0.32], golden, precision="tf32")
    assert not agrees([100, 50, 0.29], golden, np.float64, precision="tf32")


@pytest.mark.parametrize("extremes", [[-3e38] * 9, [-9998.5] * 9, [1e30], [INFINITY]])
def test_mask_fills_and_outliers_do_not_excuse_the_other_elements(extremes):
    assert not agrees([*extremes, 1, 1, 1.5], [*extremes, 1, 1, 1])


def test_a_mismatch_shows_the_worst_element():
    golden = np.zeros((2, 2), np.float32)
    (comparison,) = compare("y", np.array([[0, 1], [3, 0]], np.float32), golden, Tolerance())
    assert comparison.largest_error == 3
    assert comparison.mismatch.startswith("2 of 4 values")
    assert comparison.mismatch.endswith("at [1, 0] got 3.0, expected 0.0")


def test_sequences_are_compared_tensor_by_tensor():
    golden = [np.ones(1), np.ones(2)]
    comparisons = compare("y", [np.ones(1), np.zeros(2)], golden, Tolerance())
    assert [each.name for each in comparisons if each.mismatch] == ["y[1]"]
    assert compare("y", golden[:1], golden, Tolerance())[0].mismatch


def test_the_figures_beside_the_error():
    golden = np.float32([np.arange(10), np.arange(10)])
    ours = golden.copy()
    ours[0, [4, 9]], ours[1, 0] = (9, 4), NAN
    (found,) = compare("y", ours, golden, Tolerance())
    assert (found.top_k, found.non_finite) == ({1: 0.5, 5: 0.9}, 1)
    assert found.cosine == pytest.approx(545 / 570)


def test_the_default_tolerance_does_not_pass_whatever_a_small_tensor_holds():
    golden = [4e-5, -2e-5, 1e-5]
    assert agrees([4e-5, -2e-5, 1.004e-5], golden)
    assert not agrees([4e-5, -2e-5, 1.01e-5], golden)
    assert agrees([0, 0, 0], golden, is_stated=True)
    assert not agrees([0, 0], [1e-7, -2e-7])
    assert not agrees([0, 5e-5], [0, 0])
