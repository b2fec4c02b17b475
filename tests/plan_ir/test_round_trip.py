"""A plan is data: after a trip through JSON it runs at any size, with no model and no generator."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from onnxfuse import InferenceSession, InputError
from onnxfuse._plan_ir.printer import plan_text
from onnxfuse._plan_ir.serialize import plan_from_json, plan_to_json
from onnxfuse._runtime.interpreter import Interpreter
from onnxfuse._runtime.values import dtype_of
from onnxfuse._targets.registry import open_device
from tests.kernels.test_im2col import LOPSIDED, channels_last
from tests.support import assert_close, parse, random, random_feeds, reference_outputs

ENCODER = Path(__file__).parents[2] / "models" / "encoder" / "model.onnx"


class Loaded:
    """The plan for `feeds`, on a device of its own."""

    def __init__(self, model, feeds, device, complete=True, **options):
        session = InferenceSession(model, device, **options)
        partition, sizes = session._engine.first_partition(session._inputs.checked(feeds))
        original = partition.complete_plan() if complete else partition.plan_at(sizes)
        self.plan = plan_from_json(text := plan_to_json(original))
        assert (plan_to_json(self.plan), plan_text(self.plan)) == (text, plan_text(original))
        self.interpreter = Interpreter(open_device(device, options.get("arch")))
        self.executable = self.interpreter.load(self.plan, partition.weights)

    def run(self, feeds):
        """The outputs by name, or None if the guards refuse."""
        inputs = [feeds[x.name] for x in self.plan.inputs]
        specs = (
            (dtype_of(array), array.shape, None if x.elements is None else tuple(array.tolist()))
            for x, array in zip(self.plan.inputs, inputs, strict=True)
        )
        with self.interpreter.device.active():
            if (binding := self.executable.bind(tuple(specs))) is None:
                return None
            results = self.interpreter.run(binding, inputs, to_host=True)
        return {x.name: result for x, result in zip(self.plan.outputs, results, strict=True)}

    def check(self, model, feeds, precision="fp32"):
        results = self.run(feeds)
        assert_close(
            [results[x.name] for x in model.graph.output], reference_outputs(model, feeds), precision
        )


def test_an_encoder_runs_at_its_own_sizes_and_at_others_that_its_guards_allow(device):
    def feeds(*shape):
        ones = np.ones(shape, np.int64)
        return {
            "input_ids": 8 + random(*shape, dtype=np.int64),
            "token_type_ids": ones,
            "attention_mask": ones,
        }

    model = onnx.load(ENCODER)
    loaded = Loaded(model, feeds(1, 16), device)
    for shape in ((1, 16), (3, 37), (2, 1)):
        loaded.check(model, feeds(*shape))
    assert loaded.run(feeds(1, 129)) is None  # past the table of positions


# Each has a first size at which it gets a variant that would be wrong at the later ones.
SPECIALIZED = {
    "gemv": ("(float[M, 64] x) => (float[M, 64] y) { y = MatMul(x, w) }", {"M": [1, 70]}),
    "split-K": (
        "(float[M, K] x, float[K, N] v) => (float[M, N] y) { y = MatMul(x, v) }",
        {"M": [16, 33, 1], "N": [32, 9, 1], "K": [2048, 3, 70]},
    ),
    "persistent rows": (
        "(float[M, N] x) => (float[M, N] y) { y = Softmax(x) }",
        {"M": [8, 3], "N": [32, 5001]},
    ),
    "split rows": (
        "(float[M, N] x) => (float[M, 1] y) <int64[1] a = {1}> { y = ReduceMax(x, a) }",
        {"M": [1, 19], "N": [65536, 3]},
    ),
    "scan": (
        "(int32[M, N] x) => (int32[M, N] y) <int64 a = {1}> { y = CumSum(x, a) }",
        {"M": [1, 5, 2], "N": [32768, 7, 1001]},
    ),
    "split-KV": (
        "(float[B, S, 16] q, float[B, 16, T] k, float[B, T, 16] v) => (float[B, S, 16] y)"
        "{ s = MatMul(q, k) p = Softmax(s) y = MatMul(p, v) }",
        {"B": [2, 3], "S": [3, 21], "T": [512, 5]},
    ),
    "groups across tiles": (
        "(float[B, 8, H, 6] x) => (float[B, 32, 1, 1] y)"
        "{ c = Conv<pads = [1, 1, 1, 1]>(x, f) r = Relu(c) y = GlobalAveragePool(r) }",
        {"B": [2, 3, 1], "H": [40, 1, 25]},
    ),
    "winograd": (
        "(float[B, 32, H, 8] x) => (float[B, 32, H, 8] y) { y = Conv<pads = [1, 1, 1, 1]>(x, g) }",
        {"B": [2, 1], "H": [16, 1]},
    ),
}


@pytest.mark.parametrize("case", SPECIALIZED)
def test_the_last_variant_of_every_template_accepts_any_size(device, case):
    text, sizes = SPECIALIZED[case]
    weights = {"w": random(64, 64), "f": random(32, 8, 3, 3), "g": random(32, 32, 3, 3)}
    model = parse(f"m {text}", **{name: x for name, x in weights.items() if f", {name})" in text})
    runs = [
        random_feeds(model, **dict(zip(sizes, x, strict=True))) for x in zip(*sizes.values(), strict=True)
    ]
    loaded = Loaded(model, runs[0], device)
    assert all(not x.rules[-1].conditions for x in loaded.plan.dispatches)
    for feeds in runs:
        loaded.check(model, feeds)


def test_tensor_maps_survive(hopper):
    model = parse("g (float[M, 256] x) => (float[M, 256] y) { y = MatMul(x, w) }", w=random(256, 256))
    loaded = Loaded(model, {"x": random(4096, 256)}, hopper, precision="tf32", arch="sm_90a")
    assert loaded.plan.dispatches[0].variants[0].launches[0].tensor_maps
    for rows in (4088, 3):
        loaded.check(model, {"x": random(rows, 256)}, "tf32")


def test_the_corners_of_an_im2col_map_survive(hopper):
    model = channels_last("N, H, 7, 64", (64, 64, 3, 2), LOPSIDED)
    loaded = Loaded(model, random_feeds(model, N=129, H=9), hopper, complete=False, arch="sm_90a")
    assert "im2col_map($0, corners (0, -1) and (-1, " in plan_text(loaded.plan)
    loaded.check(model, random_feeds(model, N=129, H=9))


def test_float_arithmetic_on_sizes_survives_in_guards_and_in_outputs(device):
    model = parse("""
        g (float[N] x) => (float[?] y, float[1] scaled) <float[1] share = {0.7}, int64[1] zero = {0}> {
            n = Shape(x)
            real = Cast<to = 1>(n)
            scaled = Mul(real, share)
            end = Cast<to = 7>(scaled)
            part = Slice(x, zero, end)
            y = Neg(part)
        }""")
    loaded = Loaded(model, {"x": random(13)}, device)
    assert "float.mul" in plan_text(loaded.plan)
    for size in (13, 14, 101):
        loaded.check(model, {"x": random(size)})


def test_sizes_that_no_rule_covers_are_refused():
    model = parse("g (float[N] x) => (float[N] y) { y = Neg(x) }")
    loaded = Loaded(model, {"x": random(8)}, "emulator", complete=False)
    with pytest.raises(InputError, match="no variant"):
        loaded.run({"x": random(9)})
