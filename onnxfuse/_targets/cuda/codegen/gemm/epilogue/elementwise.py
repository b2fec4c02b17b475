"""The hooks that take the matmul template's finished sums to memory."""

from collections.abc import Sequence

from onnxfuse._ir.scalar import Scalar
from onnxfuse._lowering.cost import instructions_per_point
from onnxfuse._lowering.kernel_ir.gemm import INTERLEAVED_COLUMNS, GemmKernel
from onnxfuse._lowering.kernel_ir.kernels import extent_of
from onnxfuse._targets.cuda.codegen.builder import KernelBuilder, SizeClass, flag, hook
from onnxfuse._targets.cuda.codegen.emitter import ExprEmitter
from onnxfuse._targets.cuda.codegen.gemm.frame import Frame, bind_results
from onnxfuse._targets.cuda.codegen.printer import TYPES
from onnxfuse._targets.cuda.codegen.template import Template


class Epilogues:
    """One for each part. All run along the rows of the tile or, if `downward`, down its columns."""

    def __init__(self, template: Template[GemmKernel], size_class: SizeClass) -> None:
        self._template, self._size_class = template, size_class
        self._kernel = kernel = template.kernel
        stores = kernel.stores_of(0)
        may_turn = bool(kernel.m and stores) and not (kernel.groups and kernel.groups.fits_a_tile)
        self.downward = may_turn and template.runs_along(size_class, stores[0], kernel.m[-1])
        self._instructions = [
            4 * max(len(kernel.stores_of(number)), 1)
            + instructions_per_point(kernel, kernel.epilogue_work(number))
            for number in range(len(kernel.parts))
        ]

    @property
    def instructions(self) -> int:
        """Per result, in the slowest part."""
        return max(
            x // part.interleave for x, part in zip(self._instructions, self._kernel.parts, strict=True)
        )

    def lines(
        self, builder: KernelBuilder, kept: Scalar | None = None, then: Sequence[str] = ()
    ) -> list[str]:
        """Defines `finish`, which takes a tile of the type `Results` and leaves `kept` in it for `then`."""
        kernel = self._kernel
        lines, calls = [], []
        for number, (part, start) in enumerate(zip(kernel.parts, kernel.starts, strict=True)):
            frame, width = Frame(kernel, part.n), self._width(number)
            emitter = ExprEmitter(
                builder, frame.coordinates, frame.row if self.downward else frame.column, width
            )
            bind_results(
                emitter, part, [f"sums[{turn}][{emitter.lane}]" for turn in range(len(part.results))]
            )
            for store in kernel.stores_of(number):
                emitter.store(store)
            total = TYPES[kernel.acc_dtype]
            if kept is not None:
                emitter.for_each_lane(
                    f"sums[0][{emitter.lane}] = reinterpreted<{total}>({emitter.value(kept)});"
                )
            name = f"epilogue{number}" if len(kernel.parts) > 1 else "epilogue"
            sums = f"Pack<{total}, {width}>* sums"
            lines += hook(name, f"Index batch, Index row, Index column, {sums}", emitter.lines())
            # A short epilogue waits for memory, and a long one has work enough to hide that.
            together = max(
                min(1024 // (width * self._instructions[number]), 32 // (width * part.interleave), 8), 1
            )
            shape = f"{part.interleave}, {width}, {1 << together.bit_length() - 1}, {flag(kept is not None)}"
            columns = "columns" if kernel.is_single else extent_of(part.n)
            calls.append(f"results.each<{shape}>({start}, {columns}, {name});")
        return lines + hook("finish", "const Results& results", [*calls, *then])

    def _width(self, number: int) -> int:
        kernel, template = self._kernel, self._template
        extent = extent_of(kernel.m if self.downward else kernel.parts[number].n)
        widest = template.widest(store.tensor for store in kernel.stores_of(number))
        return template.dividing_width(self._size_class, extent, min(widest, INTERLEAVED_COLUMNS))
