"""Measure onnxfuse at sizes that the tests cannot afford. The status is 1 if a figure is over its bound.

    python scripts/scale_check.py [weights] [nodes] [runs] [indices]

`weights` writes 9 GiB to the temporary folder, and `indices` needs 16 GiB of memory.
"""

import argparse
import gc
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import onnxfuse

Figure = tuple[str, float, float]  # what, its value and its bound
ROOT = Path(__file__).resolve().parents[2]
HEADER = '<ir_version: 9, opset_import: ["": 18, "ai.onnx.ml": 1]>'
LAYER = ("MatMul", "Add", "Relu", "Residual", "Softmax")
POINTWISE = ("Relu", "Neg", "Tanh", "Abs", "Sigmoid", "Add", "Mul")


def chain_of(op_types: list[str], width: int) -> onnx.ModelProto:
    nodes, weights = [], []
    for number, op_type in enumerate(op_types):
        inputs = [f"t{number}", *[f"t{number - 3}"] * (op_type == "Residual")]
        if op_type in ("MatMul", "Add", "Mul"):
            inputs.append(name := f"w{number}")
            weights.append(
                onnx.TensorProto(name=name, data_type=1, dims=[width] * (1 + (op_type == "MatMul")))
            )
        nodes.append(helper.make_node(op_type.replace("Residual", "Add"), inputs, [f"t{number + 1}"]))
    ends = ([helper.make_tensor_value_info(f"t{n}", 1, ["N", width])] for n in (0, len(nodes)))
    graph = helper.make_graph(nodes, "chain", *ends, weights)
    return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 18)])


def optimized(path: Path) -> tuple[float, float]:
    """The command's seconds and its peak megabytes."""
    start = time.monotonic()
    process = subprocess.Popen([sys.executable, "-m", "onnxfuse", "optimize", "--quiet", path], cwd=ROOT)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"optimize failed on {path}")
    return time.monotonic() - start, usage.ru_maxrss * 1024 / 1e6


def nodes(folder: Path) -> Iterator[Figure]:
    pick = random.Random(0).choice
    kinds = {"layers": lambda n: LAYER[n % len(LAYER)], "random pointwise ops": lambda n: pick(POINTWISE)}
    for kind, op_type in kinds.items():
        seconds = []
        for count in (10_000, 100_000):
            model = chain_of(list(map(op_type, range(count))), 16)
            for number, x in enumerate(model.graph.initializer):
                x.CopyFrom(numpy_helper.from_array(np.full(x.dims, number, np.float32), x.name))
            onnx.save(model, path := folder / "nodes.onnx")
            seconds.append(optimized(path)[0])
        yield f"100,000 nodes of {kind}, in seconds", seconds[1], 90
        yield "the same, over 10,000 nodes", seconds[1] / seconds[0], 13


def weights(folder: Path) -> Iterator[Figure]:
    for layers, width, preparation in ((48, 4096, None), (3, 16384, None), (48, 4096, "Neg")):
        model = chain_of(list(LAYER) * layers, width)
        for node in [x for x in model.graph.node if x.op_type == "MatMul" and preparation]:
            model.graph.node.append(helper.make_node(preparation, [node.input[1]], [f"{node.input[1]}_"]))
            node.input[1] += "_"
        with (folder / "weights").open("wb") as file:
            for x in model.graph.initializer:
                offset, row = file.tell(), np.random.default_rng(0).random(width, np.float32).tobytes()
                file.writelines([row] * (width if len(x.dims) == 2 else 1))
                x.data_location = x.EXTERNAL
                for key, value in (
                    ("location", "weights"),
                    ("offset", offset),
                    ("length", file.tell() - offset),
                ):
                    x.external_data.add(key=key, value=str(value))
        (path := folder / "weights.onnx").write_bytes(model.SerializeToString())
        folded = ", each folded anew" * bool(preparation)
        yield f"3 GiB of weights in {layers} layers{folded}, peak MB", optimized(path)[1], 1000
        path.with_name("weights.fused.onnx.data").unlink()


def resident_megabytes() -> float:
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6


def runs(folder: Path) -> Iterator[Figure]:
    """The fed step is a constant in its kernel, so each new one is planned and compiled anew."""
    model = onnx.parser.parse_model(
        HEADER
        + """g (float[B, T, 32] x, int64[1] step) => (float[B, S, 32] y)
            <int64[1] start = {0}, int64[1] end = {9999}, int64[1] axis = {1}> {
            p = MatMul(x, w) k = Transpose<perm = [0, 2, 1]>(p) s = MatMul(x, k) a = Softmax(s)
            m = MatMul(a, x) i = ai.onnx.ml.Binarizer(m) q = MatMul(i, w) y = Slice(q, start, end, axis, step)
        }"""
    )
    model.graph.initializer.append(numpy_helper.from_array(np.eye(32, dtype=np.float32), "w"))
    session, pick, sizes = onnxfuse.InferenceSession(model, "emulator"), random.Random(0).randint, []
    for _ in range(2):
        for _ in range(5000):
            x = np.ones((pick(1, 8), pick(1, 100), 32), np.float32)
            session.run(None, {"x": x, "step": np.array([pick(1, 40)])})
        sizes.append(resident_megabytes())
    yield "growth in the later half of 10,000 runs over changing shapes, in MB", sizes[1] - sizes[0], 20


def indices(folder: Path) -> Iterator[Figure]:
    rows, columns = 2**15 + 3, 2**16
    x = np.add.outer((np.arange(rows) % 101).astype(np.uint8), (np.arange(columns) % 103).astype(np.uint8))
    picks = np.array([rows - 1, 0, rows - 2])
    cases = {
        "y = Gather(x, picks)": lambda: x[picks],
        "t = Transpose(x) y = Gather(t, picks)": lambda: x.T[picks],
        "y = ReduceMax(x, one)": lambda: x.max(1, keepdims=True),
        "y = BitwiseNot(x)": lambda: ~x,
    }
    for body, expected in cases.items():
        text = f"g (uint8[R, C] x, int64[3] picks) => (uint8[A, B] y) <int64[1] one = {{1}}> {{ {body} }}"
        session = onnxfuse.InferenceSession(onnx.parser.parse_model(HEADER + text), "emulator")
        session._device.machine.checks = False  # races would take 12 bytes for each one; bounds stay checked
        (y,) = session.run(None, {"x": x, "picks": picks})
        faults = session.stats.fallback_nodes + np.count_nonzero(y != expected())
        yield f"wrong values of {body} on {x.size:,} elements", faults, 0
        del session, y
        gc.collect()


def main() -> int:
    checks = {x.__name__: x for x in (weights, nodes, runs, indices)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checks", nargs="*", help=f"of {', '.join(checks)}; the default is all")
    is_over = False
    for name in parser.parse_args().checks or checks:
        with tempfile.TemporaryDirectory() as folder:
            for what, value, bound in checks[name](Path(folder)):
                print(f"{what}: {value:,.1f} ({'OVER' if value > bound else 'within'} {bound})", flush=True)
                is_over |= value > bound
    return int(is_over)
