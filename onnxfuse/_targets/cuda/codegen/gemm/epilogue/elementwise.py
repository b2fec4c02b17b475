"""The elementwise epilogue: functors that take a GEMM's accumulators to global memory."""

from collections.abc import Sequence
from typing import Any

from onnxfuse._ir.scalar import Scalar
from onnxfuse._lowering.cost import instructions_per_point
from onnxfuse._lowering.kernel_ir.gemm import INTERLEAVED_COLUMNS, GemmKernel
from onnxfuse._lowering.kernel_ir.kernels import extent_of
from onnxfuse._targets.cuda.codegen.builder import KernelBuilder, SizeClass, flag, functor
from onnxfuse._targets.cuda.codegen.emitter import ExprEmitter
from onnxfuse._targets.cuda.codegen.gemm.epilogue.folded_norm import bind_row_factors, start_of_finish
from onnxfuse._targets.cuda.codegen.gemm.frame import Frame, bind_results
from onnxfuse._targets.cuda.codegen.printer import TYPES
from onnxfuse._targets.cuda.codegen.template import Template


class Epilogues:
    """One epilogue per part. All vectorize along N or, if `column_major`, along M."""

    def __init__(self, template: Template[GemmKernel, Any], size_class: SizeClass) -> None:
        self._template, self._size_class = template, size_class
        self._kernel = kernel = template.kernel
        stores = kernel.stores_of(0)
        needs_rows = kernel.norm or (kernel.groups and kernel.groups.fits_a_tile)
        may_transpose = bool(kernel.m and stores) and not needs_rows
        self.column_major = may_transpose and template.has_unit_stride(size_class, stores[0], kernel.m[-1])
        self._instructions = [
            4 * max(len(kernel.stores_of(number)), 1)
            + instructions_per_point(kernel, kernel.epilogue_work(number))
            for number in range(len(kernel.parts))
        ]

    @property
    def instructions(self) -> int:
        """Per output element, in the slowest part."""
        return max(
            x // part.interleave for x, part in zip(self._instructions, self._kernel.parts, strict=True)
        )

    def lines(
        self, builder: KernelBuilder, kept: Scalar | None = None, then: Sequence[str] = ()
    ) -> list[str]:
        """Defines `finish`, which takes an `Output` tile, writes `kept` back to it and runs `then`."""
        kernel = self._kernel
        lines, calls = [], []
        for number, (part, start) in enumerate(zip(kernel.parts, kernel.starts, strict=True)):
            frame, width = Frame(kernel, part.n), self._width(number)
            emitter = ExprEmitter(
                builder, frame.coordinates, frame.row if self.column_major else frame.column, width
            )
            bind_results(emitter, part, [f"acc[{gemm}][{emitter.lane}]" for gemm in range(len(part.results))])
            bind_row_factors(emitter, kernel)
            for store in kernel.stores_of(number):
                emitter.store(store)
            acc_type = TYPES[kernel.acc_dtype]
            if kept is not None:
                emitter.for_each_lane(
                    f"acc[0][{emitter.lane}] = bit_cast<{acc_type}>({emitter.value(kept)});"
                )
            name = f"epilogue{number}" if len(kernel.parts) > 1 else "epilogue"
            acc = f"Pack<{acc_type}, {width}>* acc"
            body = emitter.lines(defers_stores=builder.is_dependent)
            lines += functor(name, f"Index batch, Index row, Index column, {acc}", body)
            # A short epilogue is unrolled to hide the memory latency. A long one has work enough.
            unroll = max(
                min(1024 // (width * self._instructions[number]), 32 // (width * part.interleave), 8), 1
            )
            shape = f"{part.interleave}, {width}, {1 << unroll.bit_length() - 1}, {flag(kept is not None)}"
            columns = "N" if kernel.is_single else extent_of(part.n)
            calls.append(f"output.for_each_vector<{shape}>({start}, {columns}, {name});")
        return lines + functor("finish", "const Output& output", [*start_of_finish(kernel), *calls, *then])

    def _width(self, number: int) -> int:
        kernel, template = self._kernel, self._template
        extent = extent_of(kernel.m if self.column_major else kernel.parts[number].n)
        max_vector_width = template.max_vector_width(store.tensor for store in kernel.stores_of(number))
        return template.dividing_width(self._size_class, extent, min(max_vector_width, INTERLEAVED_COLUMNS))
