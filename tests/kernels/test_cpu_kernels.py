"""What only the C templates have: their blocks and tasks, their instruction sets and their own functions."""

import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from onnxfuse import InferenceSession
from onnxfuse._support import cores
from tests.kernels import sanitizing
from tests.kernels.inspection import last_calls, last_schedules
from tests.kernels.test_attention import assert_attends, attention
from tests.kernels.test_causal_attention import SPELLINGS, assert_skips, causal
from tests.kernels.test_gemm import product
from tests.kernels.test_gemv import SPELLINGS as FOUR_BIT_SPELLINGS
from tests.kernels.test_gemv import four_bit_siblings
from tests.kernels.test_source import every_template
from tests.ops.codes import codes
from tests.support import assert_matches_reference, parse, random, random_feeds

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("transposed", [False, True])
def test_products_of_every_height_and_several_blocks(instructions, transposed):
    model, reference = product("float", transposed, transposed)
    sizes = {"M": [*range(1, 14), 401, 25], "N": [33] * 13 + [7, 1100], "K": [19] * 13 + [1025, 2100]}
    assert_matches_reference(model, "cpu", reference=reference, **sizes)


def test_packed_siblings_with_ragged_panels_and_a_deep_sum(instructions):
    model = parse(
        """
        g (float[M, 1101] x) => (float[M, 41] y, float[M, 70] other) {
            gate = MatMul(x, a) up = MatMul(x, b) active = Sigmoid(gate) y = Mul(active, up)
            other = MatMul(x, c)
        }""",
        **{name: random(1101, n, seed=n) / 33 for name, n in {"a": 41, "c": 70}.items()},
        b=random(1101, 41),
    )
    assert len(last_calls(assert_matches_reference(model, "cpu", M=[1, 2, 29]))) == 1


@pytest.mark.parametrize("weights", ["seven bits", "eight bits", "fed"])
def test_bytes_never_saturate(instructions, weights):
    largest = 64 if weights == "seven bits" else 127
    b = np.where(codes(np.int8, 1, 35) < 0, -largest, largest).repeat(4203, 0).astype(np.int8)
    b[::7] = codes(np.int8, 601, 35) // 2
    model = parse(
        "g (uint8[M, 4203] a, int8[4203, 35] b) => (int32[M, 35] y) { y = MatMulInteger(a, b, za, zb) }",
        za=np.uint8(3),
        zb=codes(np.int8, 35),
        **({} if weights == "fed" else {"b": b}),
    )
    feeds = {
        "a": lambda shape: 255 - random(*shape, dtype=np.uint8),
        **({"b": b} if weights == "fed" else {}),
    }

    def reference(a, **_):
        return [((a.astype(int) - 3) @ (b.astype(int) - codes(np.int8, 35))).astype(np.int32)]

    session = assert_matches_reference(model, "cpu", feeds=feeds, reference=reference, M=[1, 14])
    assert ("GEMM_TYPE GEMM_U8S7" in last_calls(session)[0].source) == (weights == "seven bits")


@pytest.mark.parametrize("spelling", FOUR_BIT_SPELLINGS[::3])
def test_a_few_rows_multiply_four_bit_codes_as_they_are_read(instructions, spelling):
    model = four_bit_siblings(spelling, depth=1088)
    session = assert_matches_reference(model, "cpu", M=[5, 1, 2, 3, 4])
    assert "#define GEMV_M 4" in last_calls(session)[0].source


def convolution(channels, columns, attributes="pads = [1, 1, 1, 1]", before="Identity"):
    return parse(
        f"""
        g (float[N, {channels}, H, W] x) => (float[N, {columns}, Y, X] y) {{
            seen = {before}(x) sums = Conv<{attributes}>(seen, w, b) y = Neg(sums)
        }}""",
        w=random(columns, channels, 3, 3),
        b=random(columns),
    )


@pytest.mark.parametrize("pads", [[1, 1, 1, 1], [0, 2, 1, 0]], ids=["same", "uneven"])
def test_winograd_at_odd_and_even_sizes(instructions, pads):
    model = convolution(32, 70, f"pads = {pads}", "Identity" if pads[0] else "Exp")
    session = assert_matches_reference(model, "cpu", N=[1, 1, 3, 1], H=[3, 10, 7, 33], W=[3, 12, 5, 20])
    assert "Winograd" in last_schedules(session)


@pytest.mark.parametrize("attributes", ["strides = [2, 1]", "dilations = [1, 2]"])
def test_taps_that_do_not_slide_are_not_for_winograd(attributes):
    session = assert_matches_reference(convolution(32, 32, attributes), "cpu", N=1, H=30, W=30)
    assert "Winograd" not in last_schedules(session)


@pytest.mark.parametrize("special", [np.inf, np.nan])
def test_winograd_spreads_no_infinity_or_nan(special):
    x = random(1, 32, 12, 12)
    x[0, 5, 3, 4] = special
    session = assert_matches_reference(convolution(32, 32), "cpu", feeds={"x": x})
    assert "Winograd" in last_schedules(session)
    assert np.count_nonzero(~np.isfinite(session.run(None, {"x": x})[0])) == 9 * 32


def test_attention_over_several_blocks_of_queries_and_keys(instructions):
    assert_attends(
        attention("float", 20, 37), "cpu", "fp32", cpu_launches=[2, 1, 1], S=[1, 13, 530], T=[600, 256, 257]
    )


def test_hidden_keys_are_skipped_in_every_block():
    assert_skips(causal(SPELLINGS["with padding"]), "cpu", S=[600, 3], T=[600, 700])


def test_every_template(instructions):
    assert_matches_reference(every_template(), "cpu", N=2, H=6, S=11)


def test_the_count_of_threads_changes_no_bit(monkeypatch):
    monkeypatch.setattr(cores, "thread_count", lambda wanted: wanted)
    model = every_template()
    feeds = random_feeds(model, N=3, H=40, S=300)
    runs = [InferenceSession(model, "cpu", threads=x).run(None, feeds) for x in (1, 2, 7)]
    assert len({b"".join(y.tobytes() for y in outputs) for outputs in runs}) == 1


@pytest.mark.parametrize("axis", [0, 1])
def test_a_long_sum_of_equal_terms_does_not_drift(instructions, axis):
    model = parse(
        f"g (float[M, N] x) => (float[A, B] y) <int64[1] axes = {{{axis}}}> {{ y = ReduceSum(x, axes) }}"
    )
    x = np.full((20, 500_000) if axis else (100_000, 260), 0.1, np.float32)
    (y,) = InferenceSession(model, "cpu").run(None, {"x": x})
    np.testing.assert_allclose(y, x.shape[axis] / 10, rtol=2e-6)


# Every 4,099th float, and the neighbours of where the functions change their ways.
EDGES = np.float32([0, 1, 5, 10, 87, 87.4, 88.72, 88.73, 89, 103.9, 104, 3e38, np.inf, np.nan])
FLOATS = np.concatenate([np.arange(0, 2**32, 4099).astype(np.uint32).view(np.float32), EDGES, -EDGES])
FUNCTIONS = {
    "Exp": (np.exp, 1.5e-7),
    "Tanh": (np.tanh, 3e-7),
    "Erf": (np.vectorize(math.erf), 3e-7),
    "Sin": (np.sin, 2e-7),
    "Cos": (np.cos, 2e-7),
    "Sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 3e-7),
}


def test_functions_keep_their_stated_errors_and_their_special_values(instructions):
    outputs = ", ".join(f"float[N] y{name}" for name in FUNCTIONS)
    model = parse(f"g (float[N] x) => ({outputs}) {{ {' '.join(f'y{x} = {x}(x)' for x in FUNCTIONS)} }}")
    results = InferenceSession(model, "cpu").run(None, {"x": FLOATS})
    for ours, (name, (function, error)) in zip(results, FUNCTIONS.items(), strict=True):
        with np.errstate(all="ignore"):
            exact = function(FLOATS.astype(np.float64))
            exact = np.where(np.isinf(exact.astype(np.float32)), np.inf, exact)
        np.testing.assert_allclose(ours, exact, error, 2e-38 if name == "Sigmoid" else 2**-148, err_msg=name)


def under_the_sanitizer(*arguments):
    if sanitizing.IS_ON or (environment := sanitizing.environment()) is None:
        pytest.skip("the compiler has no AddressSanitizer, or it is on already")
    command = [sys.executable, "-m", "pytest", "-v", "-s", *arguments]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False)


@pytest.mark.slow
def test_the_sanitizer_finds_nothing_in_the_templates_and_does_find_a_planted_fault():
    """docs/cpu.md has the command that runs all the kernel tests so."""
    finished = under_the_sanitizer(
        *(f"tests/kernels/test_cpu_{x}.py" for x in ("convolution", "int8_blocks", "kernels")),
        "-k",
        "(native and not functions) or one_past",
    )
    assert finished.stdout.count("PASSED") >= 8 and "FAILED" not in finished.stdout, finished.stdout
    assert "test_a_read_one_past_the_end" in finished.stdout.splitlines()[-1]
    assert "heap-buffer-overflow" in finished.stderr


def test_a_read_one_past_the_end(request, monkeypatch):
    """Ends the process, for the test above."""
    if not sanitizing.IS_ON or "one_past" not in request.config.option.keyword:
        pytest.skip("is only run to see the sanitizer stop it")
    from onnxfuse._targets.cpu import target

    build = target.compile_kernels
    monkeypatch.setattr(
        target,
        "compile_kernels",
        lambda sources, arch: build([x.replace("(in0 + (", "(in0 + 1 + (") for x in sources], arch),
    )
    assert_matches_reference(parse("g (float[37] x) => (float[37] y) { y = Relu(x) }"), "cpu")
