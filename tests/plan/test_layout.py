"""Tensors between kernels are stored as suits the kernels; the caller's stay row-major."""

import numpy as np

from tests.kernels.inspection import weights_of
from tests.support import assert_matches_reference, parse, random


def output_strides(session):
    ((partition, _),) = session._last_visits
    return [partition.graph.layouts[x].strides for kernel in partition.graph.kernels for x in kernel.outputs]


def test_channels_last_spreads_from_one_convolution_to_the_next_without_a_copy():
    model = parse(
        """
        g (float[2, 8, 6, 6] x) => (float[2, 8, 5, 5] y) {
            a = Conv<pads = [1, 1, 1, 1]>(x, w)
            b = MaxPool<kernel_shape = [2, 2]>(a)
            c = Conv<group = 8, pads = [1, 1, 1, 1]>(b, depthwise)
            d = Softmax<axis = 1>(c)
            y = Conv<pads = [1, 1, 1, 1]>(d, w)
        }""",
        w=random(8, 8, 3, 3) / 16,
        depthwise=random(8, 1, 3, 3) / 3,
    )
    *between, last = output_strides(assert_matches_reference(model, launches=5))
    assert between == [(288, 1, 48, 8), *[(200, 1, 40, 8)] * 3]
    assert last == (200, 25, 5, 1)


def test_a_pointwise_kernel_stores_channels_last_for_the_convolution_after_it():
    model = parse(
        """
        g (float[2, 64, 6, 6] x) => (float[2, 8, 4, 4] y) {
            a = Tanh(x)
            y = Conv(a, w)
        }""",
        w=random(8, 64, 3, 3),
    )
    assert output_strides(assert_matches_reference(model, launches=2))[0] == (2304, 1, 384, 64)


def test_a_convolutions_result_that_the_caller_also_wants_stays_row_major():
    model = parse(
        """
        g (float[2, 8, 6, 6] x) => (float[2, 8, 4, 4] a, float[2, 8, 2, 2] y) {
            a = Conv(x, w)
            y = Conv(a, w)
        }""",
        w=random(8, 8, 3, 3),
    )
    assert output_strides(assert_matches_reference(model, launches=2)) == [(128, 16, 4, 1), (32, 4, 2, 1)]


def test_flattening_a_channels_last_tensor_keeps_the_models_order():
    model = parse(
        """
        g (float[2, 8, 6, 6] x) => (float[2, 10] y) {
            a = Conv(x, w)
            flat = Flatten(a)
            y = MatMul(flat, classes)
        }""",
        w=random(8, 8, 3, 3),
        classes=random(128, 10),
    )
    assert_matches_reference(model, launches=2)


def test_a_weight_is_packed_once_for_all_that_read_it_alike():
    w = random(20, 20)
    model = parse(
        """
        g (float[3, 20] x) => (float[3, 20] y) {
            a = MatMul(x, w)
            y = MatMul(a, w)
        }""",
        w=w,
    )
    (weight,) = weights_of(assert_matches_reference(model, launches=2))
    np.testing.assert_array_equal(weight.array().view(np.float32), np.pad(w.T, [(0, 0), (0, 12)]))


def test_an_axis_of_joined_heads_stays_innermost():
    model = parse(
        """
        g (float[1, 4, 40, 16] x) => (float[1, 40, 8] y) {
            t = Transpose<perm = [0, 2, 1, 3]>(x)
            joined = Reshape(t, shape)
            top = ReduceMax(joined)
            scaled = Div(joined, top)
            y = MatMul(scaled, w)
        }""",
        shape=[1, 40, 64],
        w=random(64, 8),
    )
    assert (2560, 64, 1) in output_strides(assert_matches_reference(model))
