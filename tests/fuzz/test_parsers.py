"""Whatever our parsers are given, they take it or refuse it in one line."""

import contextlib
import copy
import io
import json
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import onnxfuse
from onnxfuse._cli import main
from onnxfuse._emulator import Machine, SanitizerError
from onnxfuse._optimize import describe
from onnxfuse._toolchain import compile_cuda
from tests.fuzz.budget import fuzzing
from tests.support import parse, random

MODEL = parse(
    """g (float[N, 16] x) => (float[N, 16] y, int64[N, 1] top) {
        p = MatMul(x, w) a = Add(p, b) t = Transpose<perm = [1, 0]>(a) s = Softmax<axis = 0>(t)
        y = Reshape(s, shape) top = ArgMax<axis = 1>(y)
    }""",
    w=random(16, 16),
    b=random(16),
    shape=[-1, 16],
)
RELEASED = Path(__file__).parents[1] / "optimize" / "released"
ODD_VALUES = st.sampled_from(
    [None, True, -1, 0, 1, 3, 2**31, 2**64, 2**127, 0.5, "", "x", "\ud800", [], {}, [[]], [0]]
)
OPTION_TEXT = st.text(st.sampled_from("x=0123456789.e-,y \né"), max_size=24)


def is_answered(*arguments):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(errors := io.StringIO()):
        status = main(list(map(str, arguments)))
    assert status in (0, 1, 2) and "unexpected" not in errors.getvalue(), errors.getvalue()
    return status


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parsers")
    onnx.save(MODEL, folder / "model.onnx")
    np.save(folder / "x.npy", random(3, 16))
    return folder


@st.composite
def damaged_bytes(draw, content):
    content, random = bytearray(content), draw(st.randoms(use_true_random=True))
    for _ in range(draw(st.integers(1, 3))):
        place = random.randrange(len(content))
        content[place : place + random.choice([0, 1, 1, 1, 1, 1, 1, 4])] = random.choice(
            [random.randbytes(1), bytes([random.randrange(20)]), bytes([content[place] ^ 1])]
        )
    return bytes(content)


@st.composite
def damaged_json(draw, content):
    content, random = copy.deepcopy(content), draw(st.randoms(use_true_random=True))
    for _ in range(draw(st.integers(1, 2))):
        holder = content
        while holder:
            key = random.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
            if not isinstance(holder[key], dict | list) or not holder[key] or random.random() < 0.2:
                holder[key] = copy.deepcopy(draw(ODD_VALUES))
                if random.random() < 0.1:
                    del holder[key]
                break
            holder = holder[key]
    return json.dumps(content)


@fuzzing(150)
@given(st.data(), st.booleans())
def test_a_damaged_model(data, is_fused):
    small = copy.deepcopy(MODEL)
    small.graph.input.append(
        onnx.helper.make_tensor_value_info(small.graph.initializer.pop(0).name, 1, [16, 16])
    )
    model = onnxfuse.optimize(small).model if is_fused else small
    content = data.draw(damaged_bytes(model.SerializeToString()))
    try:
        describe(content)
        assert onnxfuse.optimize(content).model.HasField("graph")
    except onnxfuse.InputError as error:
        assert "\n" not in str(error)


@fuzzing(100)
@given(
    content=damaged_json(json.loads((RELEASED / "encoder-1.report.json").read_text()))
    | damaged_json(onnxfuse.optimize(MODEL).report),
    form=st.sampled_from(["text", "json", "markdown", "html"]),
)
def test_a_damaged_report(folder, content, form):
    (path := folder / "damaged.json").write_text(content)
    is_answered("report", path, "--format", form, "-o", folder / "shown")
    is_answered("report", folder / "model.onnx", "--baseline", path)


@fuzzing(15)
@given(content=damaged_json(json.loads((RELEASED / "encoder-1.tuning.json").read_text())))
def test_a_damaged_tuning_file_never_makes_a_kernel_wrong(folder, content):
    (path := folder / "tuning.json").write_text(content)
    data = RELEASED.parents[2] / "models" / "encoder" / "test_data_set_0"
    assert is_answered("verify", RELEASED / "encoder-1.onnx", "--tuning", path, "--data", data) != 1


@fuzzing(100)
@given(
    option=st.sampled_from(["--shape", "--require", "--only"]),
    start=st.sampled_from(["", "x=", "x=2x"]),
    text=OPTION_TEXT,
)
def test_any_text_for_an_option_of_optimize(folder, option, start, text):
    is_answered("optimize", folder / "model.onnx", option, start + text)


@fuzzing(60)
@given(option=st.sampled_from(["--atol", "--rtol", "--data", "--seed"]), text=OPTION_TEXT)
def test_any_text_for_an_option_of_verify(folder, option, text):
    is_answered("verify", folder / "model.onnx", "--device", "cpu", option, text)


@fuzzing(100)
@given(data=st.data(), suffix=st.sampled_from(["npy", "npz", "pb"]))
def test_damaged_data(folder, data, suffix):
    x, content = random(1, 16), io.BytesIO()
    if suffix == "pb":
        onnx.save_tensor(onnx.numpy_helper.from_array(x, "x"), content)
    else:
        (np.save if suffix == "npy" else np.savez)(content, x)
    (place := folder / suffix).mkdir(exist_ok=True)
    (place / f"input_0.{suffix}").write_bytes(data.draw(damaged_bytes(content.getvalue())))
    is_answered("verify", folder / "model.onnx", "--device", "cpu", "--data", place)


@pytest.fixture(scope="module")
def ptx_words():
    texts = (compile_cuda(source, "sm_80").ptx for source in describe(MODEL).kernels.values())
    return [re.findall(r"\w+|\s+|.", text) for text in texts]


@fuzzing(200)
@given(random=st.randoms(use_true_random=True))
def test_damaged_ptx(ptx_words, random):
    words = list(random.choice(ptx_words))
    for _ in range(random.randint(1, 2)):
        odd = random.choice(["", "", "-1", "0", "9" * 30, "0x", "{", "}", ",", ";", ".", "[", "%", "é"])
        words[random.randrange(len(words))] = random.choice([odd, random.choice(words)])
    try:
        Machine("sm_80").load("".join(words))
    except SanitizerError as error:
        assert "\n" not in str(error)
