"""The symbolic shapes of the values that a stage starts from, and matching real ones against them."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from onnxfuse._ops.tensor import Known, Source, Tensor
from onnxfuse._symbolic.assumptions import Assumptions
from onnxfuse._symbolic.expression import Atom, Dim, Symbol, evaluate, lone_atom

_MOST_FED_SIZES = 16  # the pads of a tensor of rank 8


@dataclass(frozen=True)
class Fact:
    """A tensor that exists. `elements` fetches its contents, and is None if there are none to show."""

    dtype: ir.DataType
    shape: tuple[int, ...]
    elements: Callable[[], Sequence[Any]] | None = None


Facts = Callable[[ir.Value], Fact | None]


class Signature:
    def __init__(self, assume: Assumptions) -> None:
        self._assume = assume
        self.tensors: dict[ir.Value, Tensor | None] = {}

    def add(
        self, value: ir.Value, fact: Fact | None, labels: Sequence[Hashable], decides_a_shape: bool
    ) -> Tensor | None:
        """`labels` has for each axis None if it is static, or a name that equal dimensions share."""
        tensor: Tensor | None = None
        if fact is not None:
            symbol = self._assume.symbol
            is_list = fact.dtype.is_integer() and len(fact.shape) <= 1 and sum(fact.shape) <= _MOST_FED_SIZES
            if decides_a_shape and is_list and fact.elements:
                sizes = (
                    symbol((value, "element", place), size) for place, size in enumerate(fact.elements())
                )
                tensor = Known(fact.dtype, fact.shape, tuple(sizes))
            else:
                axes = zip(labels, fact.shape, strict=True)
                tensor = Source(
                    fact.dtype,
                    tuple(size if label is None else symbol((label, size), size) for label, size in axes),
                )
        self.tensors[value] = tensor
        return tensor

    def bind(self, facts: Facts) -> dict[Atom, int] | None:
        """The value of each symbol, if the facts fit and every guard holds."""
        pairs: list[tuple[Dim, int]] = []
        for value, tensor in self.tensors.items():
            fact = facts(value)
            if fact is None or tensor is None:
                if fact is not tensor:
                    return None
                continue
            if fact.dtype != tensor.dtype or len(fact.shape) != tensor.rank:
                return None
            pairs += zip(tensor.shape, fact.shape, strict=True)
            if isinstance(tensor, Known):
                if fact.shape != tensor.shape or fact.elements is None:
                    return None
                pairs += zip(tensor.values, fact.elements(), strict=True)
        sizes: dict[Atom, int] = {
            atom: size for dim, size in pairs if isinstance(atom := lone_atom(dim), Symbol)
        }
        fits = min(sizes.values(), default=1) >= 1 and all(
            evaluate(dim, sizes) == size for dim, size in pairs
        )
        return sizes if fits and self._assume.hold_for(sizes) else None
