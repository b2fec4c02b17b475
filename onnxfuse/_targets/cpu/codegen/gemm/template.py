"""Generates the functors of gemm.h. The panels of a horizontally fused GEMM are numbered across its parts."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from onnx_ir import DataType

from onnxfuse._codegen.function import KernelFunction
from onnxfuse._codegen.generator import Schedule
from onnxfuse._codegen.guards import SizeGuards
from onnxfuse._codegen.text import braced
from onnxfuse._ir.dtypes import BYTES, byte_size
from onnxfuse._ir.scalar import Read, Scalar
from onnxfuse._lowering.kernel_ir.gemm import GemmKernel, GemmPart
from onnxfuse._lowering.kernel_ir.kernels import AttentionKernel, Store, extent_of
from onnxfuse._plan_ir.host_expr import HostExpr, ceil_div, equal, host, maximum, minimum
from onnxfuse._plan_ir.launches import Launch, Variant
from onnxfuse._support.locks import cached_property
from onnxfuse._symbolic.expression import Dim, Variable, divide_exactly, lookups_in, substitute, variables_of
from onnxfuse._targets.cpu.arch import PACK_LD, CpuArch, MicroTile
from onnxfuse._targets.cpu.codegen import printer
from onnxfuse._targets.cpu.codegen.builder import KernelBuilder, functor, header
from onnxfuse._targets.cpu.codegen.emitter import ExprEmitter, Frame, Loop
from onnxfuse._targets.cpu.codegen.gemm import blocking
from onnxfuse._targets.cpu.codegen.gemm.blocking import Blocking, GemmProblem
from onnxfuse._targets.cpu.codegen.gemm.gemv import gemv_body, gemv_m
from onnxfuse._targets.cpu.codegen.gemm.packing import k_pack_of, pack_panel, pack_rows
from onnxfuse._targets.cpu.codegen.gemm.stages import early_stages
from onnxfuse._targets.cpu.codegen.template import Template, even_block
from onnxfuse._targets.cpu.codegen.vector_loop import Access, VectorLoop

_K_GRANULE = 32  # a K that grows, as a cache does, keeps its blocking for at least this long
_GEMM_TYPES = {"f32": "GEMM_F32", "f64": "GEMM_F64", "i64": "GEMM_I64", "u64": "GEMM_I64"}
_HALF_GEMM_TYPES = {DataType.FLOAT16: "GEMM_F16", DataType.BFLOAT16: "GEMM_BF16"}
_PANEL_PARAMETERS = "Index batch, Index panel, int operand, Index k0, Index k1"
_EPILOGUE_ARGS = "typedef struct { Index operand_stride; const Element *a_sums, *b_sums; } EpilogueArgs;"


def tile_of(kernel: GemmKernel, arch: CpuArch) -> MicroTile:
    return arch.tile_for([extent_of(part.n) for part in kernel.parts])


def multiplies_pairs(kernel: GemmKernel | AttentionKernel) -> bool:
    """Whether its operands stay bfloat16. That flushes subnormals, so only its precision can allow it."""
    return kernel.precision == "bf16" and kernel.dtype == DataType.BFLOAT16


class GemmKey(NamedTuple):
    blocking: Blocking[HostExpr]  # upper limits; a launch evens its blocks out
    gemv_rows: int = 0
    winograd: bool = False


class GemmTemplate(Template[GemmKernel, GemmKey]):
    """An 8-bit GEMM arrives with an unsigned A and a signed B."""

    _A_COST = blocking.PACK_COST

    def select(self, sizes: SizeGuards, tuned: Schedule[Any] | None = None) -> GemmKey:
        kernel = self.kernel

        def bound(x: Dim, granule: int = 1) -> Any:
            return host(x) if self.arch.is_portable else sizes.upper_bound(x, granule)

        problem = GemmProblem(
            batch=bound(extent_of(kernel.batch)),
            m=bound(extent_of(kernel.m)),
            n_panels=bound(self._starts[-1]),
            operands=self._max_operands,
            k=ceil_div(bound(extent_of(kernel.k), _K_GRANULE), self._k_pack),
            element_bytes=byte_size(self._acc_dtype),
            is_b_packed=self._is_all_packed,
            is_a_in_place=self._lda != 0,
            a_cost=self._A_COST,
        )
        gemv_rows = 0 if self.has_packed_b else gemv_m(kernel, sizes)
        choose = blocking.chosen_at_run_time if self.arch.is_portable else blocking.choose
        return GemmKey(choose(problem, self.arch, self.tile), gemv_rows)

    def generate(self, key: GemmKey) -> Variant:
        function = self.function(key.gemv_rows, partial(self.write, gemv_rows=key.gemv_rows))
        return self.variant(self.launch(function, key.blocking), arithmetic=self._arithmetic)

    def with_second_try(
        self, first: Launch[HostExpr], limits: Blocking[HostExpr], arithmetic: str = "float"
    ) -> Variant:
        """`first`, and then this GEMM if the verdict of any of its tasks was false."""

        def write(builder: KernelBuilder) -> KernelFunction:
            valid, tasks = builder.scratch("valid", "u8"), builder.setting("first_tasks")
            return self.write(builder, [f"if (!__builtin_memchr({valid}, 0, {tasks})) return;"])

        second = self.launch(self.function("second try", write), limits, first_tasks=first.grid[0])
        return self.variant(first, second, arithmetic=arithmetic, valid=first.grid[0])

    @property
    def _arithmetic(self) -> str:
        if self.kernel.dtype in BYTES or self.kernel.a_block:
            return "8-bit"
        return "half" if multiplies_pairs(self.kernel) else "float"

    def _verdict(self, builder: KernelBuilder) -> str:
        return f"{builder.scratch('valid', 'u8')}[task]"

    def launch(
        self, function: KernelFunction, limits: Blocking[HostExpr], **settings: HostExpr
    ) -> Launch[HostExpr]:
        kernel, (mr, nr, _), element_bytes = self.kernel, self.tile, byte_size(self._acc_dtype)
        batch, m, k = (host(extent_of(x)) for x in (kernel.batch, kernel.m, kernel.k))
        n_panels, k = host(self._starts[-1]), ceil_div(k, self._k_pack)
        unit = 1 + equal(limits.mc % mr, 0) * (mr - 1)  # whole micro-tiles, if the limit has them
        mc = minimum(even_block(m, limits.mc, unit), m)
        nc_panels = even_block(n_panels, limits.nc_panels, 1)
        kc = blocking.kc_for(m, k, element_bytes, self._is_all_packed, self.arch, self.tile, self._kc_unit)
        # Must match the scratch layout in gemm.h. Only with several KC blocks are all accumulators kept.
        acc_rows = maximum(minimum((k - 1) // kc, 1) * (mc + 1) * nc_panels, mr + 1)
        (per_row, more), other_rows = self._packed_a_size, 1 + (1 + self._max_operands) * nr
        elements = (
            mc * (per_row + 1) + (more + other_rows * PACK_LD) + (1 + self._max_operands * acc_rows) * nr
        )
        elements += self._max_operands * self._excess_size
        return function.launch(
            ("blocks of ", mc, " x ", nc_panels * nr, " x ", kc * self._k_pack),
            batch * ceil_div(m, mc) * ceil_div(n_panels, nc_panels),
            shared_bytes=elements * element_bytes,
            settings={"mc": mc, "nc_panels": nc_panels, "kc": kc * self._k_pack, **settings},
        )

    @cached_property
    def tile(self) -> MicroTile:
        return tile_of(self.kernel, self.arch)

    @property
    def has_packed_b(self) -> bool:
        return any(self._is_packed(x) for part in self.kernel.parts for x in part.b_operands)

    @property
    def _is_all_packed(self) -> bool:
        return all(self._is_packed(x) for part in self.kernel.parts for x in part.b_operands)

    @cached_property
    def _starts(self) -> list[Dim]:
        """The first panel of each part, and the end of the last."""
        nr = self.tile.nr
        counts = ((extent_of(part.n) + nr - 1) // nr for part in self.kernel.parts)
        return list(itertools.accumulate(counts, initial=0))

    @property
    def _max_operands(self) -> int:
        return max(max(len(part.b_operands) for part in self.kernel.parts), 1)

    @property
    def _k_pack(self) -> int:
        return k_pack_of(self._operand_dtype(self.kernel.dtype))

    @property
    def _acc_dtype(self) -> DataType:
        return self.kernel.acc_dtype if byte_size(self.kernel.acc_dtype) >= 4 else DataType.INT32

    @property
    def _kc_unit(self) -> int:
        return blocking.KC_UNIT

    @property
    def _packed_a_size(self) -> tuple[int, int]:
        """In elements: for each row, and in addition."""
        return self._packed_lda, (self.arch.lanes - 1) * self._packed_lda

    @property
    def _packed_lda(self) -> int:
        """Short rows lie close together, an odd number of cache lines apart."""
        k = extent_of(self.kernel.k)
        return min((ceil_div(k, 16 * self._k_pack) | 1) * 16, PACK_LD) if isinstance(k, int) else PACK_LD

    def _operand_dtype(self, dtype: DataType) -> DataType:
        return dtype if dtype in BYTES or multiplies_pairs(self.kernel) else self._acc_dtype

    def _is_packed(self, b: Scalar) -> bool:
        if not isinstance(b, Read) or b.guard:
            return False
        layout = self.layouts[b.tensor]
        return layout.packed and layout.dtype == (self._half_type or self._operand_dtype(self.kernel.b_dtype))

    @cached_property
    def _half_type(self) -> DataType | None:
        """That of all the B operands, if they are prepacked in one that a microkernel widens."""
        operands = [b for part in self.kernel.parts for b in part.b_operands]
        layouts = [self.layouts[b.tensor] if isinstance(b, Read) and not b.guard else None for b in operands]
        types = {x.dtype if x and x.packed else None for x in layouts}
        suits = self.kernel.kind != "conv" and self._acc_dtype == DataType.FLOAT and len(types) == 1
        return types.pop() if suits and self._k_pack == 1 and types <= _HALF_GEMM_TYPES.keys() else None

    @cached_property
    def _lda(self) -> Dim:
        """A's leading dimension in elements, if the microkernel can read A in place. Otherwise 0."""
        kernel, a, k_pack = self.kernel, self.kernel.a, self._k_pack
        if not isinstance(a, Read) or a.guard or a.lookups:
            return 0
        row, k = Variable("row", extent_of(kernel.m)), Variable("k", extent_of(kernel.k))
        probe = ExprEmitter(self.builder(), self.frame.at(row.expr, kernel.m).at(k.expr, kernel.k))
        offset = probe.offset(a.tensor, a.index)
        start = substitute(offset, {row: 0, k: 0})
        lda = divide_exactly(offset - start - k.expr, row.expr) if kernel.m else k.extent
        is_matrix = lda is not None and not variables_of(lda) and (kernel.m or offset == start + k.expr)
        has_operand_dtype = self.layouts[a.tensor].dtype == self._operand_dtype(kernel.dtype)
        if not (is_matrix and has_operand_dtype) or any(x % k_pack for x in (start, lda or 0, k.extent)):
            return 0
        return (lda or 0) // k_pack

    def _locate_a(self, builder: KernelBuilder, frame: Frame) -> list[str]:
        kernel, a = self.kernel, self.kernel.a
        if not isinstance(a, Read) or self._lda == 0:
            return ["return 0;"]
        emitter = ExprEmitter(
            builder, frame.at(Variable("row", extent_of(kernel.m)).expr, kernel.m).at(0, kernel.k)
        )
        start = emitter.address(a)
        return [
            *emitter.lines(),
            f"*lda = {builder.extent(self._lda)};",
            f"return (const Element*)({start});",
        ]

    @cached_property
    def _has_small_pairs(self) -> bool:
        operands = (x for part in self.kernel.parts for x in part.b_operands)
        return all(isinstance(x, Read) and self.layouts[x.tensor].reduce_range for x in operands)

    @cached_property
    def _excess_size(self) -> int:
        """In words, for each operand. It is 0 where no product can saturate."""
        may_saturate = (
            self.kernel.dtype in BYTES and self.arch.sums_bytes_in_16_bits and not self._has_small_pairs
        )
        return (self.tile.nr + self.tile.nr // self.arch.lanes) * PACK_LD if may_saturate else 0

    def _constants(self) -> dict[str, int | str]:
        kernel = self.kernel
        gemm_type = _GEMM_TYPES.get(printer.lane_type(self._acc_dtype), "GEMM_I32")
        if kernel.dtype in BYTES:
            gemm_type = "GEMM_U8S7" if self._has_small_pairs else "GEMM_U8S8"
        return {
            "GEMM_TYPE": "GEMM_PAIRS" if multiplies_pairs(kernel) else gemm_type,
            "K_PACK": self._k_pack,
            "FIRST_GEMM_TYPE": _HALF_GEMM_TYPES[self._half_type] if self._half_type else "GEMM_TYPE",
            "GEMM_TYPE_IF_SPLIT": "GEMM_U8S7" if self._excess_size else "GEMM_TYPE",
            "EXCESS_SIZE": self._excess_size,
            "B_BYTES": 2 if self._half_type else "sizeof(Element)",
            "K_PER_PREFETCH": 2,
            "A_IN_PLACE": int(self._lda != 0),
            "PACKED_LDA": self._packed_lda,
            "PACKED_A_SIZE(mc)": "((mc) * {} + {})".format(*self._packed_a_size),
            "MAX_OPERANDS": self._max_operands,
            "A_ZERO_POINT": int(kernel.a_zero is not None),
            "B_HAS_SUMS": int(self._is_all_packed),
            "B_ZERO_POINT": int(kernel.has_b_zeros),
        }

    def _pack_a(self, builder: KernelBuilder, frame: Frame) -> list[str]:
        kernel, k = self.kernel, extent_of(self.kernel.k)
        is_one_block = isinstance(k, int) and k <= blocking.LEAST_MAX_KC * self._k_pack
        ranges = (kernel.m, "m0", "m1"), ((kernel.k, "0", str(k)) if is_one_block else (kernel.k, "k0", "k1"))
        return pack_rows(builder, frame, kernel.a, self._operand_dtype(kernel.dtype), *ranges)

    def _adjust_args(self, builder: KernelBuilder, frame: Frame) -> list[str]:
        return []

    def _helpers(self) -> list[str]:
        """C for the functors to use."""
        return [header("gemm/excess.h")] if self._excess_size else []

    def write(
        self,
        builder: KernelBuilder,
        first_lines: Sequence[str] = (),
        gemv_rows: int = 0,
        checks_finite: bool = False,
    ) -> KernelFunction:
        kernel = self.kernel
        frame = self.frame.at(Variable("batch", extent_of(kernel.batch)).expr, kernel.batch)
        constants = self._constants() | {"GEMV_M": gemv_rows, "CHECKS_FINITE": int(checks_finite)}
        functors = [
            *(f"#define {name} {value}" for name, value in constants.items()),
            *self._helpers(),
            *self.epilogue_functor(builder, frame),
            *functor(
                "void",
                "pack_a",
                "Index batch, Index m0, Index m1, Index k0, Index k1, Element* packed, Element* staging",
                self._pack_a(builder, frame) if self._lda == 0 else [],
            ),
            *functor(
                "void",
                "adjust_args",
                f"{_PANEL_PARAMETERS}, MicrokernelArgs* args, Element* scratch",
                self._adjust_args(builder, frame),
            ),
            *functor(
                "const Element*",
                "locate_a",
                "Index batch, Index row, Index* lda",
                self._locate_a(builder, frame),
            ),
            *braced(
                "static inline int operand_count(Index panel)",
                self._by_part(
                    builder, lambda _, part: [f"return {len(part.b_operands)};"], with_columns=False
                ),
            ),
            "",
            *(self._gemv_functor if gemv_rows else self._b_panel_functor)(builder, frame),
        ]
        sizes = map(builder.extent, (extent_of(kernel.m), self._starts[-1], extent_of(kernel.k)))
        blocks = map(builder.setting, ("mc", "nc_panels", "kc"))
        verdict = f"{self._verdict(builder)} = " if checks_finite else ""
        body = [*first_lines, f"{verdict}run_gemm(call, task, {', '.join([*sizes, *blocks])});"]
        return builder.finish(kernel.kind, body, functors, "gemm/gemm")

    def _b_panel_functor(self, builder: KernelBuilder, frame: Frame) -> list[str]:
        lines = self._by_operand(builder, lambda part, b: self._b_panel(builder, frame, part, b))
        return functor(
            "const Element*", "b_panel", f"{_PANEL_PARAMETERS}, Element* packed, Element* staging", lines
        )

    def _gemv_functor(self, builder: KernelBuilder, frame: Frame) -> list[str]:
        k_axes = self.kernel.k
        lines = self._by_operand(
            builder, lambda part, b: gemv_body(builder, frame, k_axes, part.n, b, self.tile.nr)
        )
        return functor(
            "void", "gemv", f"{_PANEL_PARAMETERS}, const MicrokernelArgs* args, Index height", lines
        )

    def _by_operand(
        self, builder: KernelBuilder, lines_for: Callable[[GemmPart, Scalar], list[str]]
    ) -> list[str]:
        def by_operand(_: int, part: GemmPart) -> list[str]:
            lines = []
            for operand, b in enumerate(part.b_operands):
                body = lines_for(part, b)
                lines += (
                    body
                    if operand + 1 == len(part.b_operands)
                    else braced(f"if (operand == {operand})", body)
                )
            return lines or ["__builtin_unreachable();"]

        return self._by_part(builder, by_operand)

    def epilogue_functor(self, builder: KernelBuilder, frame: Frame) -> list[str]:
        """Preceded by the typedefs of its parameters."""
        parameters = (
            "Index batch, Index panel, Index m0, Index height, const Element* acc, EpilogueArgs extra"
        )
        lines = self._by_part(builder, lambda number, _: self._epilogue(builder, frame, number))
        element = printer.lane_type(self._acc_dtype)
        return [
            f"typedef {element} Element;",
            _EPILOGUE_ARGS,
            "",
            *functor("void", "epilogue", parameters, lines),
        ]

    def _by_part(
        self,
        builder: KernelBuilder,
        lines_for: Callable[[int, GemmPart], list[str]],
        with_columns: bool = True,
    ) -> list[str]:
        """Dispatches on `panel` to a part's lines, which must return. Its columns are [n0, n1)."""
        lines = []
        for number, part in enumerate(self.kernel.parts):
            body = lines_for(number, part)
            if with_columns:
                start, columns = self._starts[number], builder.extent(extent_of(part.n))
                n1 = f"index_min(n0 + NR, {columns})" if extent_of(part.n) % self.tile.nr else "n0 + NR"
                body.insert(0, f"const Index n0 = (panel - {start}) * NR, n1 = {n1};")
            is_last = part is self.kernel.parts[-1]
            lines += body if is_last else braced(f"if (panel < {self._starts[number + 1]})", body)
        return lines

    def _b_panel(self, builder: KernelBuilder, frame: Frame, part: GemmPart, b: Scalar) -> list[str]:
        kernel = self.kernel
        if not isinstance(b, Read) or not self._is_packed(b):
            ranges = (kernel.k, "k0", "k1"), (part.n, "n0", "n1")
            packing = pack_panel(builder, frame, b, self._operand_dtype(kernel.b_dtype), *ranges)
            return ["if (!packed) return 0;", *packing, "return packed;"]
        return self._packed_panel(builder, frame, part, b, self._k_pack)

    def _packed_panel(
        self, builder: KernelBuilder, frame: Frame, part: GemmPart, b: Read, k_pack: int
    ) -> list[str]:
        nr = self.tile.nr
        part_panel = Variable("part_panel", (extent_of(part.n) + nr - 1) // nr)
        emitter = ExprEmitter(builder, frame.at(part_panel.expr * nr, part.n).at(0, self.kernel.k))
        found = (
            f"return (const Element*)((const char*)({emitter.address(b)}) + k0 / {k_pack} * NR * B_BYTES);"
        )
        return ["const Index part_panel = n0 / NR;", *emitter.lines(), found]

    def _epilogue(self, builder: KernelBuilder, frame: Frame, number: int) -> list[str]:
        kernel, part, stores = self.kernel, self.kernel.parts[number], self.kernel.stores_of(number)
        row = Variable("row", extent_of(kernel.m))
        accesses = self.accesses(filter(None, (*part.scales, *part.zeros)), kernel.stores_of(number))
        simd = VectorLoop(builder, frame.at(row.expr, kernel.m), part.n, accesses, "column", "n0", "n1")
        # Beside products in float32, the gain is too small to measure.
        is_staged = len(simd.loops) == 1 and self.kernel.dtype in BYTES
        stages = early_stages([x.value for x in stores], part.results) if is_staged else []
        lines, kept = list[str](), dict[Scalar, str]()

        def next_loop() -> ExprEmitter:
            emitter = simd.emitter([Loop(row, "for (Index row = m0; row < m0 + height; ++row)")])
            self._compute_results(builder, emitter, simd, part)
            for x, place in kept.items():
                emitter.compute(x, place)
            return emitter

        for stage in stages:
            emitter = next_loop()
            for x in stage:
                lines.append(f"vf32 kept{len(kept)}[MR][NR / LANES];")
                kept[x] = f"kept{len(kept)}[row - m0][quotient(column - n0, LANES)]"
                emitter.add(f"{kept[x]} = {emitter.value(x)};")
            lines += braced("", emitter.lines())
        emitter = next_loop()
        for store in stores:
            emitter.store(store)
        self._prefetch_next_tile(builder, emitter, accesses, row)
        return [*lines, *emitter.lines(), "return;"]

    def _compute_results(
        self, builder: KernelBuilder, emitter: ExprEmitter, simd: VectorLoop, part: GemmPart
    ) -> None:
        kernel = self.kernel
        element = printer.lane_type(self._acc_dtype)
        for operand, (result, zero, scale) in enumerate(
            itertools.zip_longest(part.results, part.zeros, part.scales)
        ):
            offset = f"{operand} * extra.operand_stride + ({simd.position} - n0)"
            value = f"load_{element}(acc + (row - m0) * NR + {offset}, {simd.count})"
            centered = "extra.a_sums[row - m0]"
            if kernel.a_zero is not None:
                a_zero = emitter.value(kernel.a_zero)
                value += f" - {a_zero} * load_i32(extra.b_sums + {offset}, {simd.count})"
                centered = f"({centered} - (i32){builder.extent(extent_of(kernel.k))} * {a_zero})"
            if zero is not None:
                value += f" - {emitter.value(zero)} * {centered}"
            value = printer.converted(f"({value})", self._acc_dtype, result.dtype)
            emitter.compute(result, value if scale is None else f"{value} * {emitter.value(scale)}")

    def _prefetch_next_tile(
        self, builder: KernelBuilder, emitter: ExprEmitter, accesses: Sequence[Access], row: Variable
    ) -> None:
        """The hardware does not follow a panel down the rows, and a short K would wait for memory."""
        for x in accesses:
            if isinstance(x, Read | Store) and not lookups_in(*x.index):
                offset = emitter.offset(x.tensor, x.index)
                step = substitute(offset, {row: row.expr + 1}) - offset
                if emitter.lanes.step(offset) == 1 and step and not variables_of(step):
                    pointer = builder.output(x.tensor) if isinstance(x, Store) else builder.input(x.tensor)
                    ahead = emitter.index(offset + self.tile.mr * step)
                    emitter.add(f"__builtin_prefetch({pointer} + ({ahead}), 0, 2);")
