"""Optimize and run the models that zoo.py built, and print one row of figures for each.

    python -m scripts.zoo_check ZOO_DIR [NAME...] [--device cuda|emulator|cpu] [OPTIONS]

Errors are the worst output's largest error over its largest golden value. The launches and the worst
output's cosine are those of the first precision. The status is 1 if a model cannot be run, if a kernel
spills registers, or if a fused file fails stock ONNX Runtime or a check that the original passes.
"""

import argparse
import os
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import Any
from unittest import mock

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnx

import onnxfuse
from onnxfuse._graph.onnx_runtime import open_session
from onnxfuse._targets.cuda.target import CudaTarget
from onnxfuse._targets.registry import cuda_available
from onnxfuse._verify.comparison import compare
from onnxfuse._verify.data.golden_data import read_values
from onnxfuse._verify.reference import input_signature, signature
from onnxfuse._verify.tolerance import Tolerance

PRECISIONS = ("fp32", "tf32", "fp16")


def measure(
    folder: Path, device: str, arch: str | None, precisions: list[str], fused: Path, row: dict[str, str]
) -> None:
    """Fill `row` step by step, so that a failure keeps the figures before it."""
    inputs = map(onnx.load_tensor, map(str, folder.glob("test_data_set_0/input_*.pb")))
    shapes = {tensor.name: list(tensor.dims) for tensor in inputs if tensor.dims}
    start = time.perf_counter()
    result = onnxfuse.optimize(folder / "model.onnx", shapes=shapes, device=device)
    result.save(fused)
    row["optimize s"] = f"{time.perf_counter() - start:.1f}"
    row["reported launches"] = "{kernels_before} to {kernels_after}".format(**result.report["summary"])
    row["attention"] = str(result.report["summary"]["fusions"].get("attention", 0))
    del result

    # ONNX Runtime's optimizers write files that the checker rejects.
    row["checker"] = "ok" if is_valid(fused) else "FAIL" if is_valid(folder / "model.onnx") else "n/a"

    stock = open_session(fused, optimize=False)
    feeds = read_values(folder / "test_data_set_0", "input", input_signature(stock))
    golden = read_values(folder / "test_data_set_0", "output", signature(stock.get_outputs()))
    pairs = zip(golden, stock.run(list(golden), feeds), strict=True)
    differs = any(
        each.mismatch for name, got in pairs for each in compare(name, got, golden[name], Tolerance())
    )
    row["stock ORT"] = "FAIL" if differs else "ok"
    del stock

    spills = [0]

    def compiled(target: CudaTarget, source: str, original: Any = CudaTarget.compile) -> Any:
        spills.append((kernel := original(target, source)).spill_bytes)
        return kernel

    for precision in reversed(precisions):
        session = onnxfuse.InferenceSession(fused, device=device, precision=precision, arch=arch)
        with mock.patch.object(CudaTarget, "compile", compiled):
            outputs = session.run(list(golden), feeds)
        row[f"{precision} error"] = f"{largest_error(outputs, golden):.1e}"
    row["cosine"] = f"{least_cosine(outputs, golden):.4f}"
    row["launches"], row["fallbacks"] = str(session.stats.launches), str(session.stats.fallback_nodes)
    row["spilled bytes"] = str(max(spills))


def is_valid(path: Path) -> bool:
    try:
        onnx.checker.check_model(path, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        print(f"{path}: {error}", file=sys.stderr)
        return False
    return True


def largest_error(outputs: list[Any], golden: dict[str, Any]) -> float:
    errors = [
        np.abs(ours.astype(np.float64) - expected).max() / np.abs(expected).max()
        if ours.shape == expected.shape
        else np.inf
        for ours, expected in zip(outputs, golden.values(), strict=True)
    ]
    return float(np.max(errors))


def least_cosine(outputs: list[Any], golden: dict[str, Any]) -> float:
    pairs = [(x.astype(np.float64).ravel(), y.ravel()) for x, y in zip(outputs, golden.values(), strict=True)]
    cosines = [
        x @ y / np.linalg.norm(x) / np.linalg.norm(y) if x.size == y.size else np.nan for x, y in pairs
    ]
    return float(np.min(cosines))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("zoo", type=Path, metavar="ZOO_DIR")
    parser.add_argument("names", nargs="*", metavar="NAME", help="default: every model in ZOO_DIR")
    parser.add_argument("--device", choices=["cuda", "emulator", "cpu"], help="default: cuda, else emulator")
    parser.add_argument("--arch", help="default: that of the device")
    parser.add_argument("--precision", action="append", choices=PRECISIONS, help="default: all")
    arguments = parser.parse_args()
    precisions = list(dict.fromkeys(arguments.precision or PRECISIONS))
    columns = ["optimize s", "reported launches", "launches", "fallbacks", "attention"]
    columns += [*(f"{x} error" for x in precisions), "cosine", "spilled bytes", "checker", "stock ORT"]
    present = sorted(path.parent.name for path in arguments.zoo.glob("*/model.onnx"))
    if not present:
        parser.error(f"{arguments.zoo} holds no models: run python -m scripts.zoo first")
    if missing := [name for name in arguments.names if name not in present]:
        parser.error(f"{arguments.zoo} has no model named {', '.join(missing)}")
    device = arguments.device or ("cuda" if cuda_available() else "emulator")

    width = max(map(len, [*present, f"on {device}"]))
    print(f"on {device}".ljust(width), *columns, sep="  ", flush=True)
    failed = False
    for name in arguments.names or present:
        row: dict[str, str] = {}
        with tempfile.TemporaryDirectory() as scratch:
            try:
                measure(
                    arguments.zoo / name, device, arguments.arch, precisions, Path(scratch, "fused.onnx"), row
                )
            except Exception:
                traceback.print_exc()
        failed |= len(row) < len(columns) or "FAIL" in row.values() or row["spilled bytes"] != "0"
        cells = (row.get(column, "-").rjust(len(column)) for column in columns)
        print(name.ljust(width), *cells, sep="  ", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
