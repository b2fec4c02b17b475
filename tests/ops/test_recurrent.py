import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import onnxfuse
from tests.ops.tables import Table, ops_without_a_case
from tests.support import assert_matches_reference, parse, random, random_feeds, regions

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def weights(op, directions, features, units, dtype=np.float32):
    columns = GATES[op] * units
    shapes = {"w": (columns, features), "r": (columns, units), "b": (2 * columns,)}
    return {
        name: (random(directions, *shape, seed=seed) / np.sqrt(features + units)).astype(dtype)
        for seed, (name, shape) in enumerate(shapes.items())
    }


def lengths(shape):
    return np.resize([3, 0, 1, 2], shape)


BOTH = "direction='bidirectional'"
TABLES = {
    "LSTM": Table(
        "float[T, B, 6] x, float[2, B, 21] h, float[2, B, 21] c",
        [f"LSTM(x, w, r, b, None, h, c, hidden_size=21, {BOTH}, outputs=3)"],
        sizes={"T": [5, 1, 2], "B": [1, 9, 41]},
        weights=weights("LSTM", 2, 6, 21),
        launches=2,
    ),
    "LSTM with every option": Table(
        "float[4, 5, 3] x, int32[5] n, float[2, 5, 4] h, float[2, 5, 4] c, float[2, 12] p",
        [
            f"LSTM(x, w, r, b, n, h, c, p, hidden_size=4, {BOTH}, clip=0.7, outputs=3)",
            f"LSTM(x, w, r, None, None, h, hidden_size=4, {BOTH}, input_forget=1,"
            " activation_alpha=[0.3, 0.5, 0.8], activation_beta=[0.4, 0.9], outputs=3,"
            " activations=['HardSigmoid', 'LeakyRelu', 'Softsign', 'Sigmoid', 'ScaledTanh', 'Elu'])",
        ],
        feeds={"n": lengths},
        weights=weights("LSTM", 2, 3, 4),
    ),
    "GRU": Table(
        "float[4, B, 3] x, int32[B] n, float[2, B, 17] h",
        [
            f"GRU(x, w, r, b, n, h, hidden_size=17, {BOTH}, clip=0.9, outputs=2)",
            f"GRU(x, w, r, b, None, h, hidden_size=17, {BOTH}, linear_before_reset=1, outputs=2)",
        ],
        sizes={"B": [7]},
        feeds={"n": lengths},
        weights=weights("GRU", 2, 3, 17),
    ),
    "RNN with fed weights": Table(
        "float[4, 3, 2] x, float[1, 5, 2] w, float[1, 5, 5] r, float[1, 10] b, int32[3] n, float[1, 3, 5] h",
        [
            "RNN(x, w, r, b, n, h, hidden_size=5, direction='reverse', outputs=2)",
            "RNN(x, w, r, hidden_size=5, activations=['Affine'],"
            " activation_alpha=[0.3], activation_beta=[0.1])",
        ],
        feeds={"n": lengths},
    ),
    "one of everything": Table(
        "float[1, 1, 1] x", ["GRU(x, w, r, b, hidden_size=1, outputs=2)"], weights=weights("GRU", 1, 1, 1)
    ),
    "half": Table(
        "float16[3, 2, 8] x",
        ["LSTM(x, w, r, b, hidden_size=8, outputs=3)"],
        weights=weights("LSTM", 1, 8, 8, np.float16),
    ),
}


@pytest.mark.parametrize("name", TABLES)
def test_matches_onnx_runtime(name, device):
    TABLES[name].check(device)


def test_every_op_has_a_case():
    assert not ops_without_a_case("recurrent", TABLES)


def test_batch_first_doubles_match_the_standard(device):
    """ONNX Runtime has neither. So many sequences also share blocks on a GPU."""
    model = parse(
        """g (double[B, 2, 3] x, double[B, 2, 4] h) => (double[B, 2, 2, 4] y, double[B, 2, 4] last) {
            y, last = LSTM<hidden_size = 4, layout = 1, direction = "bidirectional">(x, w, r, b, "", h)
        }""",
        **weights("LSTM", 2, 3, 4, np.float64),
    )
    standard = ReferenceEvaluator(model)
    assert_matches_reference(model, device, reference=lambda **feeds: standard.run(None, feeds), B=83)


def test_what_follows_a_recurrence_is_its_epilogue(device):
    model = parse(
        """g (float[T, 1, 6] x) => (float[T, 1, 32] y, float[2, 1, 16] z) <int64[3] s = {0, 0, -1}> {
            all, "", c = LSTM<hidden_size = 16, direction = "bidirectional">(x, w, r, b)
            turned = Transpose<perm = [0, 2, 1, 3]>(all)
            joined = Reshape(turned, s)
            y = Relu(joined)
            z = Neg(c)
        }""",
        **weights("LSTM", 2, 6, 16),
    )
    assert regions(model) == [("recurrence", ["LSTM", "Transpose", "Reshape", "Relu", "Neg"])]
    assert_matches_reference(model, device, launches=2, T=[3, 1])


MASKED = parse(
    """g (float[T, B, 3] x, int32[B] n) => (float[T, 1, B, 4] y, float[1, B, 4] h) {
        y, h = LSTM<hidden_size = 4, direction = "reverse">(x, w, r, b, n)
    }""",
    **weights("LSTM", 1, 3, 4),
)


@pytest.mark.parametrize("length", [-1, 4])
def test_a_length_outside_the_steps_is_an_error(length, device):
    with pytest.raises(onnxfuse.InputError, match="sequence length"):
        onnxfuse.InferenceSession(MASKED, device).run(
            None, {"x": random(3, 2, 3), "n": np.int32([1, length])}
        )


def test_nan_spreads_only_within_the_length_of_its_own_sequence(device):
    x = random(3, 2, 3)
    x[1:, 0] = x[1, 1] = np.nan
    y, h = onnxfuse.InferenceSession(MASKED, device).run(None, {"x": x, "n": np.int32([1, 3])})
    assert np.isnan(y).all(axis=(1, 3)).tolist() == [[False, True], [False, True], [False, False]]
    assert np.isnan(h).any(axis=(0, 2)).tolist() == [False, True]


def test_an_empty_batch_gives_empty_results(device):
    results = onnxfuse.InferenceSession(MASKED, device).run(None, random_feeds(MASKED, T=3, B=0))
    assert [x.shape for x in results] == [(3, 1, 0, 4), (1, 0, 4)]


def test_results_do_not_depend_on_the_threads():
    feeds = random_feeds(MASKED, {"n": lengths}, T=3, B=13)
    alone, shared = (onnxfuse.InferenceSession(MASKED, "cpu", threads=n).run(None, feeds) for n in (1, 3))
    np.testing.assert_array_equal(alone[0], shared[0])


@pytest.mark.parametrize(
    ("steps", "units", "attributes", "reason"),
    [
        (2, 725, "", "a kernel takes at most 2 MiB of recurrent weights for a direction"),
        (0, 2, "", "it has no steps, features or units"),
        (
            2,
            2,
            ', activations = ["Elu"]',
            "runtimes disagree on an activation's alpha or beta that is left out",
        ),
    ],
)
def test_a_refusal_has_its_reason(steps, units, attributes, reason):
    model = parse(f"""
        g (float[{steps}, 1, 1] x, float[1, {units}, 1] w, float[1, {units}, {units}] r)
            => (float[{steps}, 1, 1, {units}] y) {{ y = RNN<hidden_size = {units}{attributes}>(x, w, r) }}""")
    assert [x["reason"] for x in onnxfuse.optimize(model).report["fallbacks"]] == [reason]
