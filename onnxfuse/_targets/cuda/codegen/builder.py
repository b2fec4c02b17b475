"""Assembles one kernel's source from its parameters, headers and body."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib import resources

from onnx_ir import DataType

from onnxfuse._codegen.function import KernelFunction, kernel_name
from onnxfuse._codegen.generator import TensorLayout
from onnxfuse._codegen.parameters import Parameters
from onnxfuse._codegen.prepack import data_of
from onnxfuse._codegen.text import braced, indented
from onnxfuse._ir.dtypes import byte_size
from onnxfuse._ir.tensor import Tensor
from onnxfuse._plan_ir.host_expr import HostExpr, host
from onnxfuse._plan_ir.launches import (
    BufferRef,
    GlobalScratch,
    Im2col,
    KernelSource,
    TensorMap,
)
from onnxfuse._symbolic.expression import Atom, Dim
from onnxfuse._targets.cuda.codegen.printer import TYPES


@dataclass(frozen=True)
class SizeClass:
    """What a kernel is specialized on: each symbol's divisibility, and the index width."""

    multiples: tuple[tuple[Atom, int], ...]
    wide: bool  # indices need 64 bits


@dataclass(frozen=True)
class TmaTensor:
    """The view of a tensor that TMA copies from or to, counted in elements."""

    tensor: Tensor
    dtype: DataType
    start: Dim
    extents: tuple[Dim, ...]
    strides: tuple[Dim, ...]
    box: tuple[int, ...]
    rounds_to_tf32: bool
    im2col: Im2col[Dim] | None = None

    def tensor_map(self, buffer: int) -> TensorMap[HostExpr]:
        width = byte_size(self.dtype)
        return TensorMap(
            buffer=buffer,
            start=host(self.start * width),
            element_bytes=width,
            extents=tuple(map(host, self.extents)),
            strides=tuple(host(x * width) for x in self.strides),
            box=self.box,
            rounds_to_tf32=self.rounds_to_tf32,
            im2col=self.im2col and self.im2col.with_sizes(host),
        )


class KernelBuilder(Parameters):
    def __init__(
        self,
        layouts: Mapping[Tensor, TensorLayout],
        operands: Sequence[Tensor],
        size_class: SizeClass,
        is_dependent: bool = False,
    ) -> None:
        """With `is_dependent`, the kernel is fit for a programmatic dependent launch."""
        super().__init__(layouts, dict(size_class.multiples))
        self._operands, self._wide = operands, size_class.wide
        self.is_dependent = is_dependent
        self._mapped: dict[TmaTensor, str] = {}
        self._others: dict[GlobalScratch | str, str] = {}
        self._headers = ["common"]

    def include(self, *headers: str) -> None:
        """Adds .cuh files to the source, each once and in the order of first mention."""
        self._headers += (x for x in headers if x not in self._headers)

    def global_scratch(self, buffer: GlobalScratch) -> str:
        self._others[buffer] = f"u32* {buffer.name.lower()}"
        return buffer.name.lower()

    def scratch(self, name: str, element: str) -> str:
        self._others[name] = f"{element}* {name}"
        return name

    def is_constant(self, tensor: Tensor) -> bool:
        """Whether it is known to be a weight, which a kernel may read before `grid_dependency_wait`."""
        return self.layouts[tensor].packed or data_of(tensor) is not None

    def tensor_map(self, mapped: TmaTensor, is_output: bool = False) -> str:
        (self.output if is_output else self.input)(mapped.tensor)
        return self._mapped.setdefault(mapped, f"map{len(self._mapped)}")

    def finish(
        self,
        kind: str,
        bounds: str,
        body: Iterable[str],
        prelude: Sequence[str] = (),
        *,
        cluster: int = 1,
        places_wait: bool = False,
    ) -> KernelFunction:
        """`bounds` are the launch bounds, and `prelude` has declarations at file scope.

        `cluster` is the number of blocks in a cluster, along x. With `places_wait`, the body itself calls
        `grid_dependency_wait` and `launch_dependents`, which otherwise come first in it.
        """
        headers = list(map(_header, self._headers))
        if self.is_dependent or places_wait:
            headers[1:1] = [
                f"#define DEPENDENT_LAUNCH {int(self.is_dependent)}",
                _header("dependent_launch"),
            ]
        if self.is_dependent and not places_wait:
            body = ["grid_dependency_wait();", "launch_dependents();", *body]
        buffers: dict[BufferRef, str] = {}
        for qualifier, tensors in (("const ", self._inputs), ("", self._outputs)):
            for tensor, pointer in tensors.items():
                element = TYPES[self.layouts[tensor].dtype]
                # The compiler may move an access through a restricted pointer across the wait.
                restrict = "__restrict__ " if not self.is_dependent or self.is_constant(tensor) else ""
                buffers[self._operands.index(tensor)] = f"{qualifier}{element}* {restrict}{pointer}"
        buffers.update(self._others.items())
        parameters = [
            *buffers.values(),
            *(f"const __grid_constant__ TensorMap {name}" for name in self._mapped.values()),
            *(f"Index {size}" for size in self._sizes.values()),
        ]
        index = f"using Index = {'long long' if self._wide else 'int'};\n"
        rest = "(\n    " + ",\n    ".join(parameters) + ") {\n" + "\n".join(indented(body)) + "\n}\n"
        cluster_dims = f"__cluster_dims__({cluster}, 1, 1) " if cluster > 1 else ""
        name = kernel_name(kind, "".join([index, *prelude, cluster_dims, bounds, rest]))
        kernel = f'extern "C" __global__ void {cluster_dims}__launch_bounds__({bounds}) {name}{rest}'
        title = "// Generated by onnxfuse. The kernel itself is at the end.\n"
        text = "\n".join([title, index, *headers, *prelude, kernel])
        places = list(buffers)
        return KernelFunction(
            source=KernelSource(name=name, kind=kind, source=text, index_bits=64 if self._wide else 32),
            buffers=tuple(places),
            scalars=tuple(x.expr for x in self._sizes),
            tensor_maps=tuple(
                x.tensor_map(places.index(self._operands.index(x.tensor))) for x in self._mapped
            ),
        )


@functools.cache
def _header(name: str) -> str:
    return resources.files(__package__).joinpath(f"{name}.cuh").read_text(encoding="utf-8")


def functor(name: str, parameters: str, lines: Iterable[str], result: str = "") -> list[str]:
    """Defines a lambda for a header's template to call, such as a loader or an epilogue."""
    return braced(f"const auto {name} = [&]({parameters}){result and f' -> {result}'}", lines, "};")


def flag(value: bool) -> str:
    return "true" if value else "false"
