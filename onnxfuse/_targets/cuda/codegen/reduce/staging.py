"""What every row needs only after its first pass, such as a norm's gain, waits in shared memory.

A block then fetches it once for all its rows, and while they are still being reduced.
"""

from collections.abc import Sequence

from onnxfuse._codegen.reduce_passes import Pass
from onnxfuse._codegen.text import braced
from onnxfuse._ir.dtypes import byte_size
from onnxfuse._ir.scalar import Read
from onnxfuse._lowering.kernel_ir.kernels import ReduceKernel, extent_of, spread
from onnxfuse._symbolic.expression import Variable
from onnxfuse._targets.cuda.codegen.builder import SizeClass
from onnxfuse._targets.cuda.codegen.emitter import ExprEmitter
from onnxfuse._targets.cuda.codegen.printer import TYPES
from onnxfuse._targets.cuda.codegen.reduce.config import Schedule
from onnxfuse._targets.cuda.codegen.template import VECTOR_BYTES, Template

_MOST_BYTES = 2**14  # more would keep other blocks off the multiprocessor


class StagedReads:
    def __init__(
        self,
        template: Template[ReduceKernel],
        size_class: SizeClass,
        schedule: Schedule,
        passes: Sequence[Pass],
    ) -> None:
        self._schedule, self._layouts, self.nbytes = schedule, template.layouts, 0
        self._starts: dict[Read, int] = {}
        columns = template.kernel.columns
        column = Variable("column", extent_of(columns))
        probe = template.probe(size_class, spread(column.expr, columns), column, schedule.width)
        self._needed = first, *later = [template.reads_in(one.roots) for one in passes]
        for read in dict.fromkeys(x for reads in later for x in reads if x not in first):
            piece = self._piece_bytes(read)
            nbytes = schedule.items * schedule.team * piece
            is_plain = read.variables <= set(columns) and not read.guard and not read.lookups
            if (
                piece == VECTOR_BYTES
                and 0 < nbytes <= _MOST_BYTES - self.nbytes
                and is_plain
                and probe.is_contiguous(read)
            ):
                self._starts[read] = self.nbytes
                self.nbytes += nbytes

    @property
    def headers(self) -> list[str]:
        return ["mma/tiles"] if self._starts else []

    def copies(self, emitter: ExprEmitter) -> list[str]:
        """`block` is for the vector at `column`."""
        if not self._starts:
            return []
        width, threads = self._schedule.width, self._schedule.threads
        copies = [f"copy_async<{width}>({self._place(x)}, {emitter.address(x)}, true);" for x in self._starts]
        turns = -(-self._schedule.items * self._schedule.team // threads)
        body = [
            f"const Index column = (turn * {threads} + threadIdx.x) * {width};",
            "if (column >= columns) continue;",
            *emitter.lines(),
            *copies,
        ]
        return [
            "#pragma unroll",
            *braced(f"for (int turn = 0; turn < {turns}; ++turn)", body),
            "commit_copies();",
        ]

    def waiting(self, number: int) -> list[str]:
        """What must come before that pass."""
        users = (
            place for place, reads in enumerate(self._needed) if not self._starts.keys().isdisjoint(reads)
        )
        return ["await_copies<0>();"] if number == next(users, None) else []

    def bind(self, emitter: ExprEmitter, number: int) -> None:
        for read in (x for x in self._needed[number] if x in self._starts):
            first = f"&shared_at<{TYPES[self._layouts[read.tensor].dtype]}>({self._place(read)})"
            emitter.bind(read, f"widen({emitter.before_lanes(f'load<{emitter.width}>({first})')}[lane])")

    def _piece_bytes(self, read: Read) -> int:
        return self._schedule.width * byte_size(self._layouts[read.tensor].dtype)

    def _place(self, read: Read) -> str:
        return f"{self._starts[read]} + column * {VECTOR_BYTES // self._schedule.width}"
