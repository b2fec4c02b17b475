"""How much a kernel moves and computes at given sizes, and about how long that takes."""

from collections.abc import Callable

from onnx_ir import DataType

from onnxfuse._ir.dtypes import byte_size
from onnxfuse._ir.scalar import Apply, Read, Scalar, walk
from onnxfuse._ir.tensor import Tensor
from onnxfuse._lowering.collectives.transfers import TransferKernel
from onnxfuse._lowering.kernel_ir.gemm import GemmKernel
from onnxfuse._lowering.kernel_ir.kernels import Kernel, ReduceKernel, Work, extent_of, loaded, values_of
from onnxfuse._lowering.reductions import need_results
from onnxfuse._symbolic.expression import Dim, variables_of

Sample = Callable[[Dim], int]

# What a kernel can hold without spilling registers.
MOST_SCALARS, MOST_TENSORS = 512, 24

# An A100, in round figures. Only their ratios matter.
_LAUNCH_SECONDS, _BYTES_PER_SECOND, _INSTRUCTIONS_PER_SECOND, _FLOPS_PER_SECOND = 2e-6, 1.5e12, 1e13, 1.5e14
# A computed operand comes through registers, so a block waits for memory at each step of its main loop.
_STALL_SECONDS_PER_TERM, _LONGEST_STALL = 5e-9, 8e-6
# A row's threads wait for each other after each fold.
_FOLD_SECONDS, _LONGEST_HELD_ROW = 2e-7, 16384

_ARITHMETIC = {"add", "sub", "mul", "neg", "abs", "min", "max", "floor", "ceil", "rint", "cast", "bit_field"}
_LOGIC = {"less", "less_equal", "equal", "and", "or", "xor", "not", "select"}
_ONE_INSTRUCTION = _ARITHMETIC | _LOGIC
_LIBRARY_CALL, _CACHED_LOAD = 12, 4


def traffic(
    kernel: Kernel, sample: Sample, stored_as: Callable[[Tensor], DataType] = lambda x: x.dtype
) -> int:
    """Bytes moved if each element that is needed is read once and each result written once."""
    if isinstance(kernel, TransferKernel):
        return sum(sample(x.length) * byte_size(x.tensor.dtype) for x in (*kernel.sent, *kernel.received))
    moved = 0
    for accesses in (kernel.reads, kernel.stores):
        touched: dict[Tensor, int] = {}
        for x in accesses:
            touched[x.tensor] = touched.get(x.tensor, 0) + sample(extent_of(variables_of(*x.index)))
        moved += sum(min(count, sample(x.size)) * stored_as(x).bitwidth // 8 for x, count in touched.items())
    return moved


def _instructions(scalar: Scalar) -> int:
    if isinstance(scalar, Apply):
        return 1 if scalar.function in _ONE_INSTRUCTION else _LIBRARY_CALL
    return _CACHED_LOAD if isinstance(scalar, Read) else 0


def instructions_per_point(kernel: Kernel, work: Work) -> int:
    supplied = set(kernel.supplied)
    return sum(_instructions(x) for x in walk(work.scalars, supplied.__contains__) if x not in supplied)


def scalar_instructions(kernel: Kernel, sample: Sample) -> int:
    """A rough count of the work in the hooks, in which recomputing a value shows."""
    return sum(
        sample(extent_of(work.axes) * work.repeats) * instructions_per_point(kernel, work)
        for work in kernel.work
    )


def seconds(kernel: Kernel, sample: Sample) -> float:
    """An estimate that is good enough to compare a merged kernel with its pieces."""
    total = (
        _LAUNCH_SECONDS
        + traffic(kernel, sample) / _BYTES_PER_SECOND
        + scalar_instructions(kernel, sample) / _INSTRUCTIONS_PER_SECOND
        + sample(kernel.gemm_flops) / _FLOPS_PER_SECOND
    )
    if isinstance(kernel, GemmKernel) and not all(map(loaded, kernel.operands)):
        total += min(sample(extent_of(kernel.k)) * _STALL_SECONDS_PER_TERM, _LONGEST_STALL)
    if isinstance(kernel, ReduceKernel):
        total += len(kernel.reductions) * _FOLD_SECONDS
        needs_results = need_results(values_of(kernel.element_stores), kernel.reductions)
        if needs_results and sample(extent_of(kernel.columns)) > _LONGEST_HELD_ROW:
            total += traffic(kernel, sample) / 2 / _BYTES_PER_SECOND  # it is read again
    return total
