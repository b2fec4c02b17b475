"""A kernel's memory traffic and instruction count at given sizes, and a rough model of its run time."""

from collections.abc import Callable
from dataclasses import dataclass

from onnx_ir import DataType

from onnxfuse._ir.dtypes import byte_size
from onnxfuse._ir.scalar import Apply, Read, Scalar, walk
from onnxfuse._ir.tensor import Tensor
from onnxfuse._lowering.kernel_ir.gemm import GemmKernel
from onnxfuse._lowering.kernel_ir.kernels import (
    AttentionKernel,
    Kernel,
    ReduceKernel,
    Work,
    as_plain_load,
    extent_of,
    values_of,
)
from onnxfuse._lowering.kernel_ir.transfer import TransferKernel
from onnxfuse._lowering.reductions import uses_results
from onnxfuse._symbolic.expression import Dim, variables_of

SizeOf = Callable[[Dim], int]

# The largest kernel that is expected not to spill registers.
MOST_SCALARS, MOST_TENSORS = 512, 24

_ARITHMETIC = {"add", "sub", "mul", "neg", "abs", "min", "max", "floor", "ceil", "rint", "cast", "bit_field"}
_LOGIC = {"less", "less_equal", "equal", "and", "or", "xor", "not", "select"}
_ONE_INSTRUCTION = _ARITHMETIC | _LOGIC
_LIBRARY_CALL, _CACHED_LOAD, _SOFTMAX = 12, 4, 18


@dataclass(frozen=True, kw_only=True)
class CostModel:
    """A device's latencies and sustained rates, as integers so that a symbolic estimate can be a guard."""

    launch_ns: int  # from one kernel's last store to the next one's first load
    memory_bytes_per_ns: int
    gemm_flops_per_ns: int  # on 32-bit operands
    instructions_per_ns: int  # scalar ones, over all threads
    # A computed GEMM operand passes through registers, so the mainloop stalls on memory at each step of K.
    operand_stall_ns_per_k: int
    longest_operand_stall_ns: int
    reduction_ns: int  # for a row's threads to combine their partial results
    longest_persistent_row: int  # a longer one does not stay in registers between passes
    link_bytes_per_ns: int  # between two ranks
    link_latency_ns: int  # to start a send and to wait for it


# A100s on NVLink, in round figures. A fused file does not depend on the device, so `optimize` uses this.
REFERENCE = CostModel(
    launch_ns=2500,
    memory_bytes_per_ns=1500,
    gemm_flops_per_ns=150_000,
    instructions_per_ns=10_000,
    operand_stall_ns_per_k=5,
    longest_operand_stall_ns=8000,
    reduction_ns=200,
    longest_persistent_row=16384,
    link_bytes_per_ns=240,
    link_latency_ns=2500,
)


def traffic(
    kernel: Kernel, size_of: SizeOf, stored_as: Callable[[Tensor], DataType] = lambda x: x.dtype
) -> int:
    """Bytes moved if each element that is needed is read once and each result written once."""
    if isinstance(kernel, TransferKernel):
        return sum(size_of(x.length) * byte_size(x.tensor.dtype) for x in (*kernel.sent, *kernel.received))
    moved = 0
    for accesses in (kernel.usual_reads, kernel.stores):
        touched: dict[Tensor, int] = {}
        for x in accesses:
            touched[x.tensor] = touched.get(x.tensor, 0) + size_of(extent_of(variables_of(*x.index)))
        moved += sum(min(count, size_of(x.size)) * stored_as(x).bitwidth // 8 for x, count in touched.items())
    return moved


def _instructions(scalar: Scalar) -> int:
    if isinstance(scalar, Apply):
        return 1 if scalar.function in _ONE_INSTRUCTION else _LIBRARY_CALL
    return _CACHED_LOAD if isinstance(scalar, Read) else 0


def instructions_per_point(kernel: Kernel, work: Work) -> int:
    supplied = set(kernel.supplied)
    return sum(_instructions(x) for x in walk(work.scalars, supplied.__contains__) if x not in supplied)


def scalar_instructions(kernel: Kernel, size_of: SizeOf) -> int:
    """A rough count of the scalar work in prologues and epilogues, recomputation included."""
    return sum(
        size_of(extent_of(work.axes) * work.repeats) * instructions_per_point(kernel, work)
        for work in kernel.work
    )


def instructions_beside_products(kernel: Kernel, size_of: SizeOf) -> int:
    """`scalar_instructions` without the loads of GEMM operands, which a peak rate allows for."""
    loads = (
        size_of(extent_of(work.axes) * work.repeats) * _CACHED_LOAD
        for work in kernel.operand_work
        for x in walk(work.scalars)
        if isinstance(x, Read)
    )
    scores = (
        extent_of(kernel.batch, kernel.queries, kernel.keys) if isinstance(kernel, AttentionKernel) else 0
    )
    return scalar_instructions(kernel, size_of) - sum(loads) + _SOFTMAX * size_of(scores)


def seconds(kernel: Kernel, size_of: SizeOf, model: CostModel) -> float:
    """A run-time estimate that is good enough to compare a fused kernel with its pieces."""
    memory_ns = traffic(kernel, size_of) / model.memory_bytes_per_ns
    total_ns = (
        model.launch_ns
        + memory_ns
        + scalar_instructions(kernel, size_of) / model.instructions_per_ns
        + size_of(kernel.gemm_flops) / model.gemm_flops_per_ns
    )
    if isinstance(kernel, GemmKernel) and not all(map(as_plain_load, kernel.operands)):
        stall_ns = size_of(extent_of(kernel.k)) * model.operand_stall_ns_per_k
        total_ns += min(stall_ns, model.longest_operand_stall_ns)
    if isinstance(kernel, ReduceKernel):
        total_ns += len(kernel.reductions) * model.reduction_ns
        has_second_pass = uses_results(values_of(kernel.element_stores), kernel.reductions)
        if has_second_pass and size_of(extent_of(kernel.columns)) > model.longest_persistent_row:
            total_ns += memory_ns / 2  # the input is read again
    return total_ns * 1e-9
