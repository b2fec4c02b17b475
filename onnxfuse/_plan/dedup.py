"""Kernels that differ only in their tensors, as a model's layers do, are scheduled and written once."""

from collections.abc import Hashable, Mapping
from typing import Any

from onnxfuse._codegen.launch import Choice, Generator, KernelCall, Sizes, TensorLayout
from onnxfuse._ir.scalar import Constant, Scalar, walk
from onnxfuse._ir.tensor import Tensor
from onnxfuse._lowering.kernel_ir.kernels import Kernel, extent_of
from onnxfuse._plan.tuning import Place, Tuning
from onnxfuse._symbolic.expression import evaluate


def likeness(kernel: Kernel, layouts: Mapping[Tensor, TensorLayout]) -> tuple[Hashable, list[Tensor]]:
    """All that a generator can learn about `kernel`, with its tensors as their places in the list."""
    scalars: dict[Scalar, int] = {}
    tensors: dict[Tensor, int] = {}
    described: list[Hashable] = []

    def parts_of(x: Any) -> Hashable:
        return type(x), *[describe(getattr(x, name)) for name in x.__dataclass_fields__]

    def describe(x: Any) -> Hashable:
        if isinstance(x, Scalar):
            for one in () if x in scalars else walk([x], scalars.__contains__):
                if one not in scalars:
                    described.append(
                        (one.dtype, one.value.tobytes()) if isinstance(one, Constant) else parts_of(one)
                    )
                    scalars[one] = len(scalars)
            return Scalar, scalars[x]
        if isinstance(x, Tensor):
            return Tensor, tensors.setdefault(x, len(tensors))
        if isinstance(x, tuple):
            return tuple(map(describe, x))
        return parts_of(x) if hasattr(x, "__dataclass_fields__") else x

    whole = describe((kernel, *kernel.inputs))  # an input may be read only in a store's index
    return (whole, *described, *((x.dtype, x.shape, layouts.get(x)) for x in tensors)), list(tensors)


class Twins:
    """One generator for all the steps that are alike. Its calls name the tensors of the first."""

    def __init__(
        self,
        kernel: Kernel,
        tensors: list[Tensor],
        generator: Generator,
        function: str | None,
        tuning: Tuning,
    ) -> None:
        self.kernel, self.tensors, self.generator, self.function = kernel, tensors, generator, function
        self._tuning = tuning if function in tuning.functions else None
        self._last: tuple[list[int], list[KernelCall]] | None = None

    def place(self, sizes: Sizes) -> Place:
        extents = tuple(evaluate(extent_of(axes), sizes) for axes in self.kernel.loops)
        return Place(self.function or "", self.kernel.kind, extents)

    def calls(self, sizes: Sizes) -> list[KernelCall]:
        """Most of a decoder's kernels ignore the one size that changes from step to step."""
        own = [sizes[symbol] for symbol in self.generator.symbols]
        if self._last is None or self._last[0] != own:
            self._last = own, self.generator.calls(sizes, self._tuned(sizes))
        return self._last[1]

    def _tuned(self, sizes: Sizes) -> Choice | None:
        if self._tuning is None:
            return None
        return self._tuning.choice(self.place(sizes), lambda: self.generator.candidates(sizes))
