"""A product whose results are reduced in groups: its launch, and then a reduction's over what it stored."""

from collections.abc import Mapping
from dataclasses import replace

from onnxfuse._codegen.launch import Choice, KernelCall, Sizes, TensorLayout
from onnxfuse._ir.scalar import Read, Scalar, read, walk
from onnxfuse._ir.tensor import Placeholder, Tensor
from onnxfuse._lowering.kernel_ir.gemm import GemmKernel
from onnxfuse._lowering.kernel_ir.kernels import (
    REDUCED,
    ReduceKernel,
    Store,
    extent_of,
    position_in,
    values_of,
)
from onnxfuse._lowering.reductions import need_results
from onnxfuse._symbolic.expression import Dim, Variable, divide_exactly
from onnxfuse._symbolic.indexing import dense_strides
from onnxfuse._targets.cpu.arch import CpuArch
from onnxfuse._targets.cpu.codegen.emitter import Frame
from onnxfuse._targets.cpu.codegen.gemm.winograd import product_template
from onnxfuse._targets.cpu.codegen.reduce import ReduceTemplate
from onnxfuse._targets.cpu.codegen.template import Template


class GroupedProductTemplate(Template[GemmKernel]):
    def __init__(self, kernel: GemmKernel, layouts: Mapping[Tensor, TensorLayout], arch: CpuArch) -> None:
        super().__init__(kernel, layouts, arch)
        assert kernel.groups
        (part,), folds = kernel.parts, kernel.reductions
        early = [x for x in kernel.stores_of(0) if not need_results([x.value], folds)]
        late = [x for x in kernel.stores_of(0) if x not in early]
        reduced = [replace(x, part=0) for x in kernel.stores_of(REDUCED)]
        kept: dict[Scalar, Read] = {
            x.value: read(x.tensor, x.index)
            for x in early
            if layouts[x.tensor].dtype == x.value.dtype and not set(part.results).isdisjoint(walk([x.value]))
        }
        layouts, temporaries = {x: layouts[x] for x in (*kernel.inputs, *kernel.outputs)}, dict[Tensor, str]()
        loops = kernel.batch, kernel.m, part.n
        needed = set(walk(values_of([*folds, *late, *reduced]), kept.__contains__))
        for number, result in enumerate(x for x in part.results if x in needed and x not in kept):
            tensor = Placeholder(result.dtype, tuple(map(extent_of, loops)))
            layouts[tensor], temporaries[tensor] = (
                TensorLayout(tensor.dtype, dense_strides(tensor.shape)),
                f"results{number}",
            )
            early.append(Store(tensor, tuple(map(position_in, loops)), result))
            kept[result] = read(tensor, early[-1].index)

        frame, groups, members = Frame(kept=kept), list(kernel.batch), []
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

        self._product = product_template(replace(kernel, stores=tuple(early), groups=None), layouts, arch)
        reduction = ReduceKernel("reduce", (*late, *reduced), tuple(groups), tuple(members), folds)
        self._reduction = _GroupReduction(reduction, layouts, arch)
        self._reduction.frame, self._reduction.of_groups = frame, reduced
        self._product.temporaries = self._reduction.temporaries = temporaries

    def calls(self, sizes: Sizes, choice: Choice | None = None) -> list[KernelCall]:
        return self._product.calls(sizes) + self._reduction.calls(sizes)


class _GroupReduction(ReduceTemplate):
    """Its indices are in the product's axes, so they do not show which stores are for a whole group."""

    of_groups: list[Store]

    @property
    def _row_stores(self) -> list[Store]:
        return self.of_groups

    @property
    def _element_stores(self) -> list[Store]:
        return [x for x in self.kernel.stores if x not in self.of_groups]
