import errno
import os
from pathlib import Path

import onnx
import pytest

from onnxfuse._graph.io.load import load_model
from onnxfuse._sharding.sharder import Sharder
from tests.distributed.layers import SPELLINGS, layer
from tests.support import random


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def write_layer(path="model.onnx", seed=0, location="weights"):
    model = layer(SPELLINGS["separate"])
    model.graph.initializer[0].raw_data = random(24, 24, seed=seed).tobytes()
    # It is not sharded, so each rank has a data file too.
    model.graph.initializer.append(onnx.numpy_helper.from_array(random(64, 64), "table"))
    model.graph.output.append(onnx.helper.make_tensor_value_info("table", onnx.TensorProto.FLOAT, [64, 64]))
    Path(location).unlink(missing_ok=True)
    onnx.save(model, path, save_as_external_data=True, location=location)


def test_it_writes_a_file_for_each_rank_and_says_so(cli):
    write_layer()
    before, outcome = files(), cli("shard", "model.onnx", "--ranks", 3)
    assert (outcome.status, outcome.stderr) == (0, "")
    summary, *written = outcome.stdout.splitlines()
    assert summary == "model.onnx: split 1 attention and 0 feed-forward blocks"
    assert [x.split(",")[0] for x in written] == [f"Wrote model.rank{x}.onnx" for x in range(3)]
    assert [load_model(f"model.rank{x}.onnx").metadata_props["onnxfuse.rank"] for x in range(3)] == [*"012"]
    assert before.items() < files().items()
    assert cli("shard", "model.rank0.onnx", "--ranks", 2).is_refusal("already split")


def test_each_rank_may_have_a_folder_of_its_own(cli):
    write_layer()
    arguments = ("shard", "model.onnx", "--ranks", 2, "--sequence", "-q", "-o", "{rank}/model.onnx")
    Path("0").mkdir()
    assert cli(*arguments).is_refusal("there is no folder 1") and not list(Path("0").iterdir())
    Path("1").mkdir()
    outcome = cli(*arguments)
    assert (outcome.status, outcome.stdout) == (0, "")
    assert "ReduceScatter" in {x.op_type for x in load_model("1/model.onnx").graph}


@pytest.mark.parametrize(
    ("body", "options", "words"),
    [
        (SPELLINGS["separate"], [4], "the attention that ends at 'o' has 6 heads. Counts that do: 2, 3, 6"),
        (SPELLINGS["the op, with key heads merged in"], [2], "has 6 heads, which share 3 KV heads"),
        (SPELLINGS["Gemm"], [5], "the feed-forward block that ends at 'd' has a width of 24"),
        ("g = MatMul(x, wq) h = Softmax(g) o = MatMul(h, wo)", [2], "no attention or feed-forward block"),
        (SPELLINGS["Gemm"], [1], "2<=x<=1024"),
        (SPELLINGS["Gemm"], [2, "-o", "out.onnx"], "put {rank} in --output"),
    ],
)
def test_a_refusal_gives_the_reason_and_writes_nothing(cli, body, options, words):
    onnx.save(layer(body), "model.onnx")
    before = files()
    assert cli("shard", "model.onnx", "--ranks", *options).is_refusal(words) and files() == before


@pytest.mark.parametrize(("path", "words"), [("missing.onnx", "missing.onnx"), (".", "is a folder")])
def test_an_unusable_model_gets_one_line(cli, path, words):
    assert cli("shard", path, "--ranks", 2).is_refusal(words)


@pytest.mark.parametrize(
    ("path", "location"), [("out1", "weights"), ("model.onnx", "out1"), ("model.onnx", "out1.data")]
)
def test_no_rank_is_written_if_a_later_one_would_overwrite_an_input(cli, path, location):
    write_layer(path, location=location)
    before = files()
    assert cli("shard", path, "--ranks", 2, "-o", "out{rank}").is_refusal("input") and files() == before


def test_a_failure_at_any_step_keeps_the_earlier_files(cli, monkeypatch):
    write_layer()
    assert cli("shard", "model.onnx", "--ranks", 2).status == 0
    write_layer(seed=1)
    before, calls, failing = files(), [], 0

    def flaky(function):
        def call(*arguments):
            calls.append(function.__name__)
            if len(calls) == failing:
                raise OSError(errno.ENOSPC, "No space left on device")
            return function(*arguments)

        return call

    monkeypatch.setattr(os, "fsync", flaky(os.fsync))
    monkeypatch.setattr(Path, "replace", flaky(Path.replace))
    while True:
        calls, failing = [], failing + 1
        if not (outcome := cli("shard", "model.onnx", "--ranks", 2)).status:
            break
        assert (outcome.status, outcome.stdout) == (3, "") and "cannot write model.rank" in outcome.stderr
        assert files() == before
    assert set(calls) == {"fsync", "replace"} and files() != before


def test_an_interrupt_between_two_ranks_leaves_nothing(cli, monkeypatch):
    def first_only(self, rank, model_of=Sharder.model_of):
        if rank:
            raise KeyboardInterrupt
        return model_of(self, rank)

    write_layer()
    before = files()
    monkeypatch.setattr(Sharder, "model_of", first_only)
    assert cli("shard", "model.onnx", "--ranks", 2).status == 130 and files() == before


def test_a_name_from_the_model_cannot_drive_the_terminal(cli):
    model = layer(SPELLINGS["separate"])
    for node in model.graph.node:
        node.name += "\x1b[2J\n[red]"
    onnx.save(model, "\x1b[2J.onnx")
    refusal, success = (cli("shard", "\x1b[2J.onnx", "--ranks", x) for x in (4, 2))
    assert refusal.is_refusal(r"\x1b[2J\n[red]") and success.status == 0
    assert "\x1b" not in refusal.stderr + success.stdout


def test_the_files_of_one_model_share_a_name_that_no_other_has(cli):
    names = []
    for seed in range(2):
        write_layer(seed=seed)
        assert cli("shard", "model.onnx", "--ranks", 2).status == 0
        names += [load_model(f"model.rank{x}.onnx").metadata_props["onnxfuse.shard_set"] for x in range(2)]
    assert names[0] == names[1] != names[2] == names[3]
