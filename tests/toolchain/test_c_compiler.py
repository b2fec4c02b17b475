import ctypes
import shlex
import sys
import tempfile
from pathlib import Path

import pytest

from onnxfuse import InferenceSession
from onnxfuse._support.errors import UnavailableError
from onnxfuse._toolchain import CompileError, build_shared_library, c_compiler, load_shared_library
from tests.support import parse

SOURCES = {
    "factor.h": "#ifndef FACTOR\n#define FACTOR 6\n#endif\nint seven(void);",
    "answer.c": '#include "factor.h"\nint answer(void) { return FACTOR * seven(); }',
    "seven.c": "int seven(void) { return 7; }",
}


def answer(sources, flags=()):
    return ctypes.CDLL(str(build_shared_library(sources, flags))).answer()


def test_several_files_become_one_library():
    assert answer(SOURCES) == 42


def test_headers_flags_and_the_compiler_command_are_part_of_the_key(monkeypatch):
    assert answer(SOURCES) == 42
    assert answer(SOURCES | {"factor.h": SOURCES["factor.h"].replace("6", "2")}) == 14
    assert answer(SOURCES, ["-DFACTOR=3"]) == 21
    monkeypatch.setenv("CC", " ".join([*c_compiler.find_c_compiler(), "-DFACTOR=4"]))
    assert answer(SOURCES) == 28


def test_a_library_is_reused_only_on_the_same_processor(cache, monkeypatch):
    build_shared_library(SOURCES)
    build_shared_library(SOURCES)
    assert len(list(cache.rglob("*.json"))) == 1
    monkeypatch.setattr(c_compiler, "_describe", lambda _: ([], ["#define __ANOTHER_PROCESSOR__ 1"]))
    build_shared_library(SOURCES)
    assert len(list(cache.rglob("*.json"))) == 2


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false", "true"])
def test_a_missing_or_broken_compiler_is_unavailable(monkeypatch, compiler):
    monkeypatch.setenv("CC", compiler)
    with pytest.raises(UnavailableError, match=compiler):
        build_shared_library(SOURCES)


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        ("'", "CC is not a command"),
        *(
            (x, "fast math")
            for x in ("-ffast-math", "-Ofast", "-ffinite-math-only", "-funsafe-math-optimizations")
        ),
    ],
)
def test_a_command_that_cannot_give_right_kernels_is_refused(monkeypatch, rest, message):
    monkeypatch.setenv("CC", " ".join([*c_compiler.find_c_compiler(), rest]))
    with pytest.raises(UnavailableError, match=message):
        build_shared_library(SOURCES)


def test_zig_stands_in_only_for_a_missing_cc(monkeypatch, tmp_path):
    monkeypatch.delenv("CC", raising=False)
    assert "ziglang" not in c_compiler.find_c_compiler()
    monkeypatch.setenv("PATH", str(tmp_path))
    assert c_compiler.find_c_compiler() == c_compiler.zig_compiler()
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(UnavailableError, match="pip install ziglang"):
        c_compiler.find_c_compiler()


def test_a_failed_build_says_why_in_one_line():
    with pytest.raises(CompileError, match="missing") as caught:
        build_shared_library({"broken.c": "int answer(void) { return missing; }"})
    assert "\n" not in str(caught.value) and "broken.c" in caught.value.log


@pytest.mark.parametrize(
    ("source", "warning"),
    [
        ("void* answer(int x) { return x ? 0 : 0; }", "int-conversion"),
        ("float* answer(int* x) { return x; }", "incompatible-pointer-types"),
        ("int answer(void) { return undeclared(); }", "implicit-function-declaration"),
        ("answer(void) { return 1; }", "implicit-int"),
    ],
)
def test_what_newer_compilers_refuse_is_refused_by_all(source, warning):
    with pytest.raises(CompileError, match=warning):
        build_shared_library({"lax.c": source})


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        ("echo 'ld: final link failed: No space left on device' >&2; exit 1", "temporary folder {folder} "),
        (
            "echo 'cc: fatal error: Killed signal terminated program cc1' >&2; exit 1",
            "was stopped: cc: fatal",
        ),
        ("kill -9 $$", "was stopped: signal 9"),
    ],
)
@pytest.mark.uncompilable
def test_a_failure_of_the_machine_is_an_error_that_a_session_outlives(
    tmp_path, monkeypatch, caplog, failure, message
):
    (trouble := tmp_path / "trouble").touch()
    (script := tmp_path / "cc.sh").write_text(
        f'case "$*" in *-shared*) if [ -e {trouble} ]; then {failure}; fi; esac\n'
        f'exec {shlex.join(c_compiler.find_c_compiler())} "$@"'
    )
    monkeypatch.setenv("CC", f"sh {script}")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    model, message = parse("g (float[2] x) => (float[2] y) { y = Neg(x) }"), message.format(folder=tmp_path)
    with pytest.raises(UnavailableError, match=message):
        InferenceSession(model, "cpu")
    trouble.unlink()
    session = InferenceSession(model, "cpu")
    trouble.touch()
    with pytest.raises(UnavailableError, match=message):
        session.run(None, {"x": [1, 2]})
    trouble.unlink()
    assert session.run(None, {"x": [1, 2]})[0].tolist() == [-1, -2]
    assert (session.stats.launches, session.stats.fallback_nodes, caplog.messages) == (1, 0, [])


def test_a_temporary_folder_that_takes_no_source_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    with pytest.raises(UnavailableError, match=f"temporary folder {tmp_path / 'gone'} .* set TMPDIR"):
        build_shared_library(SOURCES)


def test_a_library_that_is_evicted_before_it_is_loaded_is_built_again(monkeypatch):
    real, evictions = ctypes.CDLL, [Path.unlink]

    def load(path):
        if evictions:
            evictions.pop()(Path(path))
        return real(path)

    monkeypatch.setattr(ctypes, "CDLL", load)
    assert load_shared_library(SOURCES).answer() == 42
