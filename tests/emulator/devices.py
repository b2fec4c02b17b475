"""Run a CUDA kernel called `k` on the emulator or on a GPU, through one interface.

Arrays are passed as pointers and updated in place. NumPy scalars are passed by value.
"""

from dataclasses import replace

import numpy as np
import pytest

from onnxfuse._emulator import Machine, Pointer, TensorMap
from onnxfuse._toolchain import compile_cuda


def kernel(parameters, body, preamble=""):
    """Source in which `t` is the thread's index in its block, and `b` the block's."""
    return f"""{preamble}
    extern "C" __global__ void k({parameters}) {{
        const int t = threadIdx.x, b = blockIdx.x;
        {body}
    }}"""


def upload(machine, array, writable=True):
    address = machine.allocate(array.nbytes)
    machine.write(address, array)
    return Pointer(address, array.nbytes, writable)


def download(machine, pointer, dtype):
    return machine.read(pointer.address, pointer.nbytes).view(dtype)


def constant(array):
    array.flags.writeable = False
    return array


def tensor_map(array, box, swizzle_bytes=0, rounds_to_tf32=False):
    """It holds the array itself until it is passed. `box` is in the array's order of axes."""
    return TensorMap(
        array,
        array.itemsize,
        array.shape[::-1],
        array.strides[-2::-1],
        box[::-1],
        swizzle_bytes,
        rounds_to_tf32,
    )


def emulate_ptx(
    ptx, *arguments, grid=(1, 1, 1), block=(32, 1, 1), shared_bytes=0, dependent=False, **options
):
    """An array that is not writeable is passed as constant."""
    machine = Machine(**options)

    def on_device(argument):
        if isinstance(argument, TensorMap):
            return replace(argument, tensor=on_device(argument.tensor))
        if not isinstance(argument, np.ndarray):
            return argument
        writable = argument.flags.writeable
        return replace(upload(machine, argument, writable), constant=not writable)

    passed = list(map(on_device, arguments))
    counters = machine.launch(machine.load(ptx), grid, block, passed, shared_bytes, dependent)
    for array, pointer in zip(arguments, passed, strict=True):
        if isinstance(array, TensorMap):
            array, pointer = array.tensor, pointer.tensor
        if isinstance(array, np.ndarray) and array.flags.writeable:
            array[...] = download(machine, pointer, array.dtype).reshape(array.shape)
    return counters


def emulate(source, *arguments, arch="sm_80", **options):
    return emulate_ptx(compile_cuda(source, arch).ptx, *arguments, arch=arch, **options)


def run_on_gpu(source, *arguments, arch="sm_80", grid=(1, 1, 1), block=(32, 1, 1), shared_bytes=0):
    """Here `arch` is the oldest architecture that will do."""
    import cupy

    capability = cupy.cuda.Device().compute_capability
    if int(capability) < int(arch.removeprefix("sm_")):
        pytest.skip(f"needs {arch}")
    cubin_path = compile_cuda(source, f"sm_{capability}").cubin_path
    function = cupy.RawModule(path=str(cubin_path)).get_function("k")
    if shared_bytes:
        function.max_dynamic_shared_size_bytes = shared_bytes
    # As bytes, because CuPy does not know every type that NumPy can be taught.
    passed = [
        cupy.asarray(each.reshape(-1).view(np.uint8)) if isinstance(each, np.ndarray) else each
        for each in arguments
    ]
    function(grid, block, tuple(passed), shared_mem=shared_bytes)
    cupy.cuda.Device().synchronize()
    for array, on_device in zip(arguments, passed, strict=True):
        if isinstance(array, np.ndarray):
            array[...] = on_device.get().view(array.dtype).reshape(array.shape)


_C_TYPES = {1: "unsigned char", 2: "unsigned short", 4: "unsigned", 8: "unsigned long long"}
_CONSTRAINTS = {2: "h", 4: "r", 8: "l"}


def apply_instruction(run, text, result_type, *inputs, **options):
    """Apply PTX elementwise. In `text`, %0 is the result and %1 onward are the inputs."""
    result = np.zeros(len(inputs[0]), result_type)
    arrays = [result, *inputs]
    parameters = ", ".join(f"{_C_TYPES[array.itemsize]}* x{number}" for number, array in enumerate(arrays))
    bound = [f'{_CONSTRAINTS[array.itemsize]}"(x{number}[i])' for number, array in enumerate(arrays)]
    sources = ", ".join(f'"{operand}' for operand in bound[1:])
    body = f'for (int i = t; i < {result.size}; i += 32) asm("{{ {text}; }}" : "={bound[0]} : {sources});'
    run(kernel(parameters, body), *arrays, **options)
    return result


def assert_same_bits(actual, expected):
    """Zeros must agree in sign. Any NaN matches any other."""
    expected = np.asarray(expected, actual.dtype)
    unsigned = f"u{actual.itemsize}"
    with np.errstate(invalid="ignore"):
        both_nan = (actual != actual) & (expected != expected)
    wrong = np.flatnonzero((actual.view(unsigned) != expected.view(unsigned)) & ~both_nan)
    assert wrong.size == 0, f"at {wrong[:5]}: {actual.flat[wrong[:5]]} != {expected.flat[wrong[:5]]}"
