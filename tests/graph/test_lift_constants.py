import numpy as np
import pytest

from onnxfuse._graph.io.load import load_model
from onnxfuse._graph.passes.simplify import normalize
from tests.graph.models import assert_same_results, checked, ops, parse


@pytest.mark.parametrize(
    ("declared", "attribute"),
    [
        ("float16[2]", "value = float16[2] {15360, 16384}"),
        ("float", "value_float = 0.1"),
        ("float[2]", "value_floats = [0.1, -0.0]"),
        ("int64", "value_int = 9007199254740993"),
        ("int64[2]", "value_ints = [1, -2]"),
        ("string", 'value_string = "né"'),
        ("string[2]", 'value_strings = ["a", ""]'),
    ],
)
def test_every_form_of_constant_becomes_an_initializer(declared, attribute):
    proto = parse(f"g () => ({declared} y) {{ y = Constant<{attribute}>() }}")
    model = load_model(proto)
    normalize(model)
    assert (ops(model), list(model.graph.initializers)) == ([], ["y"])
    assert_same_results(proto, model)


def test_a_constant_in_a_branch_stays_there():
    proto = parse("""g (bool c) => (float y) {
        y = If(c) <then_branch = t () => (float k) { k = Constant<value_float = 1.0>() },
                   else_branch = e () => (float k) { k = Constant<value_float = 2.0>() }>
    }""")
    assert not checked(proto, c=np.array(False)).graph.initializers
