"""Names a kernel's parameters."""

import itertools
from collections.abc import Mapping

from onnxfuse._codegen.generator import TensorLayout
from onnxfuse._ir.tensor import Tensor
from onnxfuse._plan_ir.launches import GlobalScratch
from onnxfuse._symbolic.expression import Atom, Symbol


class Parameters:
    """Parameters are named in order of first use, so that equal kernels get equal source."""

    def __init__(self, layouts: Mapping[Tensor, TensorLayout], multiples: Mapping[Atom, int]) -> None:
        self.layouts, self.multiples = layouts, multiples
        self.numbers = itertools.count()  # for the names of temporaries
        self._inputs: dict[Tensor, str] = {}
        self._outputs: dict[Tensor, str] = {}
        self._sizes: dict[Symbol, str] = {}

    def input(self, tensor: Tensor) -> str:
        return self._inputs.setdefault(tensor, f"in{len(self._inputs)}")

    def output(self, tensor: Tensor) -> str:
        return self._outputs.setdefault(tensor, f"out{len(self._outputs)}")

    def size(self, symbol: Symbol) -> str:
        return self._sizes.setdefault(symbol, f"size{len(self._sizes)}")

    def global_scratch(self, buffer: GlobalScratch) -> str:
        raise NotImplementedError
