"""Each of these would end the process in ONNX Runtime."""

import numpy as np
import pytest

import onnxfuse
from tests.support import parse, random_feeds

GATES = "float[1, 6, 2] w"
BYTES = "uint8[2] u, float s, uint8 z"
WORDS = 'mode = "TF", min_gram_length = 1, max_gram_length = 1, max_skip_count = 0, ngram_counts = [0]'


@pytest.mark.parametrize(
    ("inputs", "node", "message"),
    [
        ("float[2] x", 'y = Max(x, "")', "lacks its required input"),
        ("float[2] x", 'y = Einsum<equation = "i,i">(x, "")', "lacks its required input"),
        ("float[2] x", 'y, "" = Split<num_outputs = 2>(x)', "lacks its required output"),
        (
            "float[2, 2] x, float[2] g",
            'y, "", v = BatchNormalization<training_mode = 1>(x, g, g, g, g)',
            "trains",
        ),
        (
            "int64[2] i",
            f"y = TfIdfVectorizer<{WORDS}, ngram_indexes = [0], pool_int64s = [1, 2]>(i)",
            "n-grams",
        ),
        (BYTES, "y = com.microsoft.QLinearSigmoid(u, s, z, s)", "needs 5"),
        (BYTES, 'y = com.microsoft.QLinearConcat<axis = 0>(s, z, u, "", z)', "leaves out an input"),
        ("float[2] x, int64[2] n", "y = ReverseSequence(x, n)", "rank of at least 2"),
        (f"float[0, 1, 2] x, {GATES}", "y = GRU<hidden_size = 2>(x, w, w)", "input 0 is empty"),
        ("float[1, 9, 1] x, int64 step", 'y = STFT(x, step, "", zero)', "frame_length below 1"),
        (
            "float[2, 2] x, float[0, 2] e, float[2] g",
            "y = com.microsoft.SkipLayerNormalization(x, e, g)",
            "empty",
        ),
    ],
)
def test_a_node_is_refused_on_load(inputs, node, message):
    with pytest.raises(onnxfuse.InputError, match=message):
        onnxfuse.optimize(parse(f"g ({inputs}) => (float y) {{ {node} }}", zero=np.int64(0)))


@pytest.mark.parametrize(
    ("inputs", "body", "message"),
    [
        ("float[N, N, 2] x, float[1, 8, 2] w", "y = LSTM<hidden_size = 2>(x, w, w)", "input 0 is empty"),
        (f"float[N, 1, 2] x, {GATES}", "v = Relu(x)  y = GRU<hidden_size = 2>(v, w, w)", "input 0 is empty"),
        ("float[2, 1] x, int64[2] n", "v = Squeeze(x)  y = ReverseSequence(v, n)", "rank of at least 2"),
        ("float[1, 9, 1] x, int64 step, int64 n", 'm = Sub(n, n)  y = STFT(x, step, "", m)', "frame_length"),
    ],
)
def test_an_operand_is_refused_in_a_run(inputs, body, message, device):
    model = parse(f"g ({inputs}) => (float y) {{ {body} }}")
    session = onnxfuse.InferenceSession(model, device)
    with pytest.raises(onnxfuse.InputError, match=message):
        session.run(None, random_feeds(model, N=0))
