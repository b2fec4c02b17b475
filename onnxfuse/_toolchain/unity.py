"""Unity builds: many small C sources in a few translation units.

Starting the compiler, parsing the headers and linking take as long as compiling a typical kernel. Each source
still has a cache entry of its own, so it is found again in any other company.
"""

import ctypes
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from onnxfuse._support.parallel import parallel_map, worker_count
from onnxfuse._toolchain.c_compiler import compile_library, library_key, loaded, predefined_macros
from onnxfuse._toolchain.cache import find_binaries, store_binary
from onnxfuse._toolchain.errors import CompileError

_MOST_SOURCES = 16  # of a unit. More would save little, and leave cores idle at the end.
_MACRO = re.compile(r"^\s*#\s*(?:define|undef)\s+(\w+)", re.M)
# What a source declares for itself, at the start of a line. A name that these miss makes a unit fail to
# compile, and its sources are then compiled apart.
_PRIVATE_NAMES = (
    re.compile(r"^(?:static|INLINE)\b(?:__attribute__\(\(.*?\)\)|[^(\[=;])*?\b(?!__)(\w+)\s*[(\[=;]", re.M),
    re.compile(r"^(?:typedef\b.*?|\} )(\w+)(?: __attribute__.*|\[.*\])?;(?: *//.*)?$", re.M),
)


class Source(NamedTuple):
    """A C file in two parts. It keeps no state, and no other source defines its external names."""

    headers: str
    body: str

    @property
    def files(self) -> dict[str, str]:
        return {"kernel.c": self.headers + self.body}


def load_libraries(sources: Sequence[Source], flags: Sequence[str]) -> list[ctypes.CDLL | CompileError]:
    """For each source a library that holds it, or the reason why it does not compile."""
    # GCC would merge the equal functions of two sources, and then inline neither.
    flags = [*flags] if "__clang__" in predefined_macros() else [*flags, "-fno-ipa-icf"]
    keys = {x: library_key(x.files, flags) for x in sources}
    entries = dict(zip(keys, find_binaries("native", list(keys.values())), strict=True))
    failures: dict[Source, CompileError] = {}

    def build(unit: Sequence[Source]) -> None:
        try:
            binary = compile_library(joined(unit).files, flags)
        except CompileError as error:
            if len(unit) == 1:
                failures[unit[0]] = error
            for source in unit if len(unit) > 1 else ():
                build([source])
        else:
            entries.update(dict.fromkeys(unit, store_binary("native", [keys[x] for x in unit], binary, {})))

    def load(source: Source) -> ctypes.CDLL | CompileError:
        entry = entries[source]
        return loaded(entry.path, source.files, flags) if entry else failures[source]

    parallel_map(build, _units([x for x, entry in entries.items() if entry is None]))
    return list(map(load, sources))


def joined(sources: Sequence[Source]) -> Source:
    """One source for several with the same headers. No body sees another's macros or private names."""
    if len(sources) == 1:
        return sources[0]
    return Source(sources[0].headers, "\n".join(line for x in enumerate(sources) for line in _isolated(*x)))


def _isolated(number: int, source: Source) -> Iterator[str]:
    names = sorted({name for pattern in _PRIVATE_NAMES for name in pattern.findall(source.body)})
    macros = sorted({*names, *_MACRO.findall(source.body)})
    yield from (f'#pragma push_macro("{name}")' for name in macros)
    yield from (f"#define {name} {name}_of{number}" for name in names)
    yield source.body
    yield from (f'#pragma pop_macro("{name}")' for name in macros)


def _units(sources: Sequence[Source]) -> list[list[Source]]:
    """Enough to occupy every core. Long sources are dealt out evenly."""
    groups: dict[str, list[Source]] = defaultdict(list)
    for source in sorted(sources, key=lambda x: -len(x.body)):
        groups[source.headers].append(source)
    size, units = min(-(-len(sources) // worker_count()), _MOST_SOURCES), []
    for group in groups.values():
        count = -(-len(group) // size)
        units += [group[first::count] for first in range(count)]
    return sorted(units, key=lambda unit: -len(unit))
