"""What only a GPU has: other libraries' tensors, streams and graph replay."""

import numpy as np
import pytest

from onnxfuse import InferenceSession, InputError
from onnxfuse._targets.registry import cuda_available
from tests.support import assert_close, parse, random, reference_outputs

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not cuda_available(), reason="no CUDA GPU")]

LAYER = """
    g (float[M, 16] x, float[M, 16] residual) => (float[M, 16] y) {
        p = MatMul(x, w)
        sum = Add(p, residual)
        y = Softmax(sum)
    }"""


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture(params=["cupy", "torch"])
def to_gpu(request, cupy):
    if request.param == "cupy":
        return cupy.asarray
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return lambda array: torch.from_numpy(array).cuda()


@pytest.fixture
def model():
    return parse(LAYER, w=random(16, 16) / 4)


def layer_feeds(rows, seed=0):
    return {"x": random(rows, 16, seed=seed), "residual": random(rows, 16, seed=seed + 100)}


@pytest.mark.parametrize(
    ("shape", "view"),
    [
        pytest.param((5, 16), lambda x: x, id="contiguous"),
        pytest.param((16, 5), lambda x: x.T, id="transposed"),
        pytest.param((10, 17), lambda x: x[::2, 1:], id="strided"),
        pytest.param((81,), lambda x: x[1:].reshape(5, 16), id="misaligned"),
    ],
)
def test_one_tensor_on_the_gpu_makes_the_outputs_cupy_arrays(cupy, to_gpu, model, shape, view):
    x, residual = random(*shape), random(5, 16, seed=1)
    (y,) = InferenceSession(model, "cuda", "fp32").run(None, {"x": view(to_gpu(x)), "residual": residual})
    assert isinstance(y, cupy.ndarray)
    assert_close([y.get()], reference_outputs(model, {"x": view(x), "residual": residual}))


def test_a_tensor_on_the_gpu_is_checked_like_any_other(to_gpu, model):
    feeds = {**layer_feeds(5), "x": to_gpu(random(5, 16, dtype=np.float64))}
    with pytest.raises(InputError, match="must be float32, not float64"):
        InferenceSession(model, "cuda").run(None, feeds)


def test_a_replayed_graph_sees_new_inputs_and_leaves_earlier_outputs_alone(to_gpu, model):
    session = InferenceSession(model, "cuda", "fp32")
    feeds = [layer_feeds(5, seed) for seed in range(5)]
    # All are alive at once, so each is at another address.
    tensors = [{name: to_gpu(x) for name, x in fed.items()} for fed in feeds]
    results = [session.run(None, fed) for fed in tensors]
    assert_close([[y.get()] for (y,) in results], [reference_outputs(model, fed) for fed in feeds])


def test_a_shape_gets_a_graph_only_when_it_comes_again(model):
    session, captured = InferenceSession(model, "cuda", "fp32"), []
    for seed in range(3):
        feeds = layer_feeds(5, seed)
        assert_close(session.run(None, feeds), reference_outputs(model, feeds))
        ((_, binding),) = session._last_visits
        captured.append(binding.commands._graph is not None)
    assert captured == [False, True, True]


def test_an_input_that_the_callers_stream_is_still_writing_is_waited_for(cupy, model):
    session, feeds = InferenceSession(model, "cuda", "fp32"), layer_feeds(5)
    session.run(None, feeds)
    with cupy.cuda.Stream(non_blocking=True):
        source, x, ballast = cupy.asarray(feeds["x"]), cupy.zeros((5, 16), np.float32), cupy.zeros(2**26)
        for _ in range(20):
            ballast += 1
        x[...] = source
        (y,) = session.run(None, {**feeds, "x": x})
        assert_close([y.get()], reference_outputs(model, feeds))


def test_tensors_on_the_gpu_pass_through_a_fallback(cupy):
    model = parse("""
        g (float[3, 3] x) => (float determinant, float[3, 3] y) {
            inner = Tanh(x)
            determinant = Det(inner)
            y = Mul(inner, determinant)
        }""")
    x = random(3, 3)
    outputs = InferenceSession(model, "cuda").run(None, {"x": cupy.asarray(x)})
    assert all(isinstance(output, cupy.ndarray) for output in outputs)
    assert_close([output.get() for output in outputs], reference_outputs(model, {"x": x}))
