import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor

import pytest

from onnxfuse import InputError, UnavailableError
from onnxfuse._toolchain import cache as caching


@pytest.fixture(autouse=True)
def one_megabyte(monkeypatch):
    monkeypatch.setenv("ONNXFUSE_CACHE_MB", "1")


def is_built(number):
    """Ask for an entry of 40 kB, and tell whether it was missing."""
    content, built = number.to_bytes(4) * 10_000, []
    entry = caching.cached_binary("native", number, lambda: (content, built.append(number) or {}))
    assert entry.binary == content
    return bool(built)


def used_bytes(folder):
    return sum(x.stat().st_size for x in folder.rglob("*") if x.is_file())


def test_the_cache_keeps_to_its_size_and_to_what_was_used_last(cache):
    (cache / "native").mkdir(parents=True)
    (foreign := cache / "native/notes.json").write_text("not ours")
    for number in range(60):
        assert is_built(number) and not is_built(0)
        assert used_bytes(cache) <= 10**6
        for file in (cache / "native").iterdir():  # since the clock's steps may be longer than a round
            os.utime(file, (0, file.stat().st_mtime - 1))
    assert not any(map(is_built, range(45, 60)))
    assert is_built(1) and foreign.exists()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_processes_may_evict_each_others_entries(cache):
    with ProcessPoolExecutor(3, multiprocessing.get_context("fork")) as pool:
        assert sum(pool.map(is_built, list(range(40)) * 4)) > 40
    assert used_bytes(cache) < 1.3 * 10**6
    assert [x.name for x in cache.iterdir()] == ["native"]


@pytest.mark.parametrize("size", ["0", "-1", "1GB", "nan"])
def test_a_size_that_is_not_one_is_refused(monkeypatch, size):
    monkeypatch.setenv("ONNXFUSE_CACHE_MB", size)
    with pytest.raises(InputError, match="ONNXFUSE_CACHE_MB must be a whole number"):
        is_built(0)


def test_with_nowhere_to_write_the_cache_is_named(cache, monkeypatch):
    cache.touch()
    monkeypatch.setattr(tempfile, "tempdir", str(cache))
    caching._temporary_folder.cache_clear()
    with pytest.raises(UnavailableError, match=f"kernel cache {cache} .* set ONNXFUSE_CACHE"):
        is_built(0)
