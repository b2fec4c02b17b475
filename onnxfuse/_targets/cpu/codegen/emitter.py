"""Emits scalar expressions as vector operations, with loop invariants hoisted."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from onnx_ir import DataType

from onnxfuse._codegen.expressions import Coordinates, ExprEmitterBase
from onnxfuse._codegen.text import braced
from onnxfuse._ir.dtypes import BYTES, limits
from onnxfuse._ir.scalar import (
    Apply,
    Constant,
    IndexValue,
    Predicate,
    Read,
    Scalar,
    constant,
    unrounded,
    walk,
)
from onnxfuse._lowering.kernel_ir.kernels import Axes, Store, unflatten_axes
from onnxfuse._symbolic.expression import (
    Atom,
    Dim,
    Lookup,
    Variable,
    atoms_of,
    divide_exactly,
    leaves_of,
    substitute,
)
from onnxfuse._targets.cpu.codegen import printer
from onnxfuse._targets.cpu.codegen.builder import KernelBuilder
from onnxfuse._targets.cpu.codegen.printer import lane_type, memory_type
from onnxfuse._targets.cpu.codegen.requantization import Requantization, requantization_of

_MAX_LANE_STEP = 2**24  # keeps lane * step within 32 bits


@dataclass(frozen=True)
class Frame:
    """The context of an expression: `coordinates` give the kernel's axes in terms of C loop variables.

    `materialized` maps each value that an earlier launch stored to the load that fetches it.
    """

    coordinates: Coordinates = field(default_factory=dict)
    materialized: Mapping[Scalar, Read] = field(default_factory=dict)

    def at(self, position: Dim, axes: Axes) -> "Frame":
        """This frame, with `axes` at the linear index `position`."""
        indices = unflatten_axes(position, axes)
        moved = {axis: substitute(x, indices) for axis, x in self.coordinates.items()}
        return replace(self, coordinates=moved | indices)


class Loop(NamedTuple):
    variable: Variable
    opening: str
    first_lines: Sequence[str] = ()


class VectorLanes(NamedTuple):
    """The first `active` lanes take consecutive values of `along`."""

    along: Variable
    active: str
    is_aligned: bool


def nested(loops: Sequence[Loop], lines: Sequence[str]) -> list[str]:
    for loop in reversed(loops):
        lines = braced(loop.opening, [*loop.first_lines, *lines])
    return list(lines)


class ExprEmitter(ExprEmitterBase):
    """Every value is a vector, even one that is uniform across the lanes."""

    _builder: KernelBuilder

    def __init__(
        self,
        builder: KernelBuilder,
        frame: Frame,
        vector: VectorLanes | None = None,
        loops: Sequence[Loop] = (),
    ) -> None:
        along, self.count, is_aligned = vector or (None, "1", True)
        super().__init__(builder, frame.coordinates, along, builder.arch.lanes if along else 1, is_aligned)
        self._loops, self._materialized = loops, frame.materialized
        self._sections: list[list[str]] = [[] for _ in range(len(loops) + 1)]
        self._levels: dict[Scalar | Atom, int] = {x.variable: level for level, x in enumerate(loops, 1)}
        self._lane_lines: list[str] = []
        self.assumed: set[Dim] = set()  # placed conditions that the surrounding code has checked

    def lines(self) -> list[str]:
        lines: list[str] = []
        for loop, section in zip(reversed(self._loops), reversed(self._sections), strict=False):
            lines = nested([loop], section + lines)
        return self._sections[0] + lines

    def add(self, statement: str) -> None:
        """Appends to the innermost loop."""
        self._sections[-1].append(statement)

    def compute(self, scalar: Scalar, text: str) -> None:
        """Defines `scalar` as `text`, in the innermost loop."""
        self._levels[scalar] = len(self._loops)
        self.bind(scalar, self._define(scalar, text))

    def value(self, root: Scalar) -> str:
        self._load_materialized(root)
        codes = walk([root], self._texts.__contains__)
        for code in (x for x in codes if x.dtype in BYTES and x not in self._texts):
            if found := requantization_of(code):
                self._texts[code] = self._requantized(code, found)
        return super().value(root)

    def _requantized(self, code: Scalar, found: Requantization) -> str:
        scale, (low, high) = printer.number(constant(found.scale, DataType.FLOAT)), limits(code.dtype)
        return self._define(code, f"quantize({super().value(found.x)}, {scale}, {found.zero}, {low}, {high})")

    def condition(self, conditions: Iterable[Dim], per_lane: bool = False) -> str:
        return super().condition((x for x in conditions if x not in self.assumed), per_lane)

    def varies(self, root: Scalar) -> bool:
        self._load_materialized(root)
        return super().varies(root)

    def store(self, store: Store) -> None:
        pointer, dtype = self._builder.output(store.tensor), self._builder.layouts[store.tensor].dtype
        value = self.value(unrounded(store.value, dtype))
        bits, offset = printer.encoded(value, dtype), self.offset(store.tensor, store.index)
        is_downcast = dtype == DataType.BFLOAT16 and store.tensor.dtype == DataType.FLOAT
        if self.lanes.step(offset) == 1 and is_downcast:
            self.add(f"store_bfloat16({pointer} + ({self.index(offset)}), {value}, {self.count});")
        elif self.lanes.step(offset) == 1:
            self.add(f"store_{memory_type(dtype)}({pointer} + ({self.index(offset)}), {bits}, {self.count});")
        else:
            self.for_each_lane(lambda: f"{pointer}[{self.index(offset, True)}] = {bits}[lane];")

    def for_each_lane(self, statement: Callable[[], str]) -> None:
        self._sections[-1] += self._lane_loop(statement)

    def _load_materialized(self, root: Scalar) -> None:
        for scalar in walk([root], self._texts.__contains__) if self._materialized else ():
            # A GEMM result that is stored unchanged is its own load.
            if (read := self._materialized.get(scalar, scalar)) is not scalar and scalar not in self._texts:
                self.bind(scalar, self.value(read), self.varies(read))
                self._levels[scalar] = self._level(read)

    def _level(self, scalar: Scalar) -> int:
        if scalar not in self._levels:
            self._levels[scalar] = max(
                [self._index_level(*map(self.placed, scalar.indices)), *map(self._level, scalar.arguments)]
            )
        return self._levels[scalar]

    def _index_level(self, *placed: Dim) -> int:
        levels = [0]
        for atom in leaves_of(*placed):
            if isinstance(atom, Lookup):
                self.value(atom.source)
                levels += [self._level(atom.source), self._index_level(*map(self.placed, atom.guard))]
            levels.append(self._levels.get(atom, 0))
        return max(levels)

    def bind(self, scalar: Scalar, text: str, varying: bool = True) -> None:
        """`text` is loop-invariant, unless it names another value of this emitter."""
        super().bind(scalar, text, varying)
        same = (
            level for x, level in self._levels.items() if isinstance(x, Scalar) and self._texts.get(x) == text
        )
        self._levels[scalar] = max(same, default=0)

    def _emit(self, scalar: Scalar) -> str:
        if isinstance(scalar, Constant):
            return printer.literal(scalar)
        varies = self.varies(scalar)
        match scalar:
            case Read():
                return self._read(scalar)
            case IndexValue(value=value):
                placed = self.placed(value)
                if (step := self.lanes.step(placed)) is None:
                    return self._scalarized(scalar, "i64", lambda: self.index(placed, True))
                steps = f" + CONVERT(i64, LANE_IDS) * {step}" if step else ""
                return self._define(scalar, f"splat_i64({self.index(placed)}){steps}")
            case Predicate(conditions=conditions):
                return self._predicate(scalar, conditions)
            case Apply(function="less" | "less_equal", operands=(IndexValue(value=a), IndexValue(value=b))):
                return self._predicate(scalar, [b - a - (scalar.function == "less")])
        assert isinstance(scalar, Apply)
        function, dtype = scalar.function, scalar.operands[-1].dtype
        operands = [self._texts[x] for x in scalar.operands]
        match scalar:
            case Apply(DataType.FLOAT, "mul" | "div", (_, Constant(value=1))):
                return self._define(scalar, operands[0])
            case Apply(DataType.INT8, "sub") if (field := _signed_nibble(scalar)) and not self.varies(
                field[1]
            ):
                byte, first = map(self._texts.__getitem__, field)
                return self._define(scalar, f"{byte} << (28 - (i32){first}[0]) >> 28")
            # These cannot overflow, so they need no wrap-around.
            case Apply(DataType.INT8, "cast") if _magnitude_bound(scalar) < 128:
                return self._define(scalar, operands[0])
            case Apply(DataType.INT8, "xor" | "sub") if _magnitude_bound(scalar) < 128:
                return self._define(scalar, (" ^ " if function == "xor" else " - ").join(operands))
            case Apply(function="cast"):
                return self._define(scalar, printer.converted(operands[0], dtype, scalar.dtype))
            case Apply(function="bit_field", operands=(_, first, Constant(value=count))):
                shift = f"CONVERT(i32, {operands[1]})" if self.varies(first) else f"(i32){operands[1]}[0]"
                return self._define(scalar, f"{operands[0]} >> {shift} & {2 ** int(count) - 1}")
            case Apply(DataType.FLOAT, "min" | "max", (_, Constant(value=bound))) if bound == bound:
                extreme = "max_f32" if function == "max" else "min_f32"
                return self._define(scalar, f"{extreme}({operands[1]}, {operands[0]})")
        if text := printer.vector_op(function, dtype, operands):
            return self._define(scalar, text)
        text = printer.scalar_op(function, dtype, [f"{x}[{'lane' if varies else 0}]" for x in operands])
        if varies:
            return self._scalarized(scalar, lane_type(dtype), lambda: text)
        return self._define(scalar, f"splat_{lane_type(dtype)}({text})")

    def _predicate(self, scalar: Scalar, conditions: Sequence[Dim]) -> str:
        placed = list(map(self.placed, conditions))
        if not self.varies(scalar):
            return self._define(scalar, f"splat_i32(-({self.condition(placed)}))")
        if mask := self._mask(placed):
            return self._define(scalar, mask)
        return self._scalarized(scalar, "i32", lambda: f"-({self.condition(placed, True)})")

    def _mask(self, placed: Sequence[Dim]) -> str | None:
        """Of the lanes in which each condition is >= 0, if all are affine across the lanes."""
        steps = list(map(self.lanes.step, placed))
        if any(step is None or abs(step) >= _MAX_LANE_STEP for step in steps):
            return None
        return " & ".join(
            f"nonnegative_mask({self.index(x)}, {y})" for x, y in zip(placed, steps, strict=True)
        )

    def _read(self, read: Read) -> str:
        pointer, dtype = self._builder.input(read.tensor), self._builder.layouts[read.tensor].dtype
        lanes = "i32" if printer.is_encoded(dtype) else lane_type(dtype)
        offset, guard = self.offset(read.tensor, read.index), list(map(self.placed, read.guard))
        step = self.lanes.step(offset)

        def guarded(text: str, zero: str, per_lane: bool = False) -> str:
            test = self.condition(guard, per_lane)
            return text if test == "true" else f"({test} ? {text} : {zero})"

        is_vector = step == 1 or (step == 2 and dtype == DataType.FLOAT)

        def vector_load() -> str:
            name = memory_type(dtype) if step == 1 else "stride2"
            return f"load_{name}({pointer} + ({self.index(offset)}), {self.count})"

        def element() -> str:
            return guarded(f"{pointer}[{self.index(offset, True)}]", "0", True)

        if not self.varies(read):
            bits = f"splat_{lanes}({guarded(f'{pointer}[{self.index(offset)}]', '0')})"
        elif is_vector and all(map(self.lanes.agree_on_sign, guard)):
            bits = guarded(vector_load(), f"(v{lanes}){{0}}")
        elif step == 1 and dtype == DataType.FLOAT and (mask := self._mask(guard)):
            active = "" if self.count == "LANES" else f" & (LANE_IDS < {self.count})"
            bits = f"load_where({pointer} + ({self.index(offset)}), {mask}{active})"
        elif is_vector and None not in (steps := list(map(self.lanes.step, guard))):
            # The guard is affine, so if it holds in the first and last lanes it holds in all.
            last = [x + (self.width - 1) * (slope or 0) for x, slope in zip(guard, steps, strict=True)]
            bits = self._scalarized(read, lanes, element, (self.bounds_checks(guard + last), vector_load()))
        else:
            gather = self._gather(pointer, offset) if dtype == DataType.FLOAT and not guard else None
            bits = self._scalarized(read, lanes, element, gather)
        return self._define(read, printer.decoded(bits, dtype))

    def _gather(self, pointer: str, offset: Dim) -> tuple[str, str] | None:
        """A fast path for a load whose lanes differ only by one 32-bit lookup."""
        match [x for x in set(atoms_of(offset)) if not self.lanes.is_uniform(x.expr)]:
            case [Lookup() as lookup] if lookup.source.dtype == DataType.INT32:
                start = substitute(offset, {lookup: 0})
                if (stride := divide_exactly(offset - start, lookup.expr)) and self.lanes.is_uniform(stride):
                    indices, bounds = self.value(lookup.source), f"{self.index(lookup.extent)}, {self.count}"
                    arguments = (
                        f"{pointer} + ({self.index(start)}), {indices}, {self.index(stride)}, {bounds}"
                    )
                    return f"are_within({indices}, {bounds})", f"gather_f32({arguments})"
        return None

    def _scalarized(
        self, scalar: Scalar, lanes: str, element: Callable[[], str], fast_path: tuple[str, str] | None = None
    ) -> str:
        """Computes `scalar` lane by lane. `fast_path` is a condition, and the whole vector if it holds."""
        name = f"v{next(self._builder.numbers)}"
        lines = self._lane_loop(lambda: f"{name}[lane] = {element()};")
        if fast_path:
            lines = [f"if ({fast_path[0]}) {name} = {fast_path[1]};", f"else {lines[0]}", *lines[1:]]
        self._sections[self._level(scalar)] += [f"v{lanes} {name} = {{0}};", *lines]
        return name

    def _lane_loop(self, statement: Callable[[], str]) -> list[str]:
        outer = self._lane_lines, {key: x for key, x in self._atoms.items() if key[1]}
        self._lane_lines, self._atoms = [], {key: x for key, x in self._atoms.items() if not key[1]}
        last = statement()
        lines = braced(f"EACH_LANE({self.count})", [*self._lane_lines, last])
        self._lane_lines = outer[0]
        self._atoms = {key: x for key, x in self._atoms.items() if not key[1]} | outer[1]
        return lines

    def _element(self, scalar: Scalar, per_lane: bool) -> str:
        return f"{self.value(scalar)}[{'lane' if per_lane else 0}]"

    def _define_index(self, atom: Atom, text: str, per_lane: bool) -> str:
        name = f"at{next(self._builder.numbers)}"
        level = self._index_level(atom.expr)
        (self._lane_lines if per_lane else self._sections[level]).append(f"const Index {name} = {text};")
        return name

    def _define(self, scalar: Scalar, text: str) -> str:
        name, level = f"v{next(self._builder.numbers)}", self._level(scalar)
        self._sections[level].append(f"const v{lane_type(scalar.dtype)} {name} = {text};")
        return name


def _signed_nibble(x: Scalar) -> tuple[Scalar, Scalar] | None:
    """The byte and the first bit, if `x` is the sign extension of four of its bits."""
    match x:
        case Apply(
            _, "sub", (Apply(_, "xor", (Apply(_, "cast", (bits,)), Constant(value=8))), Constant(value=8))
        ):
            match bits:
                case Apply(DataType.UINT8, "bit_field", (byte, first, Constant(value=4))):
                    return byte, first
    return None


def _magnitude_bound(x: Scalar) -> float:
    """A bound on the magnitude of a sub-byte value, or of a step of its sign extension."""
    match x:
        case Constant(value=value):
            return abs(int(value))
        case Apply(function="bit_field", operands=(_, _, Constant(value=count))):
            return 2 ** int(count)
        case Apply(function="cast", operands=(Apply(function="bit_field") as bits,)):
            return _magnitude_bound(bits)
        case Apply(function="xor" | "sub", operands=(a, Constant() as b)):
            return 2 * max(_magnitude_bound(a), _magnitude_bound(b))
    return math.inf
