import numpy as np

from tests.graph.models import checked, ops, parse, random, rewritten


def test_identities_go_and_the_output_keeps_its_name():
    proto = parse(
        "g (float[N] x) => (float[N] y) { a = Identity(x)  b = Relu(a)  c = Identity(b)  y = Identity(c) }"
    )
    assert ops(checked(proto, x=random(3))) == ["Relu"]
    assert rewritten(proto)[1] == {"Identity removed": 3}


def test_an_identity_from_an_input_to_an_output_stays():
    assert ops(checked(parse("g (float[N] x) => (float[N] y) { y = Identity(x) }"), x=random(3))) == [
        "Identity"
    ]


def test_two_outputs_of_one_value_keep_both_names():
    proto = parse(
        "g (float[N] x) => (float[N] y, float[M] z) { a = Relu(x)  y = Identity(a)  z = Identity(a) }"
    )
    assert ops(checked(proto, x=random(3))) == ["Relu", "Identity"]


def test_a_body_whose_own_value_has_the_name_of_the_source_still_reads_the_source():
    proto = parse("""
        g (float[2] x, int64 n) => (float[2] y) {
            alias = Identity(x)
            y = Loop(n, "", x) <body = b (int64 i, bool go, float[2] x) => (bool on, float[2] sum) {
                on = Identity(go)
                sum = Add(x, alias)
            }>
        }""")
    assert ops(checked(proto, x=random(2), n=np.array(3))) == ["Loop"]


def test_a_stale_shape_of_another_rank_does_not_stop_it():
    proto = parse(
        "g (float[N] x) => (float[N] y) <float[2, 2] a> { a = Relu(x)  b = Identity(a)  y = Identity(b) }"
    )
    assert rewritten(proto)[1] == {"Identity removed": 2}
