"""Every benchmark, at its smallest. No time is asserted, so a bound on one may be missed."""

import importlib
import itertools
import json
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from benchmarks.figures import Figure, report
from benchmarks.gpu import schedules
from benchmarks.gpu.cases import all_cases
from benchmarks.gpu.results import Result
from benchmarks.host.concurrency import concurrency_figures
from benchmarks.workloads.case import Case
from benchmarks.workloads.gemm import GeluGemm
from benchmarks.workloads.reference import reference_outputs
from onnxfuse import InferenceSession

ROOT = Path(__file__).parents[2]
ENCODER, DECODER = (ROOT / "models" / name / "model.onnx" for name in ("encoder", "decoder"))


def run_benchmark(*arguments, is_timed=False):
    command = [sys.executable, "-m", "benchmarks", *map(str, arguments)]
    finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    is_missed = is_timed and "OVER" in finished.stdout and "Traceback" not in finished.stderr
    assert finished.returncode == int(is_missed), finished.stdout + finished.stderr
    return finished.stdout


def test_a_figure_over_its_bound_or_not_a_number_fails(capsys):
    assert report([Figure("a", 0, bound=0), Figure("b", 9.5, "ms")]) == 0
    assert capsys.readouterr().out == "a: 0 (within 0)\nb: 9.5 ms\n"
    assert report([Figure("a", 0.6, bound=0.5), Figure("b", 0)]) == 1
    assert report([Figure("a", float("nan"), bound=1)]) == 1


def test_cpu_compares_with_a_peer(tmp_path):
    options = ("--seconds", 0, "--kernels", "--memory", "--json", tmp_path / "figures.json")
    assert " us  " in run_benchmark("cpu", ROOT / "models", "encoder", *options)
    row = json.loads((tmp_path / "figures.json").read_text())["encoder"]
    assert {"onnxfuse", "ONNX Runtime"} == row["peak_megabytes"].keys() <= row["milliseconds"].keys()
    assert 0 < row["speed_up"]["low"] <= row["speed_up"]["median"] <= row["speed_up"]["high"]


def test_host_holds_the_mean_decode_step_to_its_target():
    printed = run_benchmark(
        "host", ENCODER, DECODER, "--repeats", 3, "--steps", 10, "--runs", 1, is_timed=True
    )
    assert re.search(r"new length, mean: \S+ ms \(\w+ 0.5\)", printed)
    assert "a repeated shape, GPU inputs" in printed and "two callers on one session" in printed
    assert printed.endswith("a lone caller's: 0 (within 0)\n")


def test_concurrent_callers_with_other_bits_are_noticed(monkeypatch):
    def run(session, names, feeds, run=InferenceSession.run, calls=iter(range(10**6))):  # noqa: B008
        return [x + (next(calls) == 20) for x in run(session, names, feeds)]

    monkeypatch.setattr(InferenceSession, "run", run)
    *_, differing = concurrency_figures(ENCODER, tokens=16, runs=1)
    assert differing.value == 1 and differing.is_over


def test_scale_runs_its_four_checks():
    lines = run_benchmark("scale", "--shrink", 2500, is_timed=True).splitlines()
    assert len(lines) == 12 and all(x.endswith(": 0 (within 0)") for x in lines[-4:])


def test_decode_follows_onnx_runtime():
    _, *steps = run_benchmark("decode", DECODER, "--steps", 2, "--device", "emulator").splitlines()
    assert [x.split()[1] for x in steps] == ["6", "7", "8"]


def test_no_estimate_is_under_the_roofline(tmp_path):
    run_benchmark("roofline", "--only", "ResNet", "--json", tmp_path / "figures.json")
    figures = json.loads((tmp_path / "figures.json").read_text())
    assert len(figures) == 6 and all(sum(x["count"] for x in rows) > 50 for rows in figures.values())
    assert all(x["microseconds"] >= x["floor"] > 0 for rows in figures.values() for x in rows)


def test_a_gpu_case_is_timed_beside_its_peer(driver, monkeypatch):
    """PyTorch needs a real GPU, so the reference stands in for it."""
    (case,) = [x for x in all_cases(small=True) if x.name == "softmax fp32"]
    expected = reference_outputs(case, case.instance())
    monkeypatch.setitem(sys.modules, "torch", mock.MagicMock())
    timing = importlib.import_module("benchmarks.gpu.timing")
    for outputs, problems in ((expected, 0), ([2 * x for x in expected], 1)):
        monkeypatch.setattr(timing.eager, "run_and_time", mock.Mock(return_value=(outputs, 7.0)))
        timing.add_timings(case, [result := Result(case.name)], None)
        assert len(result.problems) == problems, result.problems
        assert (
            result.microseconds == pytest.approx(result.profile[0].microseconds) and result.microseconds > 0
        )


def test_the_sweep_times_each_schedule_on_other_weights(driver):
    case, flushes = Case("gemv", GeluGemm(1, 32, 256), "tf32"), []
    values = sys.modules["cupy"].asarray(np.zeros(2**17, np.float32))
    pool = schedules.WeightPool(values.data.ptr, values.nbytes, lambda: flushes.append(None))
    default, other = itertools.islice(schedules.time_all(case, "sm_80", pool), 2)
    assert default["is_default"] > other["is_default"] and default["settings"] != other["settings"]
    assert all(x["agrees"] and x["microseconds"] > 0 for x in (default, other)) and len(flushes) == 6
    assert driver.calls["graph"] == 2 * 4


def test_the_gpu_cases_pass_on_the_emulator(tmp_path):
    run_benchmark("gpu", "--device", "emulator", "--json", tmp_path / "figures.json")
    results = json.loads((tmp_path / "figures.json").read_text())["results"]
    assert {"matmul", "conv", "attention", "bert-base", "resnet-50"} < {
        row["name"].split()[0] for row in results
    }
    assert all(row["launches"] and not row["problems"] and row["microseconds"] is None for row in results)


def test_the_estimate_for_gpus_gains_only_on_large_transfers():
    speed_ups = [float(x.split()[-1]) for x in run_benchmark("distributed", "--estimate").splitlines()[1:]]
    assert speed_ups[0] == 1 < speed_ups[-1] < 2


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


def test_the_count_beside_triton_meets_its_targets_on_a_case_of_each_kind(tmp_path):
    pytest.importorskip("triton")
    cases = [
        "bert up batch 1 tf32",
        "3x3 batch 32 fp16",
        "7b out one token fp16",
        "512 head 64 causal",
        "norm fp16",
    ]
    run_benchmark("triton", *(f"--only={x}" for x in cases), "--json", tmp_path / "figures.json")
    figures = json.loads((tmp_path / "figures.json").read_text())
    assert {arch: len(rows) for arch, rows in figures.items()} == {"sm_80": 5, "sm_90a": 5}
    assert all("wgmma" in row["schedule"] for row in figures["sm_90a"] if not row["is_memory_bound"])
