"""The elementwise epilogue of a persistent GEMM whose outputs TMA can store."""

from typing import Any, NamedTuple

from onnx_ir import DataType

from onnxfuse._ir.dtypes import byte_size
from onnxfuse._ir.scalar import read, unrounded
from onnxfuse._lowering.kernel_ir.gemm import GemmKernel, GemmPart
from onnxfuse._lowering.kernel_ir.kernels import Axes, Store, extent_of
from onnxfuse._symbolic.expression import Variable
from onnxfuse._targets.cuda.codegen.builder import KernelBuilder, SizeClass, TmaTensor, functor
from onnxfuse._targets.cuda.codegen.emitter import ExprEmitter
from onnxfuse._targets.cuda.codegen.gemm.frame import Frame, bind_results
from onnxfuse._targets.cuda.codegen.mma.tma import tensor_map_layout
from onnxfuse._targets.cuda.codegen.printer import TYPES
from onnxfuse._targets.cuda.codegen.template import VECTOR_BYTES, Template

_BOX_ROWS, _MAX_COLUMNS = 16, 64  # of a warp's subtile
_SWIZZLES = (32, 64, 128)  # the bytes that a box's row may have


class _MappedStore(NamedTuple):
    store: Store
    mapped: TmaTensor
    batch_axes: list[Axes]


class TmaStores(NamedTuple):
    """Each part has one store, and all have the same type."""

    kernel: GemmKernel
    dtype: DataType
    columns: int  # of a subtile
    stores: list[_MappedStore]

    @property
    def output_type(self) -> str:
        return f"FragmentTile<{TYPES[self.kernel.acc_dtype]}, {TYPES[self.dtype]}, {self.columns}>"

    def lines(self, builder: KernelBuilder) -> list[str]:
        """Defines `finish`, which takes an `Output` subtile."""
        kernel, lines = self.kernel, ["u32 buffer = 0;"]
        calls = ["const Index batch = output.batch;"] if any(x.batch_axes for x in self.stores) else []
        for number, (part, start, (store, mapped, batch_axes)) in enumerate(
            zip(kernel.parts, kernel.starts, self.stores, strict=True)
        ):
            name, frame = f"epilogue{number}" if len(kernel.parts) > 1 else "epilogue", Frame(kernel, part.n)
            parameters = (
                f"Index batch, Index row, Index column, const Pack<{TYPES[kernel.acc_dtype]}, 2>* acc"
            )
            lines += functor(name, parameters, self._pair(builder, frame, part, store))
            emitter = ExprEmitter(builder, frame.coordinates)
            outer = ", ".join(emitter.index(emitter.placed(axis.expr)) for (axis,) in batch_axes)
            columns = "N" if kernel.is_single else extent_of(part.n)
            calls += [
                *emitter.lines(),
                f"output.store<{part.interleave}, {len(mapped.extents)}>({start}, {columns}, "
                f"{builder.tensor_map(mapped, is_output=True)}, {{{outer}}}, buffer, {name});",
            ]
        return lines + functor("finish", "const Output& output", calls)

    def _pair(self, builder: KernelBuilder, frame: Frame, part: GemmPart, store: Store) -> list[str]:
        """Returns the results of two adjacent columns."""
        emitter, element = ExprEmitter(builder, frame.coordinates, frame.column, 2), TYPES[self.dtype]
        bind_results(emitter, part, [f"acc[{gemm}][lane]" for gemm in range(len(part.results))])
        value = emitter.value(unrounded(store.value, self.dtype))
        emitter.for_each_lane(f"pair[lane] = narrow<{element}>({value});")
        return [f"Pack<{element}, 2> pair;", *emitter.lines(), "return pair;"]


def tma_stores(template: Template[GemmKernel, Any], size_class: SizeClass) -> TmaStores | None:
    """None unless each part stores one row-major tensor, whose rows are whole 16-byte vectors."""
    kernel, dtypes = template.kernel, {template.layouts[x.tensor].dtype for x in template.kernel.stores}
    if kernel.reduces or len(dtypes) != 1:
        return None
    (dtype,) = dtypes
    columns, lanes = min(_SWIZZLES[-1] // byte_size(dtype), _MAX_COLUMNS), VECTOR_BYTES // byte_size(dtype)
    probe, found = template.probe(size_class, {}, Variable("lane", lanes), lanes), []
    for number, (part, first) in enumerate(zip(kernel.parts, kernel.starts, strict=True)):
        stores, width = kernel.stores_of(number), columns // part.interleave
        is_aligned = columns >= 32 and first % columns == 0 and probe.lanes.is_multiple(extent_of(part.n))
        if len(stores) != 1 or not is_aligned or width * byte_size(dtype) not in _SWIZZLES:
            return None
        (store,) = stores
        layout = tensor_map_layout(probe, read(store.tensor, store.index), part.n, kernel.m, kernel.batch)
        if layout is None:
            return None
        start, groups, strides = layout
        mapped = TmaTensor(
            tensor=store.tensor,
            dtype=dtype,
            start=start,
            extents=tuple(map(extent_of, groups)),
            strides=tuple(strides),
            box=(width, _BOX_ROWS, *(1 for _ in groups[2:])),
            rounds_to_tf32=False,
        )
        found.append(_MappedStore(store=store, mapped=mapped, batch_axes=groups[2:]))
    return TmaStores(kernel=kernel, dtype=dtype, columns=columns, stores=found)
