from onnxfuse._graph.edges import reads
from onnxfuse._graph.io.load import load_model
from tests.graph.models import parse


def names_read(text):
    return [value.name for value in reads(load_model(parse(text)).graph[-1])]


def test_omitted_and_repeated_inputs_are_left_out():
    assert names_read('g (float x) => (float y) { y = Clip(x, "", x) }') == ["x"]


def test_captures_at_any_depth_follow_the_inputs_and_local_values_do_not():
    assert names_read("""
        g (float x, float u, float v, int64 n) => (float y) {
            y = Loop(n, "", x) <body = b (int64 i, bool go, float s) => (bool on, float r) {
                on = Identity(go)
                t = Add(s, v)
                r = If(go) <then_branch = p () => (float a) { a = Add(t, u) },
                            else_branch = q () => (float b) { b = Add(x, v) }>
            }>
        }""") == ["n", "x", "v", "u"]
