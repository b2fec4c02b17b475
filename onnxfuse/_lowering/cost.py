"""How much a kernel moves and computes at given sizes."""

from collections.abc import Callable

from onnxfuse._lowering.kernels import Kernel, Work, extent_of
from onnxfuse._ops.dtypes import byte_size
from onnxfuse._ops.scalar import Apply, Read, Scalar, walk
from onnxfuse._symbolic.expression import Dim, variables_of

Sample = Callable[[Dim], int]

_ARITHMETIC = {"add", "sub", "mul", "neg", "abs", "min", "max", "floor", "ceil", "rint", "cast"}
_LOGIC = {"less", "less_equal", "equal", "and", "or", "xor", "not", "select"}
_ONE_INSTRUCTION = _ARITHMETIC | _LOGIC
_LIBRARY_CALL, _CACHED_LOAD = 12, 4


def traffic(kernel: Kernel, sample: Sample) -> int:
    """Bytes moved if each element that is needed is read once and each output written once."""
    touched = dict.fromkeys(kernel.inputs, 0)
    for read in kernel.reads:
        touched[read.tensor] += sample(extent_of(variables_of(*read.index)))
    reading = sum(
        min(count, sample(tensor.size)) * byte_size(tensor.dtype) for tensor, count in touched.items()
    )
    return reading + sum(sample(tensor.size) * byte_size(tensor.dtype) for tensor in kernel.outputs)


def _instructions(scalar: Scalar) -> int:
    if isinstance(scalar, Apply):
        return 1 if scalar.function in _ONE_INSTRUCTION else _LIBRARY_CALL
    return _CACHED_LOAD if isinstance(scalar, Read) else 0


def instructions_per_point(kernel: Kernel, work: Work) -> int:
    supplied = set(kernel.supplied)
    return sum(_instructions(x) for x in walk(work.scalars, supplied.__contains__) if x not in supplied)


def scalar_instructions(kernel: Kernel, sample: Sample) -> int:
    """A rough count of the work in the hooks, in which recomputing a value shows."""
    return sum(sample(extent_of(work.axes)) * instructions_per_point(kernel, work) for work in kernel.work)
