"""The source of the microkernels that a kernel calls, which are found by name as a linker would."""

import functools
import re
from collections.abc import Iterable

from onnxfuse._targets.cpu.arch import CpuArch
from onnxfuse._targets.cpu.codegen.builder import header

BODY_START = "#define KERNEL_ARGS"  # where a kernel's own text follows the shared headers


def tile_of(kernel: str) -> int:
    return int(kernel.partition("#define MICRO_TILE_ID ")[2].split(maxsplit=1)[0])


def entries_called(kernel: str) -> set[str]:
    """Of its micro-tile's table: members of GemmType, and TRANSPOSE."""
    return {x.upper() for x in _entry_names().findall(kernel.partition(BODY_START)[2])}


@functools.cache
def _entry_names() -> re.Pattern[str]:
    (types,) = re.findall(r"enum \{([^}]*)\} GemmType;", header("interface.h"))
    return re.compile(rf"\b({'|'.join(re.findall(r'GEMM_[A-Z0-9_]+', types))}|(?<=->)transpose)\b")


def microkernel_source(arch: CpuArch, tile: int, name: str, entries: Iterable[str]) -> str:
    """It defines the `Microkernels` called `name`, which is null but for `entries`."""
    each_m = " ".join(f"F(name, {rows})" for rows in range(1, arch.tiles[tile].mr + 1))
    macros = [
        f"#define FOR_EACH_M(F, name) {each_m}",
        f"#define TABLE_NAME {name}",
        f"#define WANTED(entry) ({' || '.join(f'entry == {x}' for x in sorted(entries))})",
    ]
    own = ["gemm/accumulators.h", *["gemm/neon_bytes.h"] * (arch.name == "NEON"), "gemm/microkernels.c"]
    files = map(header, ("interface.h", "vectors.h", "primitives.h", *own))
    return "\n".join([*arch.definitions(arch.tiles[tile]), *macros, *files])
