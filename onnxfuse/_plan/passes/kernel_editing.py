"""Rewrite all the indices, or all the accesses to some tensors, in a kernel description."""

from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar

from onnx_ir import DataType

from onnxfuse._ir import scalar
from onnxfuse._ir.scalar import Apply, IndexValue, Predicate, Read, Scalar, walk
from onnxfuse._ir.tensor import Tensor
from onnxfuse._lowering.kernel_ir.kernels import Kernel, Store
from onnxfuse._symbolic.expression import Atom, Dim, Variable, substitute, variables_of
from onnxfuse._symbolic.indexing import Index

_Kernel = TypeVar("_Kernel", bound=Kernel)
Access = Callable[[Tensor, Index], tuple[Tensor, Index]]


def may_edit_loop(kernel: Kernel, loop: Variable) -> bool:
    """A lookup reports a bad index in any turn, so all its turns must run."""
    indirect = (lookup.variables for x in kernel.scalars for lookup in x.lookups)
    guards = (variables_of(*x.guard) for x in kernel.reads)
    return not any(loop in x for x in (*indirect, *guards))


def with_loop(kernel: _Kernel, old: Variable, new: Variable | None, values: Mapping[Atom, Dim]) -> _Kernel:
    """`kernel` with the loop `new`, or none, for `old`, and with `values` for what was made of that."""

    def moved(index: Index) -> Index:
        return tuple(substitute(x, values) if old in variables_of(x) else x for x in index)

    def leaf(x: Scalar) -> Scalar:
        if isinstance(x, Read):
            return scalar.read(x.tensor, moved(x.index), x.guard)
        if isinstance(x, Predicate):
            conditions = moved(x.conditions)
            if any(isinstance(one, int) and one < 0 for one in conditions):
                return scalar.constant(False, DataType.BOOL)
            return scalar.inside(tuple(one for one in conditions if not isinstance(one, int)))
        return scalar.position(*moved((x.value,))) if isinstance(x, IndexValue) else x

    return _edited(kernel, leaf, lambda x: replace(x, index=moved(x.index)), {old: (new,) if new else ()})


def with_accesses(kernel: _Kernel, change: Access) -> _Kernel:
    """`kernel` with each of its loads and stores changed, except for loads of an indirect index."""
    supplied = set(kernel.supplied)

    def leaf(x: Scalar) -> Scalar:
        is_load = isinstance(x, Read) and x not in supplied
        return scalar.read(*change(x.tensor, x.index), x.guard) if isinstance(x, Read) and is_load else x

    def store(x: Store) -> Store:
        tensor, index = change(x.tensor, x.index)
        return replace(x, tensor=tensor, index=index)

    return _edited(kernel, leaf, store, {})


def _edited(
    kernel: _Kernel,
    leaf: Callable[[Scalar], Scalar],
    store: Callable[[Store], Store],
    loops: Mapping[Variable, tuple[Variable, ...]],
) -> _Kernel:
    done: dict[Scalar, Scalar] = {}

    def visit(x: Any) -> Any:
        if isinstance(x, Scalar):
            for one in walk([x], lambda y: y in done or not isinstance(y, Apply)):
                if one not in done:
                    done[one] = (
                        scalar.with_operands(one, map(done.__getitem__, one.operands))
                        if isinstance(one, Apply)
                        else leaf(one)
                    )
            return done[x]
        if isinstance(x, tuple):
            return tuple(y for one in x for y in (loops[one] if one in loops else (visit(one),)))
        if is_dataclass(x) and not isinstance(x, Tensor | type):
            edited = replace(x, **{field.name: visit(getattr(x, field.name)) for field in fields(x)})
            return store(edited) if isinstance(edited, Store) else edited
        return x

    return visit(kernel)
