"""Seeded inputs for a model that comes with none.

A file does not say which sizes and values its model accepts, so this offers guesses, the most
telling first, and the caller keeps those that the reference can run.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from onnxfuse._graph.copying import copy_model
from onnxfuse._graph.passes.simplify import normalize
from onnxfuse._graph.tracing.example_shapes import Shapes
from onnxfuse._report.render.wording import shape_text
from onnxfuse._support.errors import InputError
from onnxfuse._support.locks import cached_property
from onnxfuse._verify.data.input_roles import Kind, Role, input_roles
from onnxfuse._verify.data.input_sizes import Dimensions, Sizes
from onnxfuse._verify.dataflow import Dataflow

Feeds = dict[str, np.ndarray]

FAR_COORDINATE = 1000  # a diffusion model's last timestep, and about an image's width
_MASK_FILL = -10000
_MOST_SWITCHINGS = 16


class _Recipe(NamedTuple):
    words: str
    draw: Callable[[np.random.Generator], Any]


class Inputs:
    """The required inputs of a model. `shapes` fixes some of them, and their named dimensions."""

    def __init__(self, model: ir.Model, shapes: Shapes) -> None:
        self.model = copy_model(model)
        with contextlib.suppress(InputError):  # a function that stays only hides what it does
            normalize(self.model)
        self.flow = Dataflow(self.model.graph)
        self.roles = input_roles(self.flow)
        self.types = {x.name: x.dtype for x in self.model.graph.inputs if x.dtype}
        first, second = (Dimensions(self.model, self.roles, shapes, by_order) for by_order in (True, False))
        self._readings = [first] + [second] * (first.declared != second.declared)
        self._sizes = self._distinct_sizes()

    def switchings(self) -> Iterator[dict[str, float]]:
        """Values for the inputs that decide what runs."""
        choices = {name: x.choices for name, x in self.roles.items() if x.choices}
        for values in itertools.islice(itertools.product(*choices.values()), _MOST_SWITCHINGS):
            yield dict(zip(choices, values, strict=True))

    def guesses(self, switches: Mapping[str, float]) -> Iterator["Guess"]:
        self._sizes, sizes = itertools.tee(self._sizes)
        for dimensions, chosen in sizes:
            # Positive values are for models that begin with a logarithm or a root.
            yield from (Guess(self, dimensions, chosen, switches, sign) for sign in (0, 1))

    def _distinct_sizes(self) -> Iterator[tuple[Dimensions, Sizes]]:
        tried = []
        for dimensions in self._readings:
            for sizes in dimensions.guesses():
                if (shapes := dimensions.shapes(sizes)) not in tried:
                    tried.append(shapes)
                    yield dimensions, sizes


@dataclass(frozen=True)
class Guess:
    inputs: Inputs
    dimensions: Dimensions
    sizes: Sizes
    switches: Mapping[str, float] = field(default_factory=dict)
    sign: int = 0  # of floats; 0 for both
    reach: float = 0  # how far positions and coordinates go, as a share of their limits; 0 for not far

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return self.dimensions.shapes(self.sizes)

    @property
    def length(self) -> int:
        """The length of the cache and the new tokens together."""
        return self.dimensions.past(self.sizes) + self.dimensions.new(self.sizes)

    def feeds(self, seed: int) -> Feeds:
        random, types = np.random.default_rng(seed), self.inputs.types
        return {
            name: np.broadcast_to(x.draw(random), self.shapes[name]).astype(types[name].numpy(), order="C")
            for name, x in self._recipes().items()
        }

    @property
    def contents(self) -> dict[str, str]:
        return {name: f"{shape_text(self.shapes[name])}, {x.words}" for name, x in self._recipes().items()}

    def _recipes(self) -> dict[str, _Recipe]:
        return {name: self._recipe(name, role) for name, role in self.inputs.roles.items()}

    def _recipe(self, name: str, role: Role) -> _Recipe:
        shape, past = self.shapes[name], self.dimensions.past(self.sizes)
        match role.kind:
            case Kind.SWITCH:
                return _just(self.switches[name])
            case Kind.TOTAL_LENGTH | Kind.LAST_POSITION:
                return _just(self.length - (role.kind == Kind.LAST_POSITION))
            case Kind.COUNTED_MASK:
                return _Recipe("a mask with no padding", lambda _: 1)
            case Kind.MASK | Kind.ADDED_MASK:
                return _padding_mask(shape, starts_left=past > 0, is_added=role.kind == Kind.ADDED_MASK)
            case Kind.LENGTHS:
                longest = self.dimensions.new(self.sizes)
                lengths = np.resize([longest, math.ceil(longest * 2 / 3), math.ceil(longest / 3)], shape)
                return _Recipe(f"lengths up to {longest:,}", lambda _: lengths)
            case Kind.INDICES:
                return _Recipe(
                    f"indices from 0 to {role.limit - 1:,}", lambda x: _indices(x, shape, role.limit)
                )
            case Kind.POSITIONS:
                return _positions(shape, past, role.limit, self.reach)
            case Kind.FACTORS:
                return _uniform(0.8, 1.2, shape)
            case Kind.ANGLES if self.reach:
                return _uniform(0, self.reach * FAR_COORDINATE, shape)
        return _plain(self.inputs.types[name], shape, self.sign)


def guess_inputs(model: ir.Model, shapes: Shapes) -> Iterator[Guess]:
    inputs = Inputs(model, shapes)
    return (guess for switches in inputs.switchings() for guess in inputs.guesses(switches))


def _just(value: float) -> _Recipe:
    return _Recipe(str(value).lower(), lambda _: value)


def _uniform(low: float, high: float, shape: tuple[int, ...]) -> _Recipe:
    return _Recipe(f"uniform from {low:,g} to {high:,g}", lambda random: random.uniform(low, high, shape))


def _plain(dtype: ir.DataType, shape: tuple[int, ...], sign: int) -> _Recipe:
    if dtype == ir.DataType.BOOL:
        return _Recipe("true or false", lambda random: random.integers(2, size=shape))
    if dtype.is_integer():
        # The latter are small and never zero: safe as a divisor, a length, a count or an exponent.
        low, high = (int(dtype.min), int(dtype.max)) if dtype.bitwidth == 8 else (1, 3)
        return _Recipe(f"integers from {low} to {high}", lambda random: random.integers(low, high + 1, shape))
    if sign:
        return _uniform(min(sign * 0.1, sign), max(sign * 0.1, sign), shape)
    return _Recipe("standard normal", lambda random: random.standard_normal(shape))


def _indices(random: np.random.Generator, shape: tuple[int, ...], rows: int) -> np.ndarray:
    indices = random.integers(rows, size=shape)
    if indices.size > 3:
        indices.flat[1:3] = rows - 1, 0
    return indices


def _positions(shape: tuple[int, ...], past: int, limit: int, reach: float) -> _Recipe:
    """Positions that continue from the cache. Far ones imitate a cache that has dropped old entries."""
    count = shape[-1] if shape else 1
    first = max(min(past, limit - count), int(reach * limit) - count, 0)
    positions = (first + np.arange(count).reshape(shape[-1:])) % limit
    last = positions.max(initial=first)
    return _Recipe(
        f"positions from {first:,} to {last:,}" if last > first else f"position {first:,}",
        lambda _: positions,
    )


def _padding_mask(shape: tuple[int, ...], starts_left: bool, is_added: bool) -> _Recipe:
    """Rows padded in turn on one side, on the other and not at all. None is all padding."""
    mask = np.ones((math.prod(shape[:-1]), shape[-1]), np.int32)
    sides = ["left", "right", "no"] if starts_left else ["right", "left", "no"]
    if padding := min(max(1, shape[-1] // 4), shape[-1] - 1):
        mask[sides.index("right") :: 3, -padding:] = 0
        mask[sides.index("left") :: 3, :padding] = 0
    *others, last = sides[: len(mask)] if padding and len(mask) else ["no"]
    words = f"a mask with {', '.join(others)}{' and ' * bool(others)}{last} padding"
    return _Recipe(words, lambda _: ((1 - mask) * _MASK_FILL if is_added else mask).reshape(shape))
