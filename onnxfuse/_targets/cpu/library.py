"""The cpu device's part in a built library: kernels for each instruction set, and the code that picks one."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from onnxfuse._plan_ir.launches import KernelSource
from onnxfuse._targets.cpu.arch import FAMILIES, arch_with
from onnxfuse._targets.cpu.codegen.builder import header
from onnxfuse._targets.cpu.codegen.gemm import blocking
from onnxfuse._targets.cpu.codegen.microkernels import entries_called, microkernel_source, tile_of
from onnxfuse._targets.cpu.target import CpuTarget
from onnxfuse._toolchain import INTERRUPTS_HEADER, Platform, Unit

_USUAL_CACHE_BYTES, _USUAL_THREADS = 2**20, 4  # for estimates alone


class _InstructionSet(NamedTuple):
    family: str
    symbol: str
    flags: tuple[str, ...]
    needs: str = "0"  # a feature of runtime/library.c
    # Features that give it faster 8-bit microkernels, the best last, each with the flag that they need.
    extensions: tuple[tuple[str, str], ...] = ()


_BYTE_ENTRIES = ("GEMM_U8S8", "GEMM_U8S7", "GEMM_BLOCKS4", "GEMM_BLOCKS8")
_V3 = ("-mavx2", "-mfma", "-mf16c", "-mbmi", "-mbmi2")
_V4 = (*_V3, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")
_AVX2 = _InstructionSet("AVX2", "avx2", _V3, "AVX2", (("AVX_VNNI", "-mavxvnni"),))
_AVX512 = _InstructionSet("AVX-512", "avx512", _V4, "AVX512", (("AVX512_VNNI", "-mavx512vnni"),))
_NEON = _InstructionSet(
    "NEON", "neon", (), "0", (("DOT_PRODUCTS", "-DHAS_DOT_PRODUCTS"), ("I8MM", "-DHAS_I8MM"))
)
_BY_PLATFORM = {
    "x86-64": (_AVX512, _AVX2),
    "x86-64-v3": (_AVX2,),
    "x86-64-v4": (_AVX512,),
    "aarch64": (_NEON,),
}
_TARGET_TYPES = """\
enum { AVX2 = 1, AVX512 = 2, AVX_VNNI = 4, AVX512_VNNI = 8, DOT_PRODUCTS = 16, I8MM = 32 };
enum { MOST_EXTENSIONS = 2 };
typedef struct {
  const char* name;
  unsigned needs, extensions[MOST_EXTENSIONS];
  Kernel* const* kernels;
  const Microkernels* const* microkernels[1 + MOST_EXTENSIONS];  // with none, and with each
} CpuTarget;"""


@dataclass(frozen=True)
class CpuLibrary:
    platform: Platform

    branches_freely = True

    @property
    def targets(self) -> list[CpuTarget]:
        archs = (arch_with(FAMILIES[x.family], _USUAL_CACHE_BYTES, _USUAL_THREADS) for x in self._sets)
        return [CpuTarget(replace(x, is_portable=True)) for x in archs]

    def units(self, kernels: Sequence[Sequence[KernelSource]]) -> list[Unit]:
        units, declarations, rows = list[Unit](), list[str](), list[str]()
        for isa, target, own in zip(self._sets, self.targets, kernels, strict=True):
            flags = (*target.arch.flags, *isa.flags)
            names = [f"{x.name}_{isa.symbol}" for x in own]
            units += (
                Unit(f"#define {x.name} {name}\n{x.source}", flags)
                for x, name in zip(own, names, strict=True)
            )
            declarations += (f"Kernel {name};" for name in names)
            tables = []
            for feature, flag in (("", ""), *isa.extensions):
                row = ["0"] * len(target.arch.tiles)
                for tile, entries in _entries_by_tile(own).items():
                    is_special = bool(feature) and not entries.isdisjoint(_BYTE_ENTRIES)
                    name = f"microkernels{tile}_{isa.symbol}{f'_{feature.lower()}' * is_special}"
                    if is_special or not feature:
                        source = microkernel_source(target.arch, tile, name, entries)
                        units.append(Unit(source, (*flags, *[flag] * is_special)))
                        declarations.append(f"extern const Microkernels {name};")
                    row[tile] = f"&{name}"
                tables.append(_array("const Microkernels* const", row))
            table = _array("Kernel* const", [*names, "0"])
            features = ", ".join(feature for feature, _ in isa.extensions)
            rows.append(
                f'  {{"{isa.family}", {isa.needs}, {{{features}}}, {table}, {{{", ".join(tables)}}}}},'
            )
        arch = self.targets[0].arch
        device = [
            "#define _GNU_SOURCE",
            *arch.definitions(arch.tiles[0]),
            header("interface.h"),
            header("../runtime/pool.c").replace('#include "interrupts.h"', INTERRUPTS_HEADER["interrupts.h"]),
            blocking_source(),
            _TARGET_TYPES,
            *declarations,
            "static const CpuTarget TARGETS[] = {",
            *rows,
            "};",
            header("../runtime/library.c"),
        ]
        return [*units, Unit("\n".join(device), ("-fwrapv",))]

    @property
    def _sets(self) -> tuple[_InstructionSet, ...]:
        return _BY_PLATFORM[self.platform.name]


def _entries_by_tile(kernels: Sequence[KernelSource]) -> dict[int, set[str]]:
    found: dict[int, set[str]] = {}
    for kernel in kernels:
        if entries := entries_called(kernel.source):
            found.setdefault(tile_of(kernel.source), set()).update(entries)
    return found


def blocking_source() -> str:
    definitions = (f"#define {name} {value}" for name, value in blocking.C_CONSTANTS.items())
    return "\n".join([*definitions, header("../runtime/blocking.c")])


def _array(element: str, items: Iterable[str]) -> str:
    return f"({element}[]){{{', '.join(items)}}}"
