"""Small models in ONNX's text syntax, and checks of them against unoptimized ONNX Runtime."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

import onnxfuse
from onnxfuse._graph.onnx_runtime import open_session, run_session

# The error allowed, as a share of a tensor's largest value. A half type gets two of its last places.
TOLERANCES = {"float64": 1e-13, "float32": 1e-5, "tf32": 2e-3, "float16": 2**-9, "bfloat16": 2**-6}
_FLOAT32_AT = {"fp32": "float32", "tf32": "tf32", "fp16": "float16", "bf16": "bfloat16"}
_MOST_MEDIANS = 100


def parse(text, /, opset=18, **weights):
    """A ModelProto in which each of `weights` is an initializer, and no longer an input if it was one.

    A node without a name takes that of its first output, so that tests can read refusals.
    """
    ir_version = max(10, helper.find_min_ir_version_for([helper.make_opsetid("", opset)]))
    model = onnx.parser.parse_model(f'<ir_version: {ir_version}, opset_import: ["": {opset}]>\n{text}')
    if "com.microsoft." in text:
        model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    graph = model.graph
    for value in [value for value in graph.input if value.name in weights]:
        graph.input.remove(value)
    graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    for node in graph.node:
        node.name = node.name or node.output[0]
    return model


def random(*shape, dtype=np.float32, seed=0):
    """Standard normal floats, integers from -8 (or 0) to 8, or fair booleans."""
    generator, dtype = np.random.default_rng([seed, *shape]), np.dtype(dtype)
    if dtype.kind in "biu":
        low, high = {"b": (0, 2), "i": (-8, 9), "u": (0, 9)}[dtype.kind]
        return np.asarray(generator.integers(low, high, shape)).astype(dtype)
    return np.asarray(generator.standard_normal(shape)).astype(dtype)


def random_feeds(model, given=None, /, **sizes):
    """A value for each input without a default. `given` holds arrays, or functions from shape to array."""
    feeds, defaults = dict(given or {}), {tensor.name for tensor in model.graph.initializer}
    for seed, value in enumerate(model.graph.input):
        fed, kind = feeds.get(value.name), value.type.tensor_type
        if callable(fed) or (value.name not in feeds and value.name not in defaults):
            shape = tuple(sizes[dim.dim_param] if dim.dim_param else dim.dim_value for dim in kind.shape.dim)
            dtype = helper.tensor_dtype_to_np_dtype(kind.elem_type)
            feeds[value.name] = (
                np.asarray(fed(shape)).astype(dtype) if fed else random(*shape, dtype=dtype, seed=seed)
            )
    return feeds


def regions(model, **options):
    """The kind and the op types of each fused op, in the order they run."""
    fused_ops = onnxfuse.optimize(model, **options).report["fused_ops"]
    return [(fused["kind"], [node["op_type"] for node in fused["nodes"]]) for fused in fused_ops]


def refusals(model, **options):
    """Each refusal, as "{kind} not fused at {node}: {reason}"."""
    found = onnxfuse.optimize(model, **options).report["refusals"]
    return ["{kind} not fused at {node}: {reason}".format(**refusal) for refusal in found]


def reference_outputs(model, feeds):
    return run_session(open_session(model, optimize=False, threads=1), None, feeds)


def assert_close(actual, expected, precision="fp32", what=""):
    """Floats within TOLERANCES, with NaN and infinity in the same places. Anything else exactly."""
    if isinstance(expected, list):
        for ours, theirs in zip(actual, expected, strict=True):
            assert_close(ours, theirs, precision, what)
        return
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), (
        f"{what}: {actual.dtype}{list(actual.shape)} is not {expected.dtype}{list(expected.shape)}"
    )
    name = expected.dtype.name
    if name not in TOLERANCES:
        np.testing.assert_array_equal(actual, expected, err_msg=what)
        return
    tolerance = TOLERANCES[_FLOAT32_AT[precision] if name == "float32" else name]
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    magnitudes = np.abs(expected[np.isfinite(expected) & (expected != 0)])
    # An outlier, such as a mask's fill, may not excuse every other element.
    scale = min(magnitudes.max(), _MOST_MEDIANS * np.median(magnitudes)) if magnitudes.size else 0
    is_outlier = np.abs(expected) > scale
    np.testing.assert_allclose(actual[is_outlier], expected[is_outlier], rtol=tolerance, err_msg=what)
    np.testing.assert_allclose(
        actual[~is_outlier], expected[~is_outlier], rtol=0, atol=tolerance * scale, err_msg=what
    )


def assert_matches_reference(
    model,
    device="emulator",
    precision="fp32",
    launches=None,
    fallback_nodes=0,
    feeds=None,
    reference=None,
    arch=None,
    cpu_launches=None,
    **sizes,
):
    """Check the fused file and one session of it against the original, and return that session.

    `sizes` gives each symbolic dimension a size, or a list with one for each run. `feeds` is as
    `given` in `random_feeds`. `reference`, a function from the feeds as keywords to the list of
    outputs, stands in where ONNX Runtime has no kernel or is not accurate enough to judge.
    `launches` is checked on every device, but `cpu_launches` replaces it where the cpu target differs.
    Either may be a list with a count for each run.
    """
    if device == "cpu" and cpu_launches is not None:
        launches = cpu_launches
    fused = onnxfuse.optimize(model, precision).model
    onnx.checker.check_model(fused, full_check=True)
    session = onnxfuse.InferenceSession(fused, device=device, threads=1, arch=arch)
    if reference is None:
        original, stock = (open_session(x, optimize=False, threads=1) for x in (model, fused))
    for count, *run in zip(*np.broadcast_arrays(np.ravel(launches), *sizes.values()), strict=True):
        bound = dict(zip(sizes, map(int, run), strict=True))
        fed = random_feeds(model, feeds, **bound)
        if reference is None:
            expected = run_session(original, None, fed)
            assert_close(run_session(stock, None, fed), expected, what=f"the file in ONNX Runtime at {bound}")
        else:
            expected = reference(**fed)
        first = session.run(None, fed)
        for output, ours, theirs in zip(model.graph.output, first, expected, strict=True):
            assert_close(ours, theirs, session._arithmetic, f"{output.name} at {bound}")
        stats = session.stats
        assert stats.fallback_nodes == fallback_nodes, f"{stats} at {bound}"
        assert count is None or stats.launches == count, f"{stats} at {bound}"
        # The same plan in the same workspace: counters must have reset, and sums must keep their order.
        assert _bits(session.run(None, fed)) == _bits(first), f"a second run at {bound} differs"
    return session


def _bits(value):
    if isinstance(value, list):
        return list(map(_bits, value))
    return value.tolist() if value.dtype == object else value.tobytes()
