"""The symbolic shapes of the values that a stage starts from, and matching real ones against them."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from onnxfuse._ir.tensor import Placeholder, ShapeTensor, Tensor
from onnxfuse._symbolic.expression import Atom, Dim, Symbol, evaluate, lone_atom
from onnxfuse._symbolic.indexing import Shape
from onnxfuse._symbolic.shape_env import ShapeEnv


class TensorSpec(NamedTuple):
    """A tensor that exists. `elements` fetches its contents, and is None if there are none to show."""

    dtype: ir.DataType
    shape: tuple[int, ...]
    elements: Callable[[], Sequence[Any]] | None = None


TensorSpecs = Callable[[ir.Value], TensorSpec | None]


class Signature:
    def __init__(self, shape_env: ShapeEnv) -> None:
        self._shape_env = shape_env
        self.tensors: dict[ir.Value, Tensor | None] = {}
        self._shapes: dict[Shape, Shape] = {}

    def add(self, value: ir.Value, fact: TensorSpec | None, expected: Sequence[Hashable]) -> Tensor | None:
        """A tensor in memory. `expected` has for each axis its static size, a name, or None."""
        shape = self._sizes(value, fact.shape, expected) if fact else ()
        self.tensors[value] = Placeholder(fact.dtype, self._shapes.setdefault(shape, shape)) if fact else None
        return self.tensors[value]

    def add_list(self, value: ir.Value, fact: TensorSpec, expected: Sequence[Hashable]) -> Tensor:
        """A list of sizes that the host reads. `expected` is about its elements."""
        assert fact.elements
        self.tensors[value] = known = ShapeTensor(
            fact.dtype, fact.shape, self._sizes(value, fact.elements(), expected)
        )
        return known

    def _sizes(self, value: ir.Value, sizes: Sequence[int], expected: Sequence[Hashable]) -> tuple[Dim, ...]:
        """Those that are not as expected may change, and those of one name are likely to stay equal."""
        names = expected if len(expected) == len(sizes) else [None] * len(sizes)
        return tuple(
            size
            if name == size
            else self._shape_env.symbol(
                ((value, place) if isinstance(name, int | None) else name, size), size
            )
            for place, (name, size) in enumerate(zip(names, sizes, strict=True))
        )

    def bind(self, facts: TensorSpecs) -> dict[Atom, int] | None:
        """The value of each symbol, if the facts fit and every guard holds."""
        pairs: list[tuple[Dim, int]] = []
        # The tensors of a decoder's cache all have one shape, which is then matched once.
        matched: dict[int, tuple[int, ...]] = {}
        for value, tensor in self.tensors.items():
            fact = facts(value)
            if fact is None or tensor is None:
                if fact is not tensor:
                    return None
                continue
            if fact.dtype != tensor.dtype or len(fact.shape) != tensor.rank:
                return None
            if matched.get(id(tensor.shape)) != fact.shape:
                matched[id(tensor.shape)] = fact.shape
                pairs += zip(tensor.shape, fact.shape, strict=True)
            if isinstance(tensor, ShapeTensor):
                if fact.shape != tensor.shape or fact.elements is None:
                    return None
                pairs += zip(tensor.values, fact.elements(), strict=True)
        sizes: dict[Atom, int] = {
            atom: size for dim, size in pairs if isinstance(atom := lone_atom(dim), Symbol)
        }
        fits = min(sizes.values(), default=1) >= 1 and all(
            evaluate(dim, sizes) == size for dim, size in pairs
        )
        return sizes if fits and self._shape_env.hold_for(sizes) else None
