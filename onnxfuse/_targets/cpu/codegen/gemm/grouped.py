"""A GEMM with a grouped reduction in its epilogue: a GEMM launch, then a reduction of its output."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from onnxfuse._codegen.generator import Schedule, TensorLayout
from onnxfuse._codegen.guards import SizeGuards
from onnxfuse._ir.scalar import Read, Scalar, read, walk
from onnxfuse._ir.tensor import Placeholder, Tensor
from onnxfuse._lowering.kernel_ir.gemm import GemmKernel
from onnxfuse._lowering.kernel_ir.kernels import (
    REDUCED,
    ReduceKernel,
    Store,
    extent_of,
    flat_index,
    values_of,
)
from onnxfuse._lowering.reductions import uses_results
from onnxfuse._plan_ir.launches import Variant
from onnxfuse._symbolic.expression import Dim, Variable, divide_exactly
from onnxfuse._symbolic.indexing import dense_strides
from onnxfuse._targets.cpu.arch import CpuArch
from onnxfuse._targets.cpu.codegen.emitter import Frame
from onnxfuse._targets.cpu.codegen.gemm.choice import gemm_template
from onnxfuse._targets.cpu.codegen.reduce import ReduceTemplate
from onnxfuse._targets.cpu.codegen.template import Template


class GemmReduceTemplate(Template[GemmKernel, tuple[Any, Any]]):
    def __init__(self, kernel: GemmKernel, layouts: Mapping[Tensor, TensorLayout], arch: CpuArch) -> None:
        super().__init__(kernel, layouts, arch)
        assert kernel.groups
        (part,), reductions = kernel.parts, kernel.reductions
        early = [x for x in kernel.stores_of(0) if not uses_results([x.value], reductions)]
        late = [x for x in kernel.stores_of(0) if x not in early]
        reduced = [replace(x, part=0) for x in kernel.stores_of(REDUCED)]
        materialized: dict[Scalar, Read] = {
            x.value: read(x.tensor, x.index)
            for x in early
            if layouts[x.tensor].dtype == x.value.dtype and not set(part.results).isdisjoint(walk([x.value]))
        }
        layouts, temporaries = {x: layouts[x] for x in (*kernel.inputs, *kernel.outputs)}, dict[Tensor, str]()
        loops = kernel.batch, kernel.m, part.n
        needed = set(walk(values_of([*reductions, *late, *reduced]), materialized.__contains__))
        for number, result in enumerate(x for x in part.results if x in needed and x not in materialized):
            tensor = Placeholder(result.dtype, tuple(map(extent_of, loops)))
            layouts[tensor], temporaries[tensor] = (
                TensorLayout(dtype=tensor.dtype, strides=dense_strides(tensor.shape)),
                f"results{number}",
            )
            early.append(Store(tensor=tensor, index=tuple(map(flat_index, loops)), value=result))
            materialized[result] = read(tensor, early[-1].index)

        frame, groups, members = Frame(materialized=materialized), list(kernel.batch), []
        for name, axes, size in (
            ("row", kernel.m, kernel.groups.height),
            ("column", part.n, kernel.groups.width),
        ):
            position: Dim = 0
            if (count := divide_exactly(extent_of(axes), size) or 1) != 1:
                groups.append(Variable(f"{name}_group", count))
                position += groups[-1].expr * size
            if size != 1:
                members.append(Variable(f"{name}_member", size))
                position += members[-1].expr
            frame = frame.at(position, axes)

        self._gemm = gemm_template(replace(kernel, stores=tuple(early), groups=None), layouts, arch)
        reduction = ReduceKernel(
            kind="reduce",
            stores=(*late, *reduced),
            rows=tuple(groups),
            columns=tuple(members),
            reductions=reductions,
        )
        self._reduction = _GroupReduction(reduction, layouts, arch)
        self._reduction.frame, self._reduction.group_stores = frame, reduced
        self._gemm.temporaries = self._reduction.temporaries = temporaries
        self._gemm.operands = self._reduction.operands = self.operands

    def select(self, sizes: SizeGuards, tuned: Schedule[Any] | None = None) -> tuple[Any, Any]:
        return self._gemm.select(sizes), self._reduction.select(sizes)

    def generate(self, key: tuple[Any, Any]) -> Variant:
        gemm, reduction = self._gemm.generate(key[0]), self._reduction.generate(key[1])
        return Variant.of(
            gemm.launches + reduction.launches,
            dict(gemm.scratch + reduction.scratch),
            arithmetic=gemm.arithmetic,
        )


class _GroupReduction(ReduceTemplate):
    """Its stores are indexed by the GEMM's axes, which do not show whether one is for a whole group."""

    group_stores: list[Store]

    @property
    def _row_stores(self) -> list[Store]:
        return self.group_stores

    @property
    def _element_stores(self) -> list[Store]:
        return [x for x in self.kernel.stores if x not in self.group_stores]
