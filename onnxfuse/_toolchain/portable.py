"""Build a shared library for machines other than this one."""

import itertools
import os
import platform as host
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from onnxfuse._support.cores import thread_count
from onnxfuse._support.errors import InputError, UnavailableError
from onnxfuse._support.platforms import MACHINES
from onnxfuse._toolchain.c_compiler import C_FLAGS, compiled, find_c_compiler, macros_of, zig_compiler
from onnxfuse._toolchain.cache import Entry, cached_binary

_OLDEST_GLIBC = "2.17"
_MOST_COMPILERS = 16
_UNIT_FLAGS = (*(x for x in C_FLAGS if x != "-shared"), "-fvisibility=hidden", "-g0")


class Unit(NamedTuple):
    """One C translation unit."""

    source: str
    flags: tuple[str, ...] = ()


class Platform(NamedTuple):
    """Linux with glibc, on one kind of processor."""

    name: str
    machine: str


def platform_named(name: str | None) -> Platform:
    """By default the one that runs on most machines like this one."""
    own = {"amd64": "x86_64", "arm64": "aarch64"}.get(machine := host.machine().lower(), machine)
    name = name or next((x for x, machine in MACHINES.items() if machine == own), own)
    if name not in MACHINES:
        raise InputError(f"there is no target {name!r}: choose one of {', '.join(MACHINES)}")
    return Platform(name, MACHINES[name])


def link_library(
    units: Sequence[Unit], headers: Mapping[str, str], platform: Platform, progress: Callable[[str], None]
) -> bytes:
    """The `headers` include none of each other."""
    (compiler, link_flags), done = _compiler(platform.machine), itertools.count(1)
    if f"#define __{platform.machine}__ 1" not in (identity := macros_of(compiler)):
        raise UnavailableError(f"CC names a compiler that does not build for {platform.machine}: unset CC")

    def compile_unit(unit: Unit) -> Entry:
        texts = {name: text for name, text in headers.items() if f'#include "{name}"' in unit.source}
        files = {name: text.encode() for name, text in (texts | {"unit.c": unit.source}).items()}
        command = [*compiler, *_UNIT_FLAGS, *unit.flags, "-c", "unit.c", "-o", "unit.o"]
        key = [command, identity, unit.source, texts]
        entry = cached_binary("objects", key, lambda: (compiled(command, files, "unit.o"), {}))
        progress(f"Compiled {next(done)} of {len(units)} files")
        return entry

    pool = ThreadPoolExecutor(min(thread_count(None), _MOST_COMPILERS))
    try:
        objects = list(pool.map(compile_unit, units))
    finally:
        pool.shutdown(cancel_futures=True)
    files = {f"{number}.o": x.binary for number, x in enumerate(objects)}
    command = [*compiler, "-shared", *files, "-o", "library.so", "-pthread", "-ldl", "-lm", *link_flags]
    key = [command, identity, [x.path.name for x in objects]]  # an entry's file is named by its hash
    return cached_binary("native", key, lambda: (compiled(command, files, "library.so"), {})).binary


def _compiler(machine: str) -> tuple[Sequence[str], Sequence[str]]:
    """With its flags for linking. Only zig has every target's C library, and in old versions too."""
    if os.environ.get("CC"):
        return find_c_compiler(), ()
    # Nothing calls zig's own runtime library, which it would take half a minute to build.
    link_flags = ("-s", "-nostdlib", "-lc", "-fno-sanitize=undefined", "-Wl,-z,defs")
    return (*zig_compiler(), "-target", f"{machine}-linux-gnu.{_OLDEST_GLIBC}"), link_flags
