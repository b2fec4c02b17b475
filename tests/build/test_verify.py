"""`verify`, `run` and `bench` on what `onnxfuse build` wrote, and the commands that refuse it."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest

import onnxfuse
from onnxfuse._support.errors import InputError
from onnxfuse._targets.cpu import library
from onnxfuse._targets.registry import cuda_available
from tests.build.support import ONE_TARGET, built, linear
from tests.cli.conftest import cli  # noqa: F401
from tests.cli.test_op_by_op import QUANTIZED, WEIGHTS
from tests.support import assert_close, parse, random, reference_outputs

# ruff: noqa: F811

AGAINST = "--against", "model.onnx"
LIBRARY, DATA = Path("deploy/libmodel.so"), Path("deploy/model.onnx.data")


def branching():
    """Only the then branch has a kernel."""
    text = """g (float[M, 40] x, bool c) => (float[M, ?] y) {
        y = If(c) <then_branch = a () => (float[M, 24] r) { p = MatMul(x, w) r = Relu(p) },
            else_branch = b () => (float[M, 40] n) { n = RandomNormalLike(x) }> }"""
    model = parse(text, w=random(40, 24, seed=1))
    model.graph.node[0].attribute[1].g.node[0].name = 'a"\\b'
    return model


@pytest.fixture(scope="module")
def builds(tmp_path_factory):
    root = tmp_path_factory.mktemp("builds")
    for model in (linear, branching):
        built(model(), root / model.__name__)
    return root


@pytest.fixture
def deploy(cli, builds):
    """Puts model.onnx and its build, deploy, into the current folder."""

    def copy(model=linear):
        onnx.save(model(), "model.onnx")
        shutil.copytree(builds / model.__name__, "deploy")

    return copy


def change(path, edit):
    path.write_bytes(edit(path.read_bytes()))


def damaged(content):
    return content[:64] + bytes([content[64] ^ 1]) + content[65:]


def test_it_passes_and_says_that_the_library_ran(cli, deploy):
    deploy()
    outcome = cli("verify", "deploy", *AGAINST, "--shape", "x=9x40", "--json", "a.json", "--junit", "a.xml")
    assert outcome.status == 0 and outcome.stdout.startswith("PASS deploy/model.onnx on cpu at fp32\n")
    assert "which loaded deploy/libmodel.so" in outcome.stdout
    assert "1 library call, 0 fallback nodes" in outcome.stdout
    (entry,) = json.loads(Path("a.json").read_text())["models"]
    assert (entry["library"]["path"], entry["runs"][0]["library_calls"]) == (str(LIBRARY), 1)
    totals = ElementTree.parse("a.xml").getroot().attrib
    assert (totals["tests"], totals["failures"]) == ("1", "0")


def test_data_that_is_recorded_beside_it_needs_no_original(cli, deploy):
    deploy()
    assert cli("verify", "deploy", *AGAINST, "--record", "deploy").status == 0
    Path("model.onnx").unlink()
    outcome = cli("verify", "deploy/model.onnx", "--device", "cpu")
    assert outcome.status == 0 and "compared with golden data" in outcome.stdout


@pytest.mark.parametrize("options", [(), ("--data", "x.npy")])
def test_it_is_never_compared_with_itself(cli, deploy, options):
    deploy()
    np.save("x.npy", random(3, 40))
    outcome = cli("verify", "deploy", *options)
    assert outcome.status == 1 and outcome.stdout.startswith("NOT COMPARED deploy/model.onnx")
    assert "1 library call" in outcome.stdout and "--against ORIGINAL" in outcome.stdout


def test_it_is_still_loaded_if_no_generated_input_runs(cli):
    text = "g (int64[N] i) => (float[N, 8] y) { y = Gather(table, i) }"
    built(parse(text, table=random(1, 8)), Path("deploy"))
    outcome = cli("verify", "deploy", "--junit", "a.xml")
    assert outcome.status == 1 and "A run, since its inputs could not be guessed" in outcome.stdout
    assert ElementTree.parse("a.xml").getroot().attrib["failures"] == "1"


def test_a_mismatch_says_how_to_find_the_kernel(cli, deploy):
    deploy()
    onnx.save(linear(seed=1), "model.onnx")
    outcome = cli("verify", "deploy", *AGAINST, "--shape", "x=9x40")
    assert outcome.status == 1 and outcome.stdout.startswith("FAIL") and "WRONG" in outcome.stdout
    command = "onnxfuse verify FUSED --against model.onnx --device cpu --precision fp32 --shape x=9x40"
    assert command in outcome.stdout
    assert cli("verify", "deploy", *AGAINST, "--atol", "1000").status == 0


def test_right_outputs_fail_if_the_library_never_ran(cli, deploy):
    deploy(branching)
    np.savez("else.npz", x=random(3, 40), c=False)
    outcome = cli("verify", "deploy", *AGAINST, "--data", "else.npz")
    assert outcome.status == 1 and "WRONG" not in outcome.stdout
    for words in (
        "0 library calls, 2 fallback nodes",
        "no generated kernel ran",
        "1 partition that never ran",
    ):
        assert words in outcome.stdout
    both = cli("verify", "deploy", *AGAINST)
    assert both.status == 0 and "The library on generated inputs" in both.stdout


def test_inputs_that_only_the_original_takes_are_a_failure(cli, deploy):
    deploy()
    onnx.save(parse("g (float[M, K] x) => (float[M, K] y) { y = Relu(x) }"), "model.onnx")
    np.savez("in.npz", x=random(3, 41))
    outcome = cli("verify", "deploy", *AGAINST, "--data", "in.npz")
    assert outcome.status == 1 and "rejects inputs that the original takes" in outcome.stdout
    assert cli("verify", "deploy", "--data", "in.npz").is_refusal("in.npz: ONNX Runtime cannot run")


def test_a_quantized_model_may_be_off_by_what_rounding_explains_and_no_more(cli):
    onnx.save(model := parse(QUANTIZED, opset=21, k=np.float32(2), **WEIGHTS), "model.onnx")
    built(model, Path("deploy"))
    outcome = cli("verify", "deploy", *AGAINST, "--record", "golden")
    assert outcome.status == 0 and "within the original's own rounding" in outcome.stdout
    assert "Each op alone" in outcome.stdout
    assert cli("verify", "deploy", *AGAINST, "--atol", "1e-4").status == 1
    alone = cli("verify", "deploy", "--data", "golden")
    assert alone.status == 1 and "needs --against ORIGINAL" in alone.stdout
    onnx.save(parse(QUANTIZED, opset=21, k=np.float32(-2), **WEIGHTS), "model.onnx")
    assert cli("verify", "deploy", *AGAINST).status == 1


@pytest.mark.parametrize(
    ("path", "edit", "words"),
    [
        (LIBRARY, None, "the library deploy/libmodel.so is missing"),
        (LIBRARY, lambda x: x[: len(x) // 2], "the library deploy/libmodel.so is truncated"),
        (LIBRARY, lambda x: b"text", "is not a shared library"),
        (DATA, None, "'model.onnx.data' is missing"),
        (DATA, lambda x: x[:-1], "'model.onnx.data' is truncated"),
        (DATA, damaged, "the weights are damaged"),
        (Path("deploy/model.onnx"), lambda x: x.replace(b"libmodel.so", b"../libme.so"), "metadata"),
    ],
)
def test_a_broken_file_is_named(cli, deploy, path, edit, words):
    deploy()
    change(path, edit) if edit else path.unlink()
    assert cli("verify", "deploy").is_refusal(words)


def test_damaged_weights_are_named_when_only_a_run_shows_them(cli, deploy):
    deploy(branching)
    change(DATA, damaged)
    assert cli("verify", "deploy", *AGAINST).is_refusal("the weights are damaged")


def test_another_model_s_library_is_named(cli, deploy, builds):
    deploy()
    shutil.copy(builds / "branching/libmodel.so", LIBRARY)
    assert cli("verify", "deploy", *AGAINST).is_refusal("is another model's")


@pytest.mark.skipif(not ONE_TARGET, reason="needs an x86-64 processor")
def test_a_library_for_another_machine_is_named_and_does_not_stop_the_others(cli, deploy, builds):
    deploy()
    shutil.copytree("deploy", "other")
    change(LIBRARY, lambda x: x[:18] + bytes([183]) + x[19:])
    Path("model.onnx").unlink()
    outcome = cli("verify", ".")
    assert outcome.status == 3 and "is for Linux on aarch64, and this is Linux on x86_64" in outcome.stderr
    assert "which loaded other/libmodel.so" in outcome.stdout


@pytest.mark.skipif(not ONE_TARGET, reason="needs an x86-64 processor")
def test_too_old_a_processor_is_named(cli, monkeypatch):
    (instruction_set,) = library._BY_PLATFORM[ONE_TARGET]
    monkeypatch.setitem(library._BY_PLATFORM, ONE_TARGET, (instruction_set._replace(needs="1 << 30"),))
    built(linear(), Path("deploy"))
    outcome = cli("verify", "deploy")
    assert (outcome.status, outcome.stdout) == (3, "") and "this processor is too old" in outcome.stderr


def test_a_build_for_cuda_says_that_there_is_no_gpu(tmp_path):
    if cuda_available():
        pytest.skip("there is a GPU")
    built(parse("g (float[N] x) => (float[N] y) { y = Neg(x) }"), tmp_path, device="cuda", archs=["sm_80"])
    # In a new process, since this one may hold a stand-in for the driver.
    command = [sys.executable, "-m", "onnxfuse", "verify", tmp_path]
    finished = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (finished.returncode, finished.stdout, finished.stderr.count("\n")) == (3, "", 1)
    assert "cannot run here" in finished.stderr and re.search("NVIDIA driver|GPU", finished.stderr)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (("--device", "emulator"), "--device emulator cannot apply"),
        (("--precision", "fp16"), "which was built for fp32"),
        (("--arch", "sm_80"), "--arch is for a fused or a plain model"),
        (("--tuning", "x.json"), "--tuning is for"),
        (("--baseline", "x.json"), "--baseline is for"),
        (("--record", "golden"), "name that with --against"),
        (("--against", "deploy/model.onnx"), "is the output of `onnxfuse build`"),
        (("--json", LIBRARY), "will not overwrite"),
        (("--json", DATA), "will not overwrite"),
    ],
)
def test_options_that_cannot_apply_are_refused(cli, deploy, options, words):
    deploy()
    assert cli("verify", "deploy", *options).is_refusal(words)


@pytest.mark.parametrize("target", ["deploy", "deploy/model.onnx"])
def test_whatever_needs_a_fused_or_a_plain_model_says_so(cli, deploy, target):
    deploy()
    words = f"{target} is the output of `onnxfuse build`"
    for command, *options in (["optimize"], ["report"], ["tune"], ["shard", "--ranks=2"], ["build", "-oout"]):
        assert cli(command, target, *options).is_refusal(words)
    for function in (onnxfuse.optimize, onnxfuse.InferenceSession):
        with pytest.raises(InputError, match=words):
            function(target)


def test_run_writes_its_outputs(cli, deploy):
    deploy()
    np.savez("in.npz", **(feeds := {"x": random(3, 40)}))
    assert cli("run", "deploy", "--data", "in.npz").status == 0
    assert_close([np.load("deploy/model.outputs.npz")["y"]], reference_outputs(linear(), feeds))
    shutil.copy("deploy/model.onnx", "deploy/second.onnx")
    assert cli("run", "deploy", "--data", "in.npz").is_refusal("holds 2 built models")


def test_bench_times_it_beside_the_original_and_compares_them(cli, deploy):
    deploy()
    assert cli("bench", "deploy").is_refusal("--against")
    command = "bench", "deploy", *AGAINST, "--seconds", "0.01", "--threads", "1", "--json", "a.json"
    assert cli(*command).status == 0
    (run,) = json.loads(Path("a.json").read_text())["runs"]
    assert (run["library_calls"], run["latencies"][0]["name"]) == (1, "ONNX Runtime with libmodel.so")
    onnx.save(linear(seed=1), "model.onnx")
    assert cli(*command).status == 1
