"""Prefetches into shared memory what all rows read after their first pass, such as a norm's scale.

A block then loads it once for all its rows, and the load overlaps the first pass.
"""

from collections.abc import Sequence
from typing import Any

from onnxfuse._codegen.reduce_passes import Pass
from onnxfuse._codegen.text import braced
from onnxfuse._ir.dtypes import byte_size
from onnxfuse._ir.scalar import Read
from onnxfuse._lowering.kernel_ir.kernels import ReduceKernel, extent_of, unflatten_axes
from onnxfuse._symbolic.expression import Variable
from onnxfuse._targets.cuda.codegen.builder import SizeClass
from onnxfuse._targets.cuda.codegen.emitter import ExprEmitter
from onnxfuse._targets.cuda.codegen.printer import TYPES
from onnxfuse._targets.cuda.codegen.reduce.config import ReduceConfig
from onnxfuse._targets.cuda.codegen.template import VECTOR_BYTES, Template

_MAX_BYTES = 2**14  # more would lower the occupancy


class StagedReads:
    def __init__(
        self,
        template: Template[ReduceKernel, Any],
        size_class: SizeClass,
        config: ReduceConfig,
        passes: Sequence[Pass],
    ) -> None:
        self._config, self._layouts, self.nbytes = config, template.layouts, 0
        self._starts: dict[Read, int] = {}
        columns = template.kernel.columns
        column = Variable("column", extent_of(columns))
        probe = template.probe(size_class, unflatten_axes(column.expr, columns), column, config.width)
        self._needed = first, *later = [template.reads_in(one.roots) for one in passes]
        for read in dict.fromkeys(x for reads in later for x in reads if x not in first):
            vector_bytes = self._vector_bytes(read)
            nbytes = config.items * config.threads_per_row * vector_bytes
            is_plain = read.variables <= set(columns) and not read.guard and not read.lookups
            if (
                vector_bytes == VECTOR_BYTES
                and 0 < nbytes <= _MAX_BYTES - self.nbytes
                and is_plain
                and probe.is_contiguous(read)
            ):
                self._starts[read] = self.nbytes
                self.nbytes += nbytes

    def copies(self, emitter: ExprEmitter) -> list[str]:
        """Starts the copies. `emitter` addresses the vector at `column`."""
        if not self._starts:
            return []
        emitter.include("mma/tiles")
        width, threads = self._config.width, self._config.threads
        copies = [
            f"copy_async<{width}>({self._offset(x)}, {emitter.address(x)}, true);" for x in self._starts
        ]
        iterations = -(-self._config.items * self._config.threads_per_row // threads)
        body = [
            f"const Index column = (iteration * {threads} + threadIdx.x) * {width};",
            "if (column >= columns) continue;",
            *emitter.lines(),
            *copies,
        ]
        return [
            "#pragma unroll",
            *braced(f"for (int iteration = 0; iteration < {iterations}; ++iteration)", body),
            "cp_async_commit();",
        ]

    def wait_before(self, number: int) -> list[str]:
        """The wait for the copies, if this pass is the first to need them."""
        users = (
            place for place, reads in enumerate(self._needed) if not self._starts.keys().isdisjoint(reads)
        )
        return ["cp_async_wait<0>();"] if number == next(users, None) else []

    def bind(self, emitter: ExprEmitter, number: int) -> None:
        for read in (x for x in self._needed[number] if x in self._starts):
            first = f"&shared_at<{TYPES[self._layouts[read.tensor].dtype]}>({self._offset(read)})"
            emitter.bind(read, f"widen({emitter.before_lanes(f'load<{emitter.width}>({first})')}[lane])")

    def _vector_bytes(self, read: Read) -> int:
        return self._config.width * byte_size(self._layouts[read.tensor].dtype)

    def _offset(self, read: Read) -> str:
        return f"{self._starts[read]} + column * {VECTOR_BYTES // self._config.width}"
