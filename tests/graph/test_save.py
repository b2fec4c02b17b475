import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from onnxfuse._graph.io import encode
from onnxfuse._graph.io.load import load_model
from onnxfuse._graph.io.save import save_model, to_proto
from onnxfuse._support.errors import InputError, OnnxfuseError
from tests.graph.models import assert_same_results, parse, random

WEIGHTS = {
    "w": random(20, 20),
    "packed": (np.arange(3001) % 7).astype(ml_dtypes.int4),
    "halves": random(600).astype(ml_dtypes.bfloat16),
    "scalar": np.float32(2),
    "empty": np.zeros((0, 3), np.float32),
    "words": np.array([["a", "bc"]], object),
}


def network():
    proto = parse("g (float[N, 20] x) => (float[N, 20] y) { y = MatMul(x, w) }", **WEIGHTS)
    proto.graph.initializer[0].doc_string = proto.doc_string = "kept"
    return proto


@pytest.fixture
def external(tmp_path):
    (tmp_path / "source").mkdir()
    path = tmp_path / "source" / "model.onnx"
    onnx.save(network(), path, save_as_external_data=True, location="in.onnx.data")
    return path


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def assert_whole(proto):
    for tensor in proto.graph.initializer:
        np.testing.assert_array_equal(numpy_helper.to_array(tensor), WEIGHTS[tensor.name], strict=True)
    assert [tensor.name for tensor in proto.graph.initializer] == list(WEIGHTS)


def test_an_inline_model_is_one_file_with_the_bytes_of_its_proto(tmp_path):
    model = load_model(network())
    save_model(model, tmp_path / "out.onnx", beside={tmp_path / "report.json": b"{}"})
    assert files_in(tmp_path) == {"out.onnx": to_proto(model).SerializeToString(), "report.json": b"{}"}
    assert_whole(onnx.load(tmp_path / "out.onnx"))


def test_external_data_follows_the_model_to_another_folder_and_the_model_is_unchanged(tmp_path, external):
    model = load_model(external)
    before = str(model)
    save_model(model, tmp_path / "out.onnx")
    first = files_in(tmp_path)
    save_model(model, tmp_path / "out.onnx")
    assert files_in(tmp_path) == first
    assert (set(first), str(model)) == ({"out.onnx", "out.onnx.data"}, before)
    assert_whole(onnx.load(tmp_path / "out.onnx"))
    assert_same_results(network(), tmp_path / "out.onnx", x=random(2, 20))


def test_a_proto_is_self_contained(external):
    proto = to_proto(load_model(external))
    assert not any(tensor.external_data for tensor in proto.graph.initializer)
    assert_whole(proto)


def test_metadata_that_is_not_utf_8():
    with pytest.raises(InputError, match="not UTF-8"):
        to_proto(load_model(network().SerializeToString().replace(b"kept", b"k\xe9pt")))


def test_a_model_too_large_for_one_file_gets_a_data_file(tmp_path, monkeypatch):
    monkeypatch.setattr(encode, "_LARGEST_INLINE_BYTES", 2000)
    model = load_model(network())
    save_model(model, tmp_path / "out.onnx")
    assert set(files_in(tmp_path)) == {"out.onnx", "out.onnx.data"}
    assert_same_results(network(), model, x=random(2, 20))


@pytest.mark.parametrize(
    "name", ["model.onnx", "in.onnx", "in.onnx.data", "soft", "hard", "../alias/model.onnx"]
)
def test_the_input_and_its_data_are_never_overwritten(external, name):
    folder = external.parent
    (folder / "soft").symlink_to(external)
    (folder / "hard").hardlink_to(external)
    folder.with_name("alias").symlink_to(folder)
    before = files_in(folder)
    with pytest.raises(InputError, match="would overwrite the input"):
        save_model(load_model(external), folder / name, protected=[external])
    assert files_in(folder) == before


def test_a_report_overwrites_neither_the_input_nor_the_output(tmp_path, external):
    for report, cause in ((external, "would overwrite"), (tmp_path / "out.onnx", "two of the outputs")):
        with pytest.raises(InputError, match=cause):
            save_model(
                load_model(external), tmp_path / "out.onnx", protected=[external], beside={report: b""}
            )
    assert files_in(tmp_path) == {}


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("absent/out.onnx", "no folder"),
        ("file/out.onnx", "no folder"),
        (".", "is a folder"),
        ("x" * 300, "too long"),
    ],
    ids=["absent", "file", "folder", "long"],
)
def test_an_unusable_destination(tmp_path, name, cause):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=cause):
        save_model(load_model(network()), tmp_path / name, beside={tmp_path / "report.json": b"{}"})
    assert files_in(tmp_path) == {"file": b""}


@pytest.mark.parametrize("earlier", [[], ["out.onnx", "out.onnx.data", "report.json"]])
@pytest.mark.parametrize(("owner", "call"), [(os, "fsync"), (Path, "replace")])
@pytest.mark.parametrize("failing", range(3))
def test_a_full_disk_at_any_point_changes_nothing(
    tmp_path, external, monkeypatch, earlier, owner, call, failing
):
    for name in earlier:
        (tmp_path / name).write_bytes(name.encode())
    before, real, count = files_in(tmp_path), getattr(owner, call), iter(range(100))

    def fail_once(*arguments):
        if next(count) == failing:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(*arguments)

    monkeypatch.setattr(owner, call, fail_once)
    with pytest.raises(OnnxfuseError, match="No space left") as caught:
        save_model(load_model(external), tmp_path / "out.onnx", beside={tmp_path / "report.json": b"{}"})
    assert not isinstance(caught.value, InputError)
    assert files_in(tmp_path) == before


def test_a_kill_at_any_step_leaves_a_whole_model(tmp_path, external, monkeypatch):
    """A killed process leaves the folder as it was before some call that changes it."""
    earlier, seen = (
        parse("g (float[N, 20] x) => (float[N, 9] y) { y = MatMul(x, w) }", w=random(20, 90)),
        set(),
    )
    original = earlier.SerializeToString()
    onnx.save(earlier, out := tmp_path / "out.onnx", save_as_external_data=True, location="out.onnx.data")
    weights = {
        name: numpy_helper.to_array(x.graph.initializer[0]).tobytes()
        for name, x in (("earlier", onnx.load_from_string(original)), ("new", network()))
    }

    def looking_first(real):
        def call(*arguments, **options):
            found = onnx.load(out).graph.initializer[0].raw_data
            seen.add(next((name for name, x in weights.items() if x == found), "mixed"))
            return real(*arguments, **options)

        return call

    (tmp_path / "out.onnx.data.onnxfuse-interim-0123abcd").touch()  # of an earlier kill
    for name in ("replace", "unlink"):
        monkeypatch.setattr(Path, name, looking_first(getattr(Path, name)))
    save_model(load_model(external), out, beside={tmp_path / "report.json": b"{}"})
    assert seen == {"earlier", "new"}
    assert set(files_in(tmp_path)) == {"out.onnx", "out.onnx.data", "report.json"}


@pytest.mark.parametrize("earlier", [["out.onnx"], ["out.onnx", "out.onnx.data", "report.json"]])
def test_private_files_stay_private(tmp_path, external, earlier):
    for name in earlier:
        (tmp_path / name).touch(0o600)
    save_model(load_model(external), tmp_path / "out.onnx", beside={tmp_path / "report.json": b"{}"})
    assert {(tmp_path / x).stat().st_mode & 0o777 for x in [*earlier, "out.onnx.data"]} == {0o600}


SIGNALLED_WHILE_WRITING = """
import os, signal, sys
from onnxfuse._cli import main
signal.signal(signal.SIGHUP, signal.SIG_DFL)
os.fsync = lambda _: os.kill(os.getpid(), int(sys.argv[1]))
sys.exit(main(["optimize", *sys.argv[2:]]))
"""


@pytest.mark.parametrize(
    ("number", "status", "left"), [(signal.SIGTERM, 143, 0), (signal.SIGHUP, 129, 0), (signal.SIGKILL, -9, 1)]
)
def test_no_signal_leaves_temporary_files_for_good(tmp_path, external, number, status, left):
    command = [sys.executable, "-c", SIGNALLED_WHILE_WRITING, str(int(number)), external]
    assert subprocess.call([*command, "-o", tmp_path / "out.onnx"]) == status
    assert len(list(tmp_path.iterdir())) == 1 + left
    save_model(load_model(network()), tmp_path / "other.onnx")
    assert {x.name for x in tmp_path.iterdir()} == {"source", "other.onnx"}
