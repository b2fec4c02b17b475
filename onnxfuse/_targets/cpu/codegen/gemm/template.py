"""Fills the hooks of the product template. The panels of a kernel's parts are numbered one after another."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

from onnx_ir import DataType

from onnxfuse._codegen.launch import Choice, KernelCall, Sizes
from onnxfuse._codegen.text import braced
from onnxfuse._ir.dtypes import BYTES, byte_size
from onnxfuse._ir.scalar import Read, Scalar
from onnxfuse._lowering.kernel_ir.gemm import GemmKernel, GemmPart
from onnxfuse._lowering.kernel_ir.kernels import extent_of
from onnxfuse._symbolic.expression import Dim, Variable, divide_exactly, evaluate, substitute, variables_of
from onnxfuse._targets.cpu.arch import PITCH, CpuArch, Tile
from onnxfuse._targets.cpu.codegen import printer
from onnxfuse._targets.cpu.codegen.builder import Function, KernelBuilder, hook
from onnxfuse._targets.cpu.codegen.emitter import ExprEmitter, Frame, Loop
from onnxfuse._targets.cpu.codegen.gemm import blocking
from onnxfuse._targets.cpu.codegen.gemm.blocking import Blocks, Problem
from onnxfuse._targets.cpu.codegen.gemm.gemv import multiply_in_registers, thin_rows
from onnxfuse._targets.cpu.codegen.gemm.operands import fill_panel, fill_rows
from onnxfuse._targets.cpu.codegen.sweep import Sweep
from onnxfuse._targets.cpu.codegen.template import Template, ceil_div

_ARITHMETICS = {"f32": "FLOATS", "f64": "DOUBLES", "i64": "LONGS", "u64": "LONGS"}
_SOME_TERMS = "Index batch, Index panel, int turn, Index first, Index end"
_TOTALS = "typedef struct { Index turn; const Element *of_rows, *of_columns; } Totals;"


def tile_of(kernel: GemmKernel, arch: CpuArch) -> Tile:
    return arch.tile_for([extent_of(part.n) for part in kernel.parts])


class GemmTemplate(Template[GemmKernel]):
    """If the operands are bytes, the left ones are unsigned and the right ones signed."""

    def calls(self, sizes: Sizes, choice: Choice | None = None) -> list[KernelCall]:
        is_computed = not any(self._is_packed(x) for part in self.kernel.parts for x in part.b_operands)
        thin = thin_rows(self.kernel, evaluate(extent_of(self.kernel.m), sizes)) if is_computed else 0
        function = self.function(thin, lambda builder: self.write(builder, thin=thin))
        return [self.call_of(function, sizes, self.workspaces(sizes))]

    def call_of(
        self, function: Function, sizes: Sizes, workspaces: Mapping[str, int], **settings: int
    ) -> KernelCall:
        kernel, panel = self.kernel, self.tile.panel
        batch, rows, depth = (evaluate(extent_of(x), sizes) for x in (kernel.batch, kernel.m, kernel.k))
        problem = Problem(
            batch,
            rows,
            evaluate(self._starts[-1], sizes),
            self._most_turns,
            ceil_div(depth, self._terms_per_element),
            byte_size(self._acc_dtype),
            all(self._is_packed(x) for part in kernel.parts for x in part.b_operands),
            self._left_pitch != 0,
        )
        blocks = blocking.choose(problem, self.arch, self.tile)
        terms = blocks.elements * self._terms_per_element
        return function.call(
            sizes,
            f"blocks of {blocks.rows} x {blocks.panels * panel} x {terms}",
            blocks.tasks,
            self._scratch_elements(problem, blocks) * problem.element_bytes,
            workspaces,
            block_rows=blocks.rows,
            block_panels=blocks.panels,
            block_terms=terms,
            **settings,
        )

    @cached_property
    def tile(self) -> Tile:
        return tile_of(self.kernel, self.arch)

    def _scratch_elements(self, problem: Problem, blocks: Blocks) -> int:
        """As product.h lays it out."""
        panel, turns = self.tile.panel, problem.turns
        is_whole = problem.elements <= blocks.elements
        lines = self.tile.rows + 1 if is_whole else (blocks.rows + 1) * blocks.panels
        return (
            (blocks.rows + self.arch.lanes + (1 + turns) * panel) * PITCH
            + blocks.rows
            + (1 + turns * lines) * panel
        )

    @cached_property
    def _starts(self) -> list[Dim]:
        """The first panel of each part, and the end of the last."""
        panel = self.tile.panel
        counts = ((extent_of(part.n) + panel - 1) // panel for part in self.kernel.parts)
        return list(itertools.accumulate(counts, initial=0))

    @property
    def _most_turns(self) -> int:
        return max(max(len(part.b_operands) for part in self.kernel.parts), 1)

    @property
    def _terms_per_element(self) -> int:
        return 4 if self.kernel.dtype in BYTES else 1

    @property
    def _acc_dtype(self) -> DataType:
        return self.kernel.acc_dtype if byte_size(self.kernel.acc_dtype) >= 4 else DataType.INT32

    def _multiplied_as(self, dtype: DataType) -> DataType:
        return dtype if dtype in BYTES else self._acc_dtype

    def _is_packed(self, right: Scalar) -> bool:
        if not isinstance(right, Read) or right.guard:
            return False
        layout = self.layouts[right.tensor]
        return layout.packed and layout.dtype == self._multiplied_as(self.kernel.b_dtype)

    @cached_property
    def _left_pitch(self) -> Dim:
        """In elements, between rows of a left operand that is a matrix in memory. Otherwise 0."""
        kernel, left, per_element = self.kernel, self.kernel.a, self._terms_per_element
        if not isinstance(left, Read) or left.guard or left.lookups:
            return 0
        row, term = Variable("row", extent_of(kernel.m)), Variable("term", extent_of(kernel.k))
        probe = ExprEmitter(self.builder(), self.frame.at(row.expr, kernel.m).at(term.expr, kernel.k))
        offset = probe.offset(left.tensor, left.index)
        start = substitute(offset, {row: 0, term: 0})
        pitch = divide_exactly(offset - start - term.expr, row.expr) if kernel.m else term.extent
        is_matrix = (
            pitch is not None and not variables_of(pitch) and (kernel.m or offset == start + term.expr)
        )
        is_as_multiplied = self.layouts[left.tensor].dtype == self._multiplied_as(kernel.dtype)
        if not (is_matrix and is_as_multiplied) or any(
            x % per_element for x in (start, pitch or 0, term.extent)
        ):
            return 0
        return (pitch or 0) // per_element

    def _find_left(self, builder: KernelBuilder, frame: Frame) -> list[str]:
        kernel, left = self.kernel, self.kernel.a
        if not isinstance(left, Read) or self._left_pitch == 0:
            return ["return 0;"]
        emitter = ExprEmitter(
            builder, frame.at(Variable("row", extent_of(kernel.m)).expr, kernel.m).at(0, kernel.k)
        )
        start = emitter.address(left)
        return [
            *emitter.lines(),
            f"*pitch = {builder.extent(self._left_pitch)};",
            f"return (const Element*)({start});",
        ]

    def write(self, builder: KernelBuilder, first_lines: Sequence[str] = (), thin: int = 0) -> Function:
        kernel, element = self.kernel, printer.lane_type(self._acc_dtype)
        frame = self.frame.at(Variable("batch", extent_of(kernel.batch)).expr, kernel.batch)
        arithmetic = _ARITHMETICS.get(element, "WORDS")
        if kernel.dtype in BYTES:
            rights = [x for part in kernel.parts for x in part.b_operands]
            is_small = all(isinstance(x, Read) and self.layouts[x.tensor].reduce_range for x in rights)
            arithmetic = "SEVEN_BITS" if is_small else "BYTES"
        constants = {
            "ARITHMETIC": arithmetic,
            "TERMS_PER_ELEMENT": self._terms_per_element,
            "IS_IN_PLACE": int(self._left_pitch != 0),
            "THIN": thin,
            "MOST_TURNS": self._most_turns,
            "LEFT_ZERO": int(kernel.a_zero is not None),
            "RIGHT_ZERO": int(kernel.has_b_zeros),
        }
        row = Variable("row", extent_of(kernel.m))
        terms, left_dtype = (kernel.k, "first", "end"), self._multiplied_as(kernel.dtype)
        hooks = [
            *(f"#define {name} {value}" for name, value in constants.items()),
            *self.epilogue_hook(builder, frame),
            *hook(
                "void",
                "fill_left",
                "Index batch, Index top, Index bottom, Index first, Index end, Element* room, Element* spare",
                fill_rows(builder, frame, kernel.a, left_dtype, (kernel.m, "top", "bottom"), terms)
                if self._left_pitch == 0
                else [],
            ),
            *hook(
                "const Element*",
                "find_left",
                "Index batch, Index row, Index* pitch",
                self._find_left(builder, frame),
            ),
            *braced(
                "static inline int turns_of(Index panel)",
                self._by_part(builder, lambda _, part: [f"return {len(part.b_operands)};"], locates=False),
            ),
            "",
            *(self._thin_hook if thin else self._panel_hook)(builder, frame),
        ]
        sizes = map(builder.extent, (row.extent, self._starts[-1], extent_of(kernel.k)))
        blocks = map(builder.setting, ("block_rows", "block_panels", "block_terms"))
        body = [*first_lines, f"run_product(call, task, {', '.join([*sizes, *blocks])});"]
        return builder.finish(kernel.kind, body, hooks, "gemm/gemm")

    def _panel_hook(self, builder: KernelBuilder, frame: Frame) -> list[str]:
        lines = self._by_right(builder, lambda part, right: self._right_panel(builder, frame, part, right))
        return hook("const Element*", "right_panel", f"{_SOME_TERMS}, Element* room, Element* spare", lines)

    def _thin_hook(self, builder: KernelBuilder, frame: Frame) -> list[str]:
        depth = self.kernel.k
        lines = self._by_right(
            builder, lambda part, right: multiply_in_registers(builder, frame, depth, part.n, right)
        )
        return hook("void", "multiply_thin", f"{_SOME_TERMS}, const Tile* tile, Index height", lines)

    def _by_right(
        self, builder: KernelBuilder, lines_for: Callable[[GemmPart, Scalar], list[str]]
    ) -> list[str]:
        def by_turn(_: int, part: GemmPart) -> list[str]:
            lines = []
            for turn, right in enumerate(part.b_operands):
                body = lines_for(part, right)
                lines += body if turn + 1 == len(part.b_operands) else braced(f"if (turn == {turn})", body)
            return lines or ["__builtin_unreachable();"]

        return self._by_part(builder, by_turn)

    def epilogue_hook(self, builder: KernelBuilder, frame: Frame) -> list[str]:
        """With the types that it takes."""
        parameters = "Index batch, Index panel, Index top, Index height, const Element* sums, Totals totals"
        lines = self._by_part(builder, lambda number, _: self._epilogue(builder, frame, number))
        element = printer.lane_type(self._acc_dtype)
        return [f"typedef {element} Element;", _TOTALS, "", *hook("void", "epilogue", parameters, lines)]

    def _by_part(
        self, builder: KernelBuilder, lines_for: Callable[[int, GemmPart], list[str]], locates: bool = True
    ) -> list[str]:
        """Branches on the panel to a part's lines, which must return. Its columns are `left` to `right`."""
        lines = []
        for number, part in enumerate(self.kernel.parts):
            body = lines_for(number, part)
            if locates:
                start, columns = self._starts[number], builder.extent(extent_of(part.n))
                end = f"at_most(left + PANEL, {columns})"
                body.insert(0, f"const Index left = (panel - {start}) * PANEL, right = {end};")
            is_last = part is self.kernel.parts[-1]
            lines += body if is_last else braced(f"if (panel < {self._starts[number + 1]})", body)
        return lines

    def _right_panel(self, builder: KernelBuilder, frame: Frame, part: GemmPart, right: Scalar) -> list[str]:
        kernel, panel = self.kernel, self.tile.panel
        if not isinstance(right, Read) or not self._is_packed(right):
            ranges = (kernel.k, "first", "end"), (part.n, "left", "right")
            filling = fill_panel(builder, frame, right, self._multiplied_as(kernel.b_dtype), *ranges)
            return ["if (!room) return 0;", *filling, "return room;"]
        own = Variable("own", (extent_of(part.n) + panel - 1) // panel)
        emitter = ExprEmitter(builder, frame.at(own.expr * panel, part.n).at(0, kernel.k))
        found = f"return (const Element*)({emitter.address(right)}) + first / TERMS_PER_ELEMENT * PANEL;"
        return ["const Index own = left / PANEL;", *emitter.lines(), found]

    def _epilogue(self, builder: KernelBuilder, frame: Frame, number: int) -> list[str]:
        kernel, part, stores = self.kernel, self.kernel.parts[number], self.kernel.stores_of(number)
        row = Variable("row", extent_of(kernel.m))
        accesses = self.accesses(filter(None, (*part.scales, *part.zeros)), kernel.stores_of(number))
        sweep = Sweep(builder, frame.at(row.expr, kernel.m), part.n, accesses, "column", "left", "right")
        emitter = sweep.emitter([Loop(row, "for (Index row = top; row < top + height; ++row)")])
        element = printer.lane_type(self._acc_dtype)
        for turn, (result, zero, scale) in enumerate(
            itertools.zip_longest(part.results, part.zeros, part.scales)
        ):
            place = f"{turn} * totals.turn + ({sweep.position} - left)"
            total = f"load_{element}(sums + (row - top) * PANEL + {place}, {sweep.count})"
            centered = "totals.of_rows[row - top]"
            if kernel.a_zero is not None:
                left_zero = emitter.value(kernel.a_zero)
                total += f" - {left_zero} * load_i32(totals.of_columns + {place}, {sweep.count})"
                centered = f"({centered} - (i32){builder.extent(extent_of(kernel.k))} * {left_zero})"
            if zero is not None:
                total += f" - {emitter.value(zero)} * {centered}"
            total = printer.converted(f"({total})", self._acc_dtype, result.dtype)
            emitter.compute(result, total if scale is None else f"{total} * {emitter.value(scale)}")
        for store in stores:
            emitter.store(store)
        return [*emitter.lines(), "return;"]
