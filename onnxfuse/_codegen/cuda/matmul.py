"""Fills the hooks of the matmul template, for matrix products and convolutions alike."""

from dataclasses import astuple, dataclass
from functools import cached_property

from onnxfuse._codegen.cuda import matmul_schedule
from onnxfuse._codegen.cuda.block import Block, Coordinates, declare_sizes, spread
from onnxfuse._codegen.cuda.matmul_schedule import SLAB_BYTES, Problem, Tiling
from onnxfuse._codegen.cuda.operands import Hoisted, copy_piece, math_for, math_words
from onnxfuse._codegen.cuda.source import Function, SizeClass, Source, flag, hook
from onnxfuse._codegen.cuda.spelling import TYPES
from onnxfuse._codegen.cuda.template import VECTOR_BYTES, Template, ceil_div, power_of_two_above
from onnxfuse._codegen.launch import KernelCall, Shared, Sizes, Workspace
from onnxfuse._lowering.cost import instructions_per_point
from onnxfuse._lowering.kernels import Axes, ProductKernel, extent_of
from onnxfuse._ops.dtypes import byte_size, compute_type
from onnxfuse._ops.scalar import Read, Scalar
from onnxfuse._symbolic.expression import Dim, Variable, evaluate


@dataclass(frozen=True)
class _Access:
    """The direction that neighbouring lanes run in, and how many one access takes."""

    along_depth: bool
    width: int


@dataclass(frozen=True)
class _Accesses:
    left: _Access
    right: _Access
    downward: bool
    epilogue_width: int


class MatmulTemplate(Template[ProductKernel]):
    def calls(self, sizes: Sizes) -> list[KernelCall]:
        kernel, size_class = self.kernel, self.size_class(sizes)
        accesses = self.cached(size_class, lambda: self._accesses(size_class))
        math, sum_bytes = math_for(kernel.dtype, self.precision), byte_size(compute_type(kernel.dtype))
        batch, rows, columns, depth = (
            evaluate(extent_of(axes), sizes)
            for axes in (kernel.batch, kernel.rows, kernel.columns, kernel.depth)
        )
        copies = self._chunk // accesses.left.width, self._chunk // accesses.right.width
        plain = math != "Exact" and copies == (1, 1) and not size_class.wide
        for access, operand in ((accesses.left, kernel.left), (accesses.right, kernel.right)):
            plain &= isinstance(operand, Read) and not operand.guard and access.along_depth
        slabs = ceil_div(depth, self._slab)
        problem = Problem(
            batch, rows, columns, slabs, math, sum_bytes, copies, plain, self._epilogue_instructions
        )
        tiling, splits = matmul_schedule.choose(problem, self.target)
        if isinstance(extent_of(kernel.depth), int):
            # Stages that would never be filled only keep other blocks off the multiprocessor.
            tiling = tiling.for_slabs(problem.slabs)
        function = self.function(
            size_class, tiling, lambda source: self._write(source, tiling, accesses, math)
        )
        tiles = problem.tiles(tiling)
        partials = Workspace(tiles * splits * tiling.rows * tiling.columns * sum_bytes if splits > 1 else 0)
        words = f"{tiling.rows}x{tiling.columns}x{self._slab} tiles, {tiling.stages} stages, "
        words += math_words(math, kernel.dtype)
        return [
            KernelCall(
                function.code,
                words + (f", depth split {splits} ways" if splits > 1 else ""),
                (tiles, splits, 1),
                tiling.threads,
                tiling.shared_bytes(sum_bytes),
                function.arguments(sizes, {"partials": partials}),
                kernel.kind,
            )
        ]

    @property
    def _slab(self) -> int:
        return SLAB_BYTES // byte_size(self.kernel.dtype)

    @property
    def _chunk(self) -> int:
        return VECTOR_BYTES // byte_size(self.kernel.dtype)

    @cached_property
    def _epilogue_instructions(self) -> int:
        return 4 * len(self.kernel.stores) + instructions_per_point(self.kernel, self.kernel.work[-1])

    def _variables(self) -> dict[str, Variable]:
        kernel = self.kernel
        extents = {
            "batch": extent_of(kernel.batch),
            "row": extent_of(kernel.rows),
            "column": extent_of(kernel.columns),
            "slab": (extent_of(kernel.depth) + self._slab - 1) // self._slab,
            "term": self._slab,
        }
        return {name: Variable(name, extent) for name, extent in extents.items()}

    def _depth_position(self) -> Dim:
        names = self._variables()
        return names["slab"].expr * self._slab + names["term"].expr

    def _coordinates(self) -> Coordinates:
        kernel, names = self.kernel, self._variables()
        return (
            spread(names["batch"].expr, kernel.batch)
            | spread(names["row"].expr, kernel.rows)
            | spread(names["column"].expr, kernel.columns)
            | spread(self._depth_position(), kernel.depth)
        )

    def _is_packed(self, operand: Scalar) -> bool:
        return isinstance(operand, Read) and self.storage[operand.tensor].packed

    def _accesses(self, size_class: SizeClass) -> _Accesses:
        kernel = self.kernel
        downward = bool(kernel.rows) and self.runs_along(size_class, kernel.stores[0], kernel.rows[-1])
        extent = extent_of(kernel.rows if downward else kernel.columns)
        return _Accesses(
            self._operand_access(size_class, kernel.left, "row", kernel.rows),
            self._operand_access(size_class, kernel.right, "column", kernel.columns),
            downward,
            self.dividing_width(size_class, extent, min(self.widest(kernel.outputs), 8)),
        )

    def _operand_access(self, size_class: SizeClass, operand: Scalar, name: str, axes: Axes) -> _Access:
        if self._is_packed(operand):
            return _Access(True, self._chunk)
        if not isinstance(operand, Read) or not self.kernel.depth:
            return _Access(True, 1)
        names, width = self._variables(), self._chunk
        while width > 1:
            for along_depth, along, extent in ((True, "term", self.kernel.depth), (False, name, axes)):
                probe = self.probe(size_class, self._coordinates(), names[along], width)
                if probe.is_contiguous(operand) and probe.lanes.is_multiple(extent_of(extent)):
                    return _Access(along_depth, width)
            width //= 2
        # Element by element: along the depth only if that is where the neighbours are.
        return _Access(not axes or self.runs_along(size_class, operand, self.kernel.depth[-1]), 1)

    def _write(self, source: Source, tiling: Tiling, accesses: _Accesses, math: str) -> Function:
        kernel, names = self.kernel, self._variables()
        element, total = TYPES[kernel.dtype], TYPES[compute_type(kernel.dtype)]
        body = declare_sizes(source, {f"{name}s": names[name].extent for name in ("row", "column", "slab")})
        sides = (
            ("left", "row", kernel.left, accesses.left, tiling.rows),
            ("right", "column", kernel.right, accesses.right, tiling.columns),
        )
        for side, name, operand, access, extent in sides:
            packed = self._is_packed(operand)
            block = Block(
                source, self._coordinates(), names["term" if access.along_depth else name], access.width
            )
            limits = [] if packed else [extent_of(kernel.depth) - 1 - self._depth_position()]
            hoisted, locating = Hoisted(names["slab"]), Block(source, {})
            copy = copy_piece(source, block, operand, kernel.dtype, limits, hoisted)
            located = f"Pack<Index, {power_of_two_above(len(hoisted.parts))}>"
            parts = ", ".join(map(locating.index, hoisted.parts))
            layout = f"{flag(access.along_depth)}, {access.width}, {flag(packed)}"
            place = f"Index batch, Index {name}"
            body += [
                f"using {side.title()} = Tile<{element}, {extent}, {self._slab}, {layout}>;",
                *hook(
                    f"locate_{side}",
                    f"{place}, Index term",
                    [*locating.lines(), f"return {located}{{{parts}}};"],
                ),
                *hook(
                    f"copy_{side}", f"u32 to, const {located}& located, {place}, Index slab, Index term", copy
                ),
            ]

        width = accesses.epilogue_width
        # A short epilogue waits for memory, and a long one has work enough to hide that.
        together = max(min(1024 // (width * self._epilogue_instructions), 32 // width, 8), 1)
        together = 1 << together.bit_length() - 1
        block = Block(source, self._coordinates(), names["row" if accesses.downward else "column"], width)
        body += hook(
            "epilogue",
            f"Index batch, Index row, Index column, const Pack<{total}, {width}>& sums",
            self.epilogue(block, kernel.result, "sums"),
        )
        shape = ", ".join(map(str, astuple(tiling)))
        finish = f"{width}, {flag(accesses.downward)}, {together}"
        joining = f"{source.workspace('partials', total)}, {source.shared(Shared.COUNTERS)}"
        body += [
            f"Matmul<Math::{math}, Left, Right, {shape}, {finish}>::run(",
            f"    rows, columns, slabs, {joining},",
            "    locate_left, copy_left, locate_right, copy_right, epilogue);",
        ]
        return source.finish(kernel.kind, ["tiles", "matmul"], f"{tiling.threads}, 1", body)
