import ctypes
import sys

import pytest

from onnxfuse._errors import UnavailableError
from onnxfuse._toolchain import CompileError, build_shared_library, c_compiler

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


def test_the_zig_extra_stands_in_only_for_a_missing_cc(monkeypatch, tmp_path):
    monkeypatch.delenv("CC", raising=False)
    (tmp_path / "ziglang.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert "ziglang" not in c_compiler.find_c_compiler()
    monkeypatch.setenv("PATH", str(tmp_path))
    assert c_compiler.find_c_compiler() == (sys.executable, "-m", "ziglang", "cc")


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
