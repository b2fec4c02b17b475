"""One small model for each rank, and its results when NumPy plays the collectives."""

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import onnxfuse
from onnxfuse._ops.contrib.collectives import OWN_DOMAIN
from tests.kernels.inspection import last_calls
from tests.support import assert_close, parse, random

_DOMAINS = dict.fromkeys(["AllReduce", "AllGather", "AllToAll"], "com.microsoft") | {
    "ReduceScatter": OWN_DOMAIN
}


def rank_models(text, size, opset=21, **weights):
    """Collectives need no domain in `text`. A weight is a shape, a function of the rank, or a value."""

    def own(rank, number, x):
        if isinstance(x, tuple):
            return random(*x, seed=100 * rank + number) / np.float32(4)
        return x(rank) if callable(x) else x

    models = []
    for rank in range(size):
        model = parse(text, opset, **{name: own(rank, n, x) for n, (name, x) in enumerate(weights.items())})
        for node in (x for x in model.graph.node if x.op_type in _DOMAINS):
            node.domain = _DOMAINS[node.op_type]
        domains = sorted({node.domain for node in model.graph.node} - {x.domain for x in model.opset_import})
        model.opset_import.extend(helper.make_opsetid(x, 1) for x in domains)
        helper.set_model_props(model, {"onnxfuse.rank": str(rank), "onnxfuse.ranks": str(size)})
        models.append(model)
    return models


def rank_feeds(models, **sizes):
    """Each rank has other values."""
    feeds = [{} for _ in models]
    for seed, value in enumerate(models[0].graph.input):
        kind = value.type.tensor_type
        shape = [sizes[x.dim_param] if x.dim_param else x.dim_value for x in kind.shape.dim]
        for rank, own in enumerate(feeds):
            dtype = helper.tensor_dtype_to_np_dtype(kind.elem_type)
            own[value.name] = random(*shape, dtype=dtype, seed=seed + 1000 * rank)
    return feeds


def _collected(node, arrays):
    size, axis = len(arrays), next((x.i for x in node.attribute if x.name == "axis"), 0)
    if node.op_type == "AllGather":
        return [np.concatenate(arrays, axis)] * size
    if node.op_type == "AllToAll":
        chunks = np.stack([x.reshape(size, -1) for x in arrays], 1)
        return [x.reshape(arrays[0].shape) for x in chunks]
    dtype = arrays[0].dtype
    total = np.sum([x if dtype.kind in "iu" else x.astype(np.float64) for x in arrays], 0).astype(dtype)
    if node.op_type == "AllReduce":
        return [np.asarray(total)] * size
    pads = [(0, -x % size * (place == axis % total.ndim)) for place, x in enumerate(total.shape)]
    return np.split(np.pad(total, pads), size, axis)


def _up_to_each_collective(model, values):
    opsets = {x.domain: x.version for x in model.opset_import}
    for node in model.graph.node:
        if node.op_type in _DOMAINS:
            yield node
            continue
        arrays = ReferenceEvaluator(node, opsets=opsets).run(None, {x: values[x] for x in node.input if x})
        values.update(zip(node.output, map(np.asarray, arrays), strict=True))


def expected_outputs(models, feeds):
    values = [
        {x.name: numpy_helper.to_array(x) for x in model.graph.initializer} | own
        for model, own in zip(models, feeds, strict=True)
    ]
    for nodes in zip(*map(_up_to_each_collective, models, values), strict=True):
        operands = zip(
            *([own[x] for x in node.input] for node, own in zip(nodes, values, strict=True)), strict=True
        )
        results = zip(*(_collected(nodes[0], x) for x in operands), strict=True)
        for node, own, arrays in zip(nodes, values, results, strict=True):
            own.update(zip(node.output, map(np.asarray, arrays), strict=True))
    return [[own[x.name] for x in models[0].graph.output] for own in values]


def run_rank(rank, models, runs, device, precision="fp32"):
    """For each run: its outputs, twice over, its launches, and the kinds of its transfers."""
    session, found = onnxfuse.InferenceSession(models[rank], device, precision), []
    for feeds in runs:
        outputs = [session.run(None, feeds[rank]) for _ in range(2)]
        calls = last_calls(session)
        assert session.stats.fallback_nodes == 0
        found.append((outputs, session.stats.launches, [x.kind for x in calls if x.transfer]))
    return found


def assert_ranks_match(ranks, models, device, windows, exchanges=None, precision="fp32", **sizes):
    """`exchanges` counts the point-to-point steps of a run, or of each. Returns the first rank's report."""
    bounds = [
        dict(zip(sizes, map(int, x[1:]), strict=True))
        for x in zip(*np.broadcast_arrays([0], *sizes.values()), strict=True)
    ]
    runs = [rank_feeds(models, **bound) for bound in bounds]
    shapes = {name: x.shape for name, x in runs[0][0].items()}
    fused = [onnxfuse.optimize(x, precision, windows=windows, shapes=shapes) for x in models]
    onnx.checker.check_model(fused[0].model)
    found = ranks(len(models)).results(run_rank, [x.model for x in fused], runs, device, precision)
    for number, feeds in enumerate(runs):
        for rank, expected in enumerate(expected_outputs(models, feeds)):
            (first, second), launches, transfers = found[rank][number]
            assert_close(
                first, expected, "fp32" if device == "cpu" else precision, f"rank {rank} at {bounds[number]}"
            )
            assert [x.tobytes() for x in first] == [x.tobytes() for x in second]
            wanted = exchanges[number] if isinstance(exchanges, list) else exchanges
            assert wanted is None or transfers.count("exchange") == wanted, (transfers, bounds[number])
            if device == "emulator" and not number:
                assert launches == fused[rank].report["summary"]["kernels_after"]
    return fused[0].report


def rings(report):
    """The ops and the account of each windowed op."""
    return [
        ([node["op_type"] for node in x["nodes"]], x["schedule"].partition(";")[0])
        for x in report["fused_ops"]
        if x["kind"] == "windowed"
    ]
