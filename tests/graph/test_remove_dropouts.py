import numpy as np
import pytest

from tests.graph.models import checked, ops, parse, random, rewritten


@pytest.mark.parametrize(
    ("dropout", "opset"),
    [
        ("d = Dropout(x)", 21),
        ("d, mask = Dropout(x, ratio)", 21),
        ("d = Dropout(x, ratio, no)", 21),
        ("off = Not(yes)  d = Dropout(x, ratio, off)", 21),
        ("d = Dropout<ratio = 0.5>(x)", 10),
    ],
)
def test_an_inference_dropout_goes(dropout, opset):
    text = f"g (float[N] x) => (float[N] y) {{ {dropout}  y = Relu(d) }}"
    proto = parse(text, opset=opset, ratio=np.float32(0.5), no=False, yes=True)
    assert ops(checked(proto, x=random(8))) == ["Relu"]


@pytest.mark.parametrize(("inputs", "default"), [("", True), (", bool train", False)])
def test_a_dropout_that_trains_or_can_be_told_to_stays(inputs, default):
    text = f"g (float[N] x{inputs}) => (float[N] y) {{ y = Dropout(x, ratio, train) }}"
    assert ops(rewritten(parse(text, ratio=np.float32(0.5), train=default))[0]) == ["Dropout"]


def test_before_opset_7_a_dropout_trains_by_default():
    proto = parse("g (float[N] x) => (float[N] y) { d = Dropout<is_test = 1>(x)  y = Dropout(d) }", opset=6)
    assert rewritten(proto)[1] == {"Dropout removed": 1}


def test_a_dropout_whose_mask_is_read_stays():
    proto = parse("g (float[N] x) => (float[N] y, bool[N] mask) { y, mask = Dropout(x) }")
    assert ops(checked(proto, x=random(4))) == ["Dropout"]


def test_a_dropout_from_an_input_to_an_output_becomes_a_copy():
    assert ops(checked(parse("g (float[N] x) => (float[N] y) { y = Dropout(x) }"), x=random(4))) == [
        "Identity"
    ]
