"""Each collective by itself, under real MPI."""

import pytest

import onnxfuse
from tests.distributed.support import assert_ranks_match, rank_models


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("kind", ["float", "float16", "int64", "int8"])
def test_every_collective_on_sizes_that_the_ranks_may_not_divide(ranks, host_device, size, kind):
    models = rank_models(
        f"""
        g ({kind}[B, S, 6] x) => ({kind}[B, S, 6] summed, {kind}[?, S, 6] first, {kind}[B, ?, 6] middle,
                {kind}[?, S, 6] rows, {kind}[B, ?, 6] places, {kind}[B, S, 6] swapped) {{
            summed = AllReduce(x)
            first = AllGather<axis = 0>(x)
            middle = AllGather<axis = -2>(x)
            rows = ReduceScatter<axis = 0>(x)
            places = ReduceScatter<axis = 1>(x)
            swapped = AllToAll(x)
        }}""",
        size,
    )
    assert_ranks_match(ranks, models, host_device, "auto", exchanges=0, B=[2, 1, 3], S=[7, 1, 6])


def test_a_blocking_collective_of_dense_buffers_is_one_launch():
    text = """g (float[1, 8, 6] x) => (float[1, 8, 6] y) {
        p = ReduceScatter<axis = 1>(x) y = AllGather<axis = 1>(p) }"""
    assert onnxfuse.optimize(rank_models(text, 2)[0]).report["summary"]["kernels_after"] == 2


def test_constants_scalars_sizes_and_several_operands(ranks, host_device):
    models = rank_models(
        """
        g (float[N, 3] x, float s) => (float[4] c, float t, float[N, 3] y, int64[4] sizes, float[N, 6] both) {
            c = AllGather<axis = 0>(w)
            t, y = AllReduce(s, x)
            shape = Shape(x)
            sizes = AllGather<axis = 0>(shape)
            negated = Neg(x)
            both = Concat<axis = 1>(y, negated)
        }""",
        2,
        w=(2,),
    )
    assert_ranks_match(ranks, models, host_device, "auto", N=[5, 0])


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("AllGather(x)", "must state its axis"),
        ("AllGather<axis = 2>(x)", "axis 2 is outside rank 2"),
        ("AllToAll(x)", "15 elements do not make 2 equal chunks"),
        ("AllGather<axis = 0, group_size = 4>(x)", "for 4 ranks in one place and for 2 in another"),
        ("AllGather<axis = 0, group_size = 0>(x)", "from 1 to 1,024"),
        ("AllReduce<op = 1>(x)", "no kernel takes its attribute op"),
    ],
)
def test_a_collective_with_no_clear_meaning_is_refused(node, message):
    model, _ = rank_models(f"g (float[3, 5] x) => (float[?, ?] y) {{ y = {node} }}", 2)
    with pytest.raises(onnxfuse.InputError, match=message):
        onnxfuse.optimize(model)


def test_a_collective_in_a_body_that_onnx_runtime_would_run_is_refused():
    text = """
        g (float[3, 5] x) => (float[3, 5] y) {
            y = Scan<num_scan_inputs = 1, body = b (float[5] r) => (float[5] s) {
                s = com.microsoft.AllReduce(r)
            }>(x)
        }"""
    with pytest.raises(onnxfuse.InputError, match="has a collective"):
        onnxfuse.optimize(rank_models(text, 2)[0])
