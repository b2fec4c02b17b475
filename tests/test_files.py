"""Temporary files, and files that are written again."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from onnxfuse._support.files import write_whole
from onnxfuse._support.scratch import scratch_folder

HOLDER = """
import pathlib, sys
from onnxfuse._support.scratch import scratch_folder
with scratch_folder(pathlib.Path(sys.argv[1])) as folder:
    (folder / "part").touch()
    print(folder.name, flush=True)
    sys.stdin.read()
"""


def test_a_scratch_folder_is_left_alone_while_its_process_lives_and_removed_once_it_is_killed(tmp_path):
    command = [sys.executable, "-c", HOLDER, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as holder:
        name = holder.stdout.readline().strip()
        write_whole(tmp_path / "out", b"")
        assert (tmp_path / name / "part").exists()
        holder.kill()
    write_whole(tmp_path / "out", b"")
    assert [x.name for x in tmp_path.iterdir()] == ["out"]


def test_only_scratch_folders_are_removed(tmp_path):
    (kept := tmp_path / ".onnxfuse-cache").mkdir()
    (link := tmp_path / f".onnxfuse-{'0' * 16}.tmp").symlink_to(kept)
    with scratch_folder(tmp_path):
        pass
    assert set(tmp_path.rglob("*")) == {kept, link}


def test_writers_in_one_folder_do_not_take_each_other_for_dead(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: write_whole(tmp_path / str(number % 4), b"whole"), range(300)))
    assert [x.read_bytes() for x in tmp_path.iterdir()] == [b"whole"] * 4


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_writing_again_keeps_the_mode(tmp_path, mode):
    (plain := tmp_path / "plain").touch()
    write_whole(path := tmp_path / "out", b"first")
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(mode)
    write_whole(path, b"second")
    assert (path.stat().st_mode & 0o777, path.read_bytes()) == (mode, b"second")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root may give a file away")
def test_writing_again_keeps_the_owner_and_the_group(tmp_path):
    (path := tmp_path / "out").touch()
    os.chown(path, 1234, 5678)
    write_whole(path, b"second")
    assert (path.stat().st_uid, path.stat().st_gid) == (1234, 5678)
