import numpy as np

from tests.graph.models import checked, ops, parse, random, rewritten


def test_a_dead_chain_goes_with_its_weights():
    proto = parse("g (float[2] x) => (float[2] y) { a = Mul(x, w)  b = Exp(a)  y = Relu(x) }", w=random(2))
    assert ops(checked(proto, x=random(2))) == ["Relu"]
    assert rewritten(proto)[1] == {"dead nodes removed": 2, "unused initializers removed": 1}


def test_an_unused_input_keeps_its_default():
    model = checked(
        parse("g (float[2] x, float[2] w) => (float[2] y) { y = Relu(x) }", w=random(2)), x=random(2)
    )
    assert list(model.graph.initializers) == ["w"]


BRANCHES = """
    a = Exp(x)
    z = If(c) <then_branch = t () => (float[2] p) { p = Neg(a) },
               else_branch = e () => (float[2] q) { q = Neg(w) }>"""


def test_what_only_a_branch_reads_is_alive():
    proto = parse(f"g (float[2] x, bool c) => (float[2] z) {{ {BRANCHES} }}", w=random(2, seed=1))
    for choice in (True, False):
        assert ops(checked(proto, x=random(2), c=np.array(choice))) == ["Exp", "If"]


def test_what_only_a_dead_branch_reads_is_dead():
    proto = parse(f"g (float[2] x, bool c) => (float[2] y) {{ {BRANCHES}  y = Relu(x) }}", w=random(2))
    model = checked(proto, x=random(2), c=np.array(True))
    assert (ops(model), len(model.graph.initializers)) == (["Relu"], 0)
