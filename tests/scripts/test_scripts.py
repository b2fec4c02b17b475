import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

ROOT = Path(__file__).parents[2]


def run_script(name, *arguments):
    command = [sys.executable, "-m", *name.split(), *arguments]
    finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


def test_the_committed_models_are_the_ones_that_the_script_makes(tmp_path):
    run_script("scripts.make_models", tmp_path)
    made = [path.relative_to(tmp_path) for path in tmp_path.rglob("*.*")]
    assert {path.parts[0] for path in made} == {"cnn", "encoder", "decoder"}
    for path in made:
        pair = tmp_path / path, ROOT / "models" / path
        if path.suffix == ".onnx":
            assert len({tuple(node.name for node in onnx.load(file).graph.node) for file in pair}) == 1
        else:
            # ONNX Runtime's last bits depend on the processor.
            values = [numpy_helper.to_array(onnx.load_tensor(file)) for file in pair]
            np.testing.assert_allclose(*values, rtol=1e-4, atol=1e-4, strict=True)
    assert (
        sum(path.stat().st_size for path in (ROOT / "models").rglob("*.*") if ".fused" not in path.name) < 5e6
    )


def test_gpu_check_passes_on_the_emulator(tmp_path):
    run_script("benchmarks gpu", "--device", "emulator", "--json", tmp_path / "figures.json")
    results = json.loads((tmp_path / "figures.json").read_text())["results"]
    assert {"matmul", "conv", "attention", "bert-base", "resnet-50"} < {
        row["name"].split()[0] for row in results
    }
    assert all(row["launches"] and not row["problems"] and row["microseconds"] is None for row in results)


def test_the_estimate_for_gpus_gains_only_on_large_transfers():
    speed_ups = [
        float(x.split()[-1]) for x in run_script("benchmarks distributed", "--estimate").splitlines()[1:]
    ]
    assert speed_ups[0] == 1 < speed_ups[-1] < 2


def test_zoo_check_fills_its_row():
    _, row = run_script("scripts.zoo_check", ROOT / "models", "encoder", "--device", "emulator").splitlines()
    name, _, _, _, reported, launches, fallbacks, attention, fp32_error, *_, checker, stock = row.split()
    assert reported == launches
    assert (name, fallbacks, attention, checker, stock) == ("encoder", "0", "2", "ok", "ok")
    assert float(fp32_error) < 2e-5


def test_a_case_that_raises_or_dies_does_not_stop_the_others():
    program = """
import os
from benchmarks.gpu.cases import all_cases
from benchmarks.gpu.isolation import check_each
from benchmarks.gpu.results import Result, table

cases = all_cases(small=True)[:4]
def check(case):
    if case is cases[0]:
        os._exit(9)
    if case is cases[1]:
        raise RuntimeError("illegal address")
    return [Result(case.name)]
print(table([result for _, found in check_each(cases, check) for result in found], timed=False))
"""
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True)
    assert all(words in printed for words in ("status 9", "RuntimeError: illegal address", "2 of 4 passed"))


def test_the_kernel_benchmark_meets_its_targets_on_a_case_of_each_kind(tmp_path):
    pytest.importorskip("triton")
    cases = [
        "bert up batch 1 tf32",
        "3x3 batch 32 fp16",
        "7b out one token fp16",
        "512 head 64 causal",
        "norm fp16",
    ]
    run_script("benchmarks triton", *(f"--only={x}" for x in cases), "--json", tmp_path / "figures.json")
    figures = json.loads((tmp_path / "figures.json").read_text())
    assert {arch: len(rows) for arch, rows in figures.items()} == {"sm_80": 5, "sm_90a": 5}
    assert all("wgmma" in row["schedule"] for row in figures["sm_90a"] if not row["is_memory_bound"])
