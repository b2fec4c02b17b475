"""Kernel deduplication: steps that differ only in their tensors, as a model's layers do, share a dispatch."""

from collections.abc import Hashable, Mapping
from typing import Any

import onnx_ir as ir

from onnxfuse._codegen.generator import TensorLayout
from onnxfuse._codegen.prepack import data_of
from onnxfuse._codegen.transfer import TransferGenerator
from onnxfuse._ir.scalar import Constant, Scalar, walk
from onnxfuse._ir.tensor import Tensor
from onnxfuse._lowering.kernel_ir.kernels import Kernel
from onnxfuse._lowering.kernel_ir.transfer import TransferKernel
from onnxfuse._plan.kernel_graph import KernelGraph
from onnxfuse._plan.options import CompileOptions
from onnxfuse._plan.specializer import Specializer
from onnxfuse._symbolic.expression import Atom, Division, Expr, Lookup, Variable

# Most fields have these types, which are their own keys.
_PLAIN_TYPES = frozenset({int, bool, str, type(None), ir.DataType, Variable})


def specializers_for(graph: KernelGraph, options: CompileOptions) -> list[Specializer]:
    """Each step's."""
    known: dict[Hashable, Specializer] = {}
    found = []
    for step in graph.steps:
        function = step.fused_op.function if step.fused_op else None
        if (specializer := known.get(key := (_structural_key(step.kernel, graph.layouts), function))) is None:
            generator = (
                TransferGenerator(step.kernel, graph.layouts)
                if isinstance(step.kernel, TransferKernel)
                else options.target.generator(step.kernel, graph.layouts)
            )
            specializer = known[key] = Specializer(generator, function, options.tuning)
        found.append(specializer)
    return found


def _structural_key(kernel: Kernel, layouts: Mapping[Tensor, TensorLayout]) -> Hashable:
    """All that a generator can learn about `kernel`, with its tensors numbered in the order they appear."""
    scalars: dict[Scalar, int] = {}
    tensors: dict[Tensor, int] = {}
    atoms: dict[Atom, int] = {}
    described: list[Hashable] = []

    def parts_of(x: Any) -> Hashable:
        return type(x), *[describe(getattr(x, name)) for name in x.__dataclass_fields__]

    def describe(x: Any) -> Hashable:
        if type(x) in _PLAIN_TYPES or (type(x) is Expr and not x.has_lookup):
            return x
        if type(x) is Expr:  # a lookup's text holds the identity of its source
            return frozenset((describe(monomial), factor) for monomial, factor in x.terms)
        if isinstance(x, Lookup | Division) and x.has_lookup:
            if x not in atoms:
                parts = (
                    (x.source, x.extent, x.guard, x.problem)
                    if isinstance(x, Lookup)
                    else (x.numerator, x.divisor)
                )
                described.append((type(x), describe(parts)))
                atoms[x] = len(atoms)
            return Atom, atoms[x]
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
            return x if _PLAIN_TYPES.issuperset(map(type, x)) else tuple(map(describe, x))
        return parts_of(x) if hasattr(x, "__dataclass_fields__") else x

    whole = describe((kernel, *kernel.inputs))  # an input may be read only in a store's index
    return whole, *described, *((x.dtype, x.shape, layouts.get(x), data_of(x) is None) for x in tensors)
