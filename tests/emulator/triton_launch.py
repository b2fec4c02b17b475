"""Compile a Triton or Gluon kernel with no GPU, and launch it on the emulator as Triton's driver would."""

from dataclasses import replace

import numpy as np

from onnxfuse._emulator import Pointer, TensorMap
from tests.emulator.devices import emulate_ptx

_TYPES = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "int32": "i32"}
_TYPES |= {"int8": "i8", "float8_e4m3fn": "fp8e4nv", "float8_e5m2": "fp8e5"}
_SWIZZLE_BYTES = (0, 32, 64, 128)


def _type_of(argument, layout):
    if not isinstance(argument, TensorMap):
        return "*" * isinstance(argument, np.ndarray) + _TYPES[argument.dtype.name]
    block = f"{_TYPES[argument.tensor.dtype.name]}[{argument.box[1]},{argument.box[0]}]"
    mode = f"_im2col<{block},input_rank={argument.tensor.ndim}" if argument.im2col else f"<{block}"
    return f"tensordesc{mode}{f',{layout!r}' if layout else ''}>"


def _as_passed(arguments, descriptions):
    """The compiler chooses a tensor map's box and swizzle, and its tensor's shape and strides follow it."""
    for argument in arguments:
        if not isinstance(argument, TensorMap):
            yield argument
            continue
        chosen, array = next(descriptions), argument.tensor
        box = tuple(chosen["block_size"][::-1])
        yield replace(argument, box=box, swizzle_bytes=_SWIZZLE_BYTES[chosen["swizzle"]])
        yield from (*np.int32(array.shape), *np.int64(array.strides) // array.itemsize)


def launch(function, grid, arguments, capability=80, *, layout=None, options=(), edit=str, **constants):
    """Returns the PTX, which `edit` may change first. `layout` is a Gluon kernel's, for its tensor maps."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource
    from triton.experimental.gluon._runtime import GluonASTSource

    types = [_type_of(each, layout) for each in arguments]
    signature = dict(zip(function.arg_names, types + ["constexpr"] * len(constants), strict=True))
    aligned = {
        (number,): [["tt.divisibility", 16]]
        for number, each in enumerate(arguments)
        if isinstance(each, np.ndarray) or (isinstance(each, np.int32) and each % 16 == 0)
    }
    compiled = triton.compile(
        (GluonASTSource if function.is_gluon() else ASTSource)(function, signature, constants, aligned),
        target=GPUTarget("cuda", capability, 32),
        options={"num_warps": 4, "num_stages": 3, **dict(options)},
    )
    ptx, metadata = edit(compiled.asm["ptx"]), compiled.metadata
    arguments = list(_as_passed(arguments, iter(metadata.tensordesc_meta or ())))
    scratch = [Pointer(0, 0)] * (ptx.count(".param .") - len(arguments))  # Triton appends these itself.
    emulate_ptx(
        ptx,
        *arguments,
        *scratch,
        grid=(grid[0] * metadata.num_ctas, *grid[1:]),
        block=(32 * metadata.num_warps, 1, 1),
        shared_bytes=metadata.shared,
        dependent=metadata.launch_pdl,
        arch=f"sm_{capability}",
    )
    return ptx
