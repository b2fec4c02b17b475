"""The symbolic shapes of the values that a partition starts from."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from onnxfuse._graph.tracing.trace import Trace
from onnxfuse._ir.tensor import Placeholder, ShapeTensor, Tensor
from onnxfuse._symbolic.expression import Dim
from onnxfuse._symbolic.indexing import Shape
from onnxfuse._symbolic.shape_env import ShapeEnv


class TensorSpec(NamedTuple):
    """A tensor that exists. `elements` fetches its contents, and is None if there are none to show."""

    dtype: ir.DataType
    shape: tuple[int, ...]
    elements: Callable[[], Sequence[Any]] | None = None


TensorSpecs = Callable[[ir.Value], TensorSpec | None]


def example_spec(trace: Trace, value: ir.Value) -> TensorSpec | None:
    """`value` at the hints of an example trace."""
    tensor, hint = trace.find(value), trace.shape_env.hint
    if tensor is None:
        return None
    shape = tuple(map(hint, tensor.shape))
    if isinstance(tensor, ShapeTensor) and tensor.dtype.is_integer():
        return TensorSpec(tensor.dtype, shape, lambda: list(map(hint, tensor.values)))
    return TensorSpec(tensor.dtype, shape)


class Signature:
    def __init__(self, shape_env: ShapeEnv, has_negative_symbols: bool) -> None:
        self._shape_env, self._has_negative_symbols = shape_env, has_negative_symbols
        self.tensors: dict[ir.Value, Tensor | None] = {}
        self._shapes: dict[Shape, Shape] = {}

    def add(self, value: ir.Value, spec: TensorSpec | None, expected: Sequence[Hashable]) -> Tensor | None:
        """A tensor in memory. `expected` has for each axis its static size, a name, or None."""
        shape = self.symbolic_sizes(value, spec.shape, expected) if spec else ()
        self.tensors[value] = Placeholder(spec.dtype, self._shapes.setdefault(shape, shape)) if spec else None
        return self.tensors[value]

    def add_list(self, value: ir.Value, spec: TensorSpec, expected: Sequence[Hashable]) -> ShapeTensor:
        """A list of sizes that the host reads. `expected` is about its elements."""
        assert spec.elements
        self.tensors[value] = known = ShapeTensor(
            spec.dtype, spec.shape, self.symbolic_sizes(value, spec.elements(), expected)
        )
        return known

    def add_count(self, value: ir.Value, spec: TensorSpec | None) -> Dim | None:
        """One size that an earlier partition may have found."""
        if spec is None:
            self.add(value, None, ())
            return None
        return self.add_list(value, spec, ()).values[0]

    def symbolic_sizes(
        self, value: ir.Value, sizes: Sequence[int], expected: Sequence[Hashable]
    ) -> tuple[Dim, ...]:
        """A size that is not the expected constant gets a symbol, which equal sizes of one name share."""
        names = expected if len(expected) == len(sizes) else [None] * len(sizes)
        return tuple(
            size
            if name == size
            else self._symbol(((value, place) if isinstance(name, int | None) else name, size), size)
            for place, (name, size) in enumerate(zip(names, sizes, strict=True))
        )

    def _symbol(self, label: Hashable, size: int) -> Dim:
        """A bound that counts from the end varies as any other does. -1 and "no bound" are only markers."""
        sign = -1 if self._has_negative_symbols and -(2**31) + 1 < size < -1 else 1
        return self._shape_env.symbol(label, size * sign) * sign
