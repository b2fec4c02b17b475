"""One kernel's source: its parameters, its headers and its body."""

import functools
import hashlib
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib import resources

import numpy as np
from onnx_ir import DataType

from onnxfuse._codegen.cuda.spelling import TYPES
from onnxfuse._codegen.launch import Boxes, Buffer, Choice, Code, KernelCall, Shared, Sizes, Storage
from onnxfuse._ops.dtypes import byte_size
from onnxfuse._ops.tensor import Tensor
from onnxfuse._symbolic.expression import Atom, Dim, Symbol, evaluate


@dataclass(frozen=True)
class SizeClass:
    """All that generated code may assume about the sizes."""

    multiples: tuple[tuple[Atom, int], ...]
    wide: bool  # indices need 64 bits


@dataclass(frozen=True)
class BoxedTensor:
    """`Boxes` with sizes still to be put in, counted in elements."""

    tensor: Tensor
    dtype: DataType
    start: Dim
    extents: tuple[Dim, ...]
    strides: tuple[Dim, ...]
    box: tuple[int, ...]
    rounds_to_tf32: bool

    def at(self, sizes: Sizes, buffer: int) -> Boxes:
        width = byte_size(self.dtype)
        extents = tuple(evaluate(x, sizes) for x in self.extents)
        start, *strides = (evaluate(x, sizes) * width for x in (self.start, *self.strides))
        return Boxes(buffer, start, width, extents, tuple(strides), self.box, self.rounds_to_tf32)


@dataclass(frozen=True)
class Function:
    """Generated code, and what each parameter stands for."""

    code: Code
    kind: str
    buffers: tuple[Buffer, ...]
    boxed: tuple[BoxedTensor, ...]
    symbols: tuple[Symbol, ...]
    wide: bool

    def call(
        self,
        sizes: Sizes,
        schedule: str,
        grid: tuple[int, int, int],
        threads: int,
        shared_bytes: int = 0,
        workspaces: Mapping[str, int] | None = None,
        choice: Choice | None = None,
    ) -> KernelCall:
        number = np.int64 if self.wide else np.int32
        return KernelCall(
            self.code,
            self.kind,
            schedule,
            grid,
            threads,
            shared_bytes,
            self.buffers,
            tuple(x.at(sizes, self.buffers.index(x.tensor)) for x in self.boxed),
            tuple(number(sizes[x]) for x in self.symbols),
            {name: nbytes for name, nbytes in (workspaces or {}).items() if name in self.buffers},
            choice,
        )


class Source:
    """Parameters are named in the order of first use, so that equal kernels get equal text."""

    def __init__(self, storage: Mapping[Tensor, Storage], size_class: SizeClass) -> None:
        self.storage, self.multiples = storage, dict(size_class.multiples)
        self.numbers = itertools.count()  # for the names of temporaries
        self._wide = size_class.wide
        self._inputs: dict[Tensor, str] = {}
        self._outputs: dict[Tensor, str] = {}
        self._sizes: dict[Symbol, str] = {}
        self._boxed: dict[BoxedTensor, str] = {}
        self._others: dict[Shared | str, str] = {}

    def input(self, tensor: Tensor) -> str:
        return self._inputs.setdefault(tensor, f"in{len(self._inputs)}")

    def output(self, tensor: Tensor) -> str:
        return self._outputs.setdefault(tensor, f"out{len(self._outputs)}")

    def size(self, symbol: Symbol) -> str:
        return self._sizes.setdefault(symbol, f"size{len(self._sizes)}")

    def shared(self, buffer: Shared) -> str:
        self._others[buffer] = f"u32* {buffer.name.lower()}"
        return buffer.name.lower()

    def workspace(self, name: str, element: str) -> str:
        self._others[name] = f"{element}* {name}"
        return name

    def boxes(self, boxed: BoxedTensor) -> str:
        self.input(boxed.tensor)
        return self._boxed.setdefault(boxed, f"map{len(self._boxed)}")

    def finish(
        self, kind: str, headers: Sequence[str], bounds: str, body: Iterable[str], prelude: Sequence[str] = ()
    ) -> Function:
        """`prelude` has what cannot be declared inside a function."""
        buffers: dict[Buffer, str] = {}
        for qualifier, tensors in (("const ", self._inputs), ("", self._outputs)):
            for tensor, pointer in tensors.items():
                element = TYPES[self.storage[tensor].dtype]
                buffers[tensor] = f"{qualifier}{element}* __restrict__ {pointer}"
        buffers.update(self._others.items())
        parameters = [
            *buffers.values(),
            *(f"const __grid_constant__ TensorMap {name}" for name in self._boxed.values()),
            *(f"Index {size}" for size in self._sizes.values()),
        ]
        index = f"using Index = {'long long' if self._wide else 'int'};\n"
        rest = "(\n    " + ",\n    ".join(parameters) + ") {\n" + "\n".join(indented(body)) + "\n}\n"
        digest = hashlib.sha256("".join([index, *prelude, bounds, rest]).encode()).hexdigest()
        name = f"{kind}_{digest[:10]}"
        kernel = f'extern "C" __global__ void __launch_bounds__({bounds}) {name}{rest}'
        title = "// Generated by onnxfuse. The kernel itself is at the end.\n"
        text = "\n".join([title, index, *map(_header, ("common", *headers)), *prelude, kernel])
        return Function(
            Code(name, text), kind, tuple(buffers), tuple(self._boxed), tuple(self._sizes), self._wide
        )


@functools.cache
def _header(name: str) -> str:
    return resources.files(__package__).joinpath(f"{name}.cuh").read_text(encoding="utf-8")


def indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" if line else "" for line in lines]


def braced(opening: str, lines: Iterable[str], closing: str = "}") -> list[str]:
    return [f"{opening} {{".lstrip(), *indented(lines), closing]


def hook(name: str, parameters: str, lines: Iterable[str], result: str = "") -> list[str]:
    return braced(f"const auto {name} = [&]({parameters}){result and f' -> {result}'}", lines, "};")


def flag(value: bool) -> str:
    return "true" if value else "false"
