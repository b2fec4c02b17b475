"""Build C sources into a shared library for this machine's processor."""

import ctypes
import errno
import functools
import importlib.util
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from onnxfuse._support.errors import ExhaustedError, UnavailableError
from onnxfuse._support.scratch import temporary_folder
from onnxfuse._toolchain.cache import cached_binary, writable_folder
from onnxfuse._toolchain.errors import CompileError, first_complaint

C_FLAGS = ("-std=gnu11", "-O2", "-fPIC", "-shared", "-ffp-contract=off", "-fno-math-errno")
# GCC 14 and Clang 16 refuse these. Older compilers must too, or what works with one breaks with another.
_REFUSED = ("int-conversion", "incompatible-pointer-types", "implicit-function-declaration", "implicit-int")
# Kernels round by adding and subtracting, and pass NaN on. Clang has no macro for some of these.
_INEXACT_FLAGS = {"-funsafe-math-optimizations", "-fassociative-math", "-freciprocal-math"}
_INEXACT_MACROS = {f"#define __{x}__ 1" for x in ("FAST_MATH", "FINITE_MATH_ONLY", "ASSOCIATIVE_MATH")}
# What GCC, Clang, zig and the linkers say when the fault is the machine's, and not the source's.
_NO_ROOM = re.compile(
    "No space left on device|NoSpaceLeft|quota exceeded|DiskQuota|File too large|File size limit", re.I
)
_STOPPED = re.compile(
    "signal terminated|terminated with signal|command failed due to signal|command: Killed"
    "|out of memory|OutOfMemory|memory exhausted|Cannot allocate memory"
    "|Too many open files|Resource temporarily unavailable"
)
_SHORTAGES = {errno.ENOMEM, errno.EAGAIN, errno.EMFILE, errno.ENFILE}
_MOST_LOADS = 4


def find_c_compiler() -> tuple[str, ...]:
    """The command in `$CC`, else `cc`, else the compiler of the ziglang package."""
    try:
        words = shlex.split(os.environ.get("CC", "")) or ["cc"]
    except ValueError as error:
        raise UnavailableError(f"CC is not a command: {str(error).lower()}") from error
    program = shutil.which(words[0])
    if program is None and words == ["cc"]:
        return zig_compiler()
    if program is None:
        raise UnavailableError(f"no C compiler: CC names {words[0]}, which was not found; unset CC")
    return (str(Path(program).absolute()), *words[1:])


def zig_compiler() -> tuple[str, ...]:
    """The `zig cc` command of the ziglang package: Clang, with the headers and libraries of every target."""
    if importlib.util.find_spec("ziglang") is None:
        raise UnavailableError("no C compiler: the ziglang package is missing; pip install ziglang")
    # -P, or a ziglang.py in the working directory would run in its place.
    return (sys.executable, "-P", "-m", "ziglang", "cc")


def build_shared_library(sources: Mapping[str, str], flags: Sequence[str] = ()) -> Path:
    """Compile and link `sources`, which maps file names to text. Files not ending in .c can be included.

    `flags` come after the defaults, so they override them.
    """
    key = library_key(sources, flags)
    return cached_binary("native", key, lambda: (compile_library(sources, flags), {})).path


def library_key(sources: Mapping[str, str], flags: Sequence[str]) -> object:
    """All that the library depends on."""
    return [sorted(sources.items()), _command(sources, flags), _describe(find_c_compiler())[1]]


def compile_library(sources: Mapping[str, str], flags: Sequence[str]) -> bytes:
    files = {name: text.encode() for name, text in sources.items()}
    return compiled(_command(sources, flags), files, "library.so")


def _command(sources: Mapping[str, str], flags: Sequence[str]) -> list[str]:
    compiler = find_c_compiler()
    native_flags = _describe(compiler)[0]
    units = [name for name in sorted(sources) if name.endswith(".c")]
    strictness = [f"-Werror={warning}" for warning in _REFUSED]
    return [*compiler, *C_FLAGS, *strictness, *native_flags, *units, "-o", "library.so", *flags, "-lm"]


def compiled(command: Sequence[str], files: Mapping[str, bytes], output: str) -> bytes:
    """The file `output`, after `command` has run in a folder that holds `files`."""
    with temporary_folder() as folder:
        for name, content in files.items():
            (folder / name).write_bytes(content)
        finished = _run(list(command), folder)
        if finished.returncode != 0:
            log = finished.stdout + finished.stderr
            raise CompileError(f"the C compiler failed: {first_complaint(log)}", log)
        return (folder / output).read_bytes()


def load_shared_library(sources: Mapping[str, str], flags: Sequence[str] = ()) -> ctypes.CDLL:
    return loaded(build_shared_library(sources, flags), sources, flags)


def loaded(path: Path, sources: Mapping[str, str], flags: Sequence[str]) -> ctypes.CDLL:
    """The library at `path`. It is built again from `sources` if it is evicted before it has been loaded."""
    for attempt in range(_MOST_LOADS):
        try:
            return ctypes.CDLL(str(build_shared_library(sources, flags) if attempt else path))
        except OSError as error:
            reason = error
    raise UnavailableError(
        f"a compiled kernel cannot be loaded ({reason}): set ONNXFUSE_CACHE to another folder"
    ) from reason


def predefined_macros() -> set[str]:
    """Their names, when compiling for this processor."""
    return {line.split()[1] for line in _describe(find_c_compiler())[1] if line.startswith("#define ")}


@functools.cache
def _describe(compiler: tuple[str, ...]) -> tuple[list[str], list[str]]:
    """The flags that target this processor, and the macros that the compiler then predefines.

    The macros name the compiler's version and every instruction set it may use, so machines that share
    a cache folder never load each other's instructions.
    """
    native = "-march=native" if platform.machine().lower() in ("x86_64", "amd64") else "-mcpu=native"
    try:
        return [native], [*platform.libc_ver(), *macros_of((*compiler, native))]
    except ExhaustedError:
        raise
    except UnavailableError:
        return [], [*platform.libc_ver(), *macros_of(compiler)]


def macros_of(compiler: Sequence[str]) -> list[str]:
    """The definitions that it starts from. Raises if it does not work, or would make kernels wrong."""
    finished = _run([*compiler, "-dM", "-E", "-x", "c", os.devnull], None)
    if finished.returncode != 0 or not (macros := sorted(finished.stdout.splitlines())):
        reason = first_complaint(finished.stderr)
        raise UnavailableError(f"the C compiler {compiler[0]} does not work ({reason}): set CC to another")
    if _INEXACT_FLAGS.intersection(compiler) or _INEXACT_MACROS.intersection(macros):
        raise UnavailableError("fast math would make the kernels wrong: take that option out of CC")
    return macros


def _run(command: list[str], folder: Path | None) -> subprocess.CompletedProcess[str]:
    """Raises for a failure that says nothing about the compiler or the source."""
    # The compiler's own temporary files go with the folder, and its messages must be in English.
    environment = os.environ | {"LC_ALL": "C"} | ({"TMPDIR": str(folder)} if folder else {})
    if "ziglang" in command:
        # It keeps its runtime libraries in the one, and would keep every object file for ever in the other.
        environment.setdefault("ZIG_GLOBAL_CACHE_DIR", str(writable_folder("zig")))
        environment |= {"ZIG_LOCAL_CACHE_DIR": str(folder)} if folder else {}
    try:
        finished = subprocess.run(
            command,
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
    except OSError as error:
        kind = ExhaustedError if error.errno in _SHORTAGES else UnavailableError
        raise kind(f"the C compiler {command[0]} cannot be run: {error.strerror}") from error
    if finished.returncode == 0:
        return finished
    if folder and (found := _NO_ROOM.search(finished.stderr)):
        raise OSError(errno.ENOSPC, found[0])
    if finished.returncode < 0 or _STOPPED.search(finished.stderr) or _NO_ROOM.search(finished.stderr):
        reason = first_complaint(finished.stderr or f"signal {-finished.returncode}")
        raise ExhaustedError(f"the C compiler was stopped: {reason}")
    return finished
