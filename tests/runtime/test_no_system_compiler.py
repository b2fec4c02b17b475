"""The default install brings a C compiler."""

import os
import shlex

import pytest

from onnxfuse import InferenceSession
from onnxfuse._cli import environment
from onnxfuse._toolchain import cache, find_c_compiler
from onnxfuse._toolchain.c_compiler import zig_compiler
from tests.support import parse


@pytest.fixture
def empty_path(monkeypatch, tmp_path):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))


def test_a_session_runs_kernels_with_no_compiler_on_the_path_and_no_home(empty_path, monkeypatch, caplog):
    monkeypatch.setenv("ONNXFUSE_CACHE", str(cache.cache_folder()))
    for name in ("HOME", "XDG_CACHE_HOME", "ZIG_GLOBAL_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    assert find_c_compiler() == zig_compiler()
    session = InferenceSession(parse("g (float[N] x) => (float[N] y) { y = Neg(x) }"), "cpu")
    assert session.run(None, {"x": [1, 2]})[0].tolist() == [-1, -2]
    assert (session.stats.launches, session.stats.fallback_nodes, caplog.messages) == (1, 0, [])


def test_zig_gets_a_folder_though_the_cache_cannot_be_written(monkeypatch, tmp_path):
    (file := tmp_path / "file").touch()
    monkeypatch.setenv("ONNXFUSE_CACHE", str(file))
    assert os.access(cache.writable_folder("zig").parent, os.W_OK | os.X_OK)
    assert file not in cache.writable_folder("zig").parents


def test_doctor_offers_zig_for_a_system_compiler_that_does_not_work(empty_path, tmp_path):
    (tmp_path / "cc").write_text("#!/bin/sh\nexit 1")
    (tmp_path / "cc").chmod(0o755)
    (lack,) = next(x for x in environment.findings() if x.subject == "cpu").lacks
    assert shlex.split(lack.command) == ["export", f"CC={shlex.join(zig_compiler())}"]
