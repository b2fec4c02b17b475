"""Every benchmark, at its smallest. No time is asserted, so a bound on one may be missed."""

import itertools
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from benchmarks.figures import Figure, report
from benchmarks.gpu import schedules
from benchmarks.host.concurrency import concurrency_figures
from benchmarks.workloads.case import Case
from benchmarks.workloads.gemm import GeluGemm
from onnxfuse import InferenceSession
from tests.calibration.models import TOKENS, WIDTH, layers, write_sets
from tests.support import parse, random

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


@pytest.mark.slow
def test_cpu_compares_with_a_peer(tmp_path):
    options = ("--seconds", 0, "--kernels", "--memory", "--json", tmp_path / "figures.json")
    assert " us  " in run_benchmark("cpu", ROOT / "models", "encoder", *options)
    row = json.loads((tmp_path / "figures.json").read_text())["encoder"]
    assert {"onnxfuse", "ONNX Runtime"} == row["peak_megabytes"].keys() <= row["milliseconds"].keys()
    assert 0 < row["speed_up"]["low"] <= row["speed_up"]["median"] <= row["speed_up"]["high"]


@pytest.mark.slow
def test_auto_is_judged_on_unseen_inputs_beside_onnx_runtimes_quantizer(tmp_path):
    (place := tmp_path / "layers").mkdir()
    onnx.save(layers(), place / "model.onnx")
    write_sets(place / "samples")
    write_sets(place / "unseen", lambda seed: random(TOKENS, WIDTH, seed=100 + seed), count=2)
    run_benchmark("auto", tmp_path, "layers", "--seconds", 0, "--json", figures := tmp_path / "figures.json")
    assert [0.99 < x <= 1 for x in json.loads(figures.read_text())["layers"]["least_cosines"].values()] == [
        True
    ] * 2


@pytest.mark.slow
def test_ranks_names_the_measured_rank_of_each_op_that_was_estimated_costliest(tmp_path):
    (place := tmp_path / "layers" / "test_data_set_0").mkdir(parents=True)
    onnx.save(layers(), place.parent / "model.onnx")
    onnx.save_tensor(onnx.numpy_helper.from_array(random(TOKENS, WIDTH), "x"), place / "input_0.pb")
    assert re.match(r"layers: ranks \[(1, 2|2, 1)\] of 2", run_benchmark("ranks", tmp_path))


@pytest.mark.slow
def test_tokens_decodes_in_place_beside_onnx_runtime(tmp_path):
    past = "float[1, 1, P, 16] 'past_key_values.key', float[1, 1, P, 16] 'past_key_values.value'"
    present = "float[1, 1, T, 16] 'present.key', float[1, 1, T, 16] 'present.value'"
    text = f"""g (int64[1, S] input_ids, int64[1, T] attention_mask, {past})
        => (float[1, S, 32] logits, {present}) {{
        x = Gather(table, input_ids)  q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)
        count = ReduceSum<keepdims = 0>(attention_mask, one)  last = Sub(count, one)
        lengths = Cast<to = 6>(last)  shape = Shape(attention_mask)  size = Gather(shape, axis)
        total = Cast<to = 6>(size)
        logits, 'present.key', 'present.value' =
            com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1>(
                q, k, v, 'past_key_values.key', 'past_key_values.value', lengths, total)
    }}""".replace("'", '"')
    weights = {"wq": random(32, 32), "wk": random(32, 16), "wv": random(32, 16, seed=1)}
    model = parse(text, table=random(32, 32, seed=1) / 4, one=np.int64([1]), axis=np.int64(1), **weights)
    onnx.save(model, path := tmp_path / "model.onnx")
    printed = run_benchmark("tokens", path, "--cached", 10, "--rounds", 2)
    assert "the first 64 of 64 greedy tokens agree; 0 fallbacks" in printed


@pytest.mark.slow
def test_built_compares_three_sizes_and_soaks(tmp_path):
    options = (
        "built",
        ROOT / "models",
        "cnn",
        "--keep",
        tmp_path,
        "--json",
        figures := tmp_path / "figures.json",
    )
    run_benchmark(*options, "--seconds", 0, is_timed=True)
    assert json.loads(figures.read_text())["cnn"]["errors"]["original"] < 1e-5
    run_benchmark(*options, "--soak", 0.5)
    soak = json.loads(figures.read_text())["cnn"]
    assert soak["runs"] > 0 and soak["wrong"] == 0


@pytest.mark.slow
def test_start_times_new_processes():
    printed = run_benchmark("start", ROOT / "models", "cnn", "--rounds", 1, "--pause", 0, is_timed=True)
    assert "filled cache over ONNX Runtime" in printed


@pytest.mark.slow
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


@pytest.mark.slow
def test_scale_runs_its_four_checks():
    lines = run_benchmark("scale", "--shrink", 2500, is_timed=True).splitlines()
    assert len(lines) == 12 and all(x.endswith(": 0 (within 0)") for x in lines[-4:])


@pytest.mark.slow
def test_decode_follows_onnx_runtime():
    _, *steps = run_benchmark("decode", DECODER, "--steps", 2, "--device", "emulator").splitlines()
    assert [x.split()[1] for x in steps] == ["6", "7", "8"]


@pytest.mark.slow
def test_no_estimate_is_under_the_roofline(tmp_path):
    run_benchmark("roofline", "--only", "ResNet", "--json", tmp_path / "figures.json")
    figures = json.loads((tmp_path / "figures.json").read_text())
    assert len(figures) == 6 and all(sum(x["count"] for x in rows) > 50 for rows in figures.values())
    assert all(x["microseconds"] >= x["floor"] > 0 for rows in figures.values() for x in rows)


def test_the_sweep_times_each_schedule_on_other_weights(driver):
    case, flushes = Case("gemv", GeluGemm(1, 32, 256), "tf32"), []
    values = sys.modules["cupy"].asarray(np.zeros(2**17, np.float32))
    pool = schedules.WeightPool(values.data.ptr, values.nbytes, lambda: flushes.append(None))
    default, other = itertools.islice(schedules.time_all(case, "sm_80", pool), 2)
    assert default["is_default"] > other["is_default"] and default["settings"] != other["settings"]
    assert all(x["agrees"] and x["microseconds"] > 0 for x in (default, other)) and len(flushes) == 6
    assert driver.calls["graph"] == 2 * 4


@pytest.mark.slow
def test_the_gpu_cases_pass_on_the_emulator(tmp_path):
    printed = run_benchmark("gpu", "--device", "emulator", "--out", tmp_path / "new")
    assert printed == (tmp_path / "new" / "report.txt").read_text()
    assert "skipped since sm_80 lacks the family: persistent_gemm: matmul" in printed
    parts = json.loads((tmp_path / "new" / "results.json").read_text())
    results = [
        row for name, rows in parts.items() if name not in ("families", "dependent-launch") for row in rows
    ]
    assert {"matmul", "conv", "attention", "bert-base", "vit-base", "resnet-50"} < {
        row["name"].split()[0] for row in results
    }
    assert all(row["launches"] and not row["problems"] and not row["microseconds"] for row in results)


def test_the_gpu_check_names_what_its_budget_left_out():
    printed = run_benchmark("gpu", "--device", "emulator", "--only", "softmax", "--seconds", 0)
    assert printed.endswith(
        "for lack of time: softmax fp32, softmax fp16, softmax long rows fp32\n0 of 3 passed\n"
    )


def test_the_estimate_for_gpus_gains_only_on_large_transfers():
    speed_ups = [float(x.split()[-1]) for x in run_benchmark("distributed", "--estimate").splitlines()[1:]]
    assert speed_ups[0] == 1 < speed_ups[-1] < 2


@pytest.mark.slow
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
