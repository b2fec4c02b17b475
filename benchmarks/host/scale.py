"""python -m benchmarks scale"""

import gc
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import click
import numpy as np
import onnx
from onnx import numpy_helper

import onnxfuse
from benchmarks.figures import Figure, report
from benchmarks.internals import emulator_of
from benchmarks.workloads import chains
from onnxfuse._report.render.wording import quantity

HEADER = '<ir_version: 9, opset_import: ["": 18, "ai.onnx.ml": 1]>'


def optimized(path: Path) -> tuple[float, float]:
    """The command's seconds and its peak megabytes."""
    start = time.monotonic()
    process = subprocess.Popen([sys.executable, "-m", "onnxfuse", "optimize", "--quiet", path])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"optimize failed on {path}")
    return time.monotonic() - start, usage.ru_maxrss * 1024 / 1e6


def nodes(folder: Path, shrink: int) -> Iterator[Figure]:
    generator, path, counts = random.Random(0), folder / "nodes.onnx", (10_000 // shrink, 100_000 // shrink)
    kinds = {"layers": chains.layer_ops, "random pointwise ops": lambda n: chains.pointwise_ops(n, generator)}
    for kind, ops in kinds.items():
        seconds = []
        for count in counts:
            chains.write_long_chain(path, ops(count))
            seconds.append(optimized(path)[0])
        yield Figure(f"{counts[1]:,} nodes of {kind}", seconds[1], "s", bound=60)
        yield Figure(f"the same, over {counts[0]:,} nodes", seconds[1] / seconds[0], "times", bound=13)


def weights(folder: Path, shrink: int) -> Iterator[Figure]:
    for layers, full_width, is_folded in ((48, 4096, False), (3, 16384, False), (48, 4096, True)):
        width = max(full_width // shrink, 32)  # so that the weights stay external
        chains.write_heavy_chain(path := folder / "weights.onnx", layers, width, is_folded)
        what = f"{quantity(4 * layers * width**2, 'B')} of weights in {layers} layers"
        yield Figure(f"{what}{', each folded anew' * is_folded}, peak", optimized(path)[1], "MB", bound=1000)
        path.with_name("weights.fused.onnx.data").unlink()


def resident_megabytes() -> float:
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6


def runs(folder: Path, shrink: int) -> Iterator[Figure]:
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
        for _ in range(5000 // shrink):
            x = np.ones((pick(1, 8), pick(1, 100), 32), np.float32)
            session.run(None, {"x": x, "step": np.array([pick(1, 40)])})
        sizes.append(resident_megabytes())
    what = f"growth in the later half of {2 * (5000 // shrink):,} runs over changing shapes"
    yield Figure(what, sizes[1] - sizes[0], "MB", bound=20)


def indices(folder: Path, shrink: int) -> Iterator[Figure]:
    rows, columns = 2**15 // shrink + 3, 2**16 // shrink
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
        # Race detection would take 12 bytes for each one. Bounds are still checked.
        emulator_of(session).checks = False
        (y,) = session.run(None, {"x": x, "picks": picks})
        faults = session.stats.fallback_nodes + np.count_nonzero(y != expected())
        yield Figure(f"wrong values of {body} on {x.size:,} elements", faults, bound=0)
        del session, y
        gc.collect()


_CHECKS = {x.__name__: x for x in (weights, nodes, runs, indices)}


@click.command(short_help="Measure onnxfuse at sizes that the tests cannot afford.")
@click.argument("checks", nargs=-1, type=click.Choice(_CHECKS))
@click.option(
    "--shrink", type=click.IntRange(1, 5000), default=1, help="Divide the sizes by it, for a trial run."
)
def scale(checks: tuple[str, ...], shrink: int) -> None:
    """Measure onnxfuse at sizes that the tests cannot afford. The default is all four checks.

    `weights` writes 9 GiB to the temporary folder, and `indices` needs 16 GiB of memory. The status is 1 if
    a figure is over its bound.
    """

    def figures() -> Iterator[Figure]:
        for name in checks or _CHECKS:
            with tempfile.TemporaryDirectory() as folder:
                yield from _CHECKS[name](Path(folder), shrink)

    sys.exit(report(figures()))
