import numpy as np
import onnx
import pytest

from onnxfuse import InputError, backend
from scripts import conformance
from tests.support import parse

X = np.float32([-1, 2])
# Half weights, a log near zero, fallbacks that need shapes, and a corner that runtimes disagree on.
HARD = (
    "attention_4d_fp16",
    "attention_4d_causal_fp16",
    "logsoftmax_small_log_probability_float32_axis_0",
    "causal_conv_with_state_basic",
    "linear_attention_decode_step",
    "averagepool_3d_dilations_large_count_include_pad_is_1",
)


@pytest.mark.parametrize("device", ["EMULATOR", "CPU"])
def test_the_interface_of_onnx(device):
    model = parse("g (float[2] x) => (float[2] y) { y = Relu(x) }")
    assert backend.supports_device(device) and not backend.supports_device("TPU")
    for inputs in (X, [X], {"x": X}):
        assert backend.prepare(model, device).run(inputs).y.tolist() == [0, 2]
    assert backend.run_node(onnx.helper.make_node("Mul", ["a", "a"], ["b"]), [X, X], device)[0].tolist() == [
        1,
        4,
    ]
    with pytest.raises(InputError, match="2 inputs were given"):
        backend.run_model(model, [X, X], device)


@pytest.mark.slow
def test_a_sample_of_onnxs_own_cases(device):
    """`python -m scripts.conformance` runs them all."""
    names = [name for name, case in conformance.all_cases().items() if case.kind != "real"]
    chosen = {*names[::40], *(x for x in names if any(part in x for part in HARD))}
    outcomes = [conformance.check(name, device) for name in sorted(chosen)]
    assert [x for x in outcomes if x.is_a_fault] == []
    assert sum(x.ours == conformance.PASSED and not x.fallback_nodes for x in outcomes) > len(outcomes) / 2


def test_one_node_takes_a_bare_array_a_sequence_and_other_domains():
    def run(op_type, inputs, **options):
        return backend.run_node(onnx.helper.make_node(op_type, ["x"], ["y"], **options), inputs, "EMULATOR")[
            0
        ]

    assert run("Relu", np.stack([X, X])).tolist() == [[0, 2], [0, 2]]
    assert run("ConcatFromSequence", [[X, X[:1]]], axis=0).tolist() == [-1, 2, -1]
    assert run("LabelEncoder", np.int64([4]), domain="ai.onnx.ml", keys_int64s=[4], values_int64s=[7]) == 7
    with pytest.raises(InputError, match="2 inputs were given"):
        run("Relu", [X, X])
