"""Triton's kernel for a case, at the tile, warps, stages and split of ours."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from benchmarks.triton import peer_products, peer_rows
from benchmarks.triton.side import Side
from benchmarks.workloads import gemm as merged_workloads
from benchmarks.workloads import kernels as workloads
from benchmarks.workloads.kernels import Feeds
from onnxfuse._codegen.launch import KernelCall
from onnxfuse._emulator import Machine, Pointer, TensorMap
from onnxfuse._targets.cuda.arch import GpuArch
from onnxfuse._targets.cuda.codegen.gemm.config import SLAB_BYTES

_TYPES = {"float16": "fp16", "float32": "fp32", "int8": "i8", "int32": "i32"}
_THIN_LOAD_BYTES = 128  # that a thread has in flight, as in ours


class _Boxed(NamedTuple):
    array: np.ndarray
    box: tuple[int, int]


@dataclass
class _Launch:
    function: Any
    arguments: list[np.ndarray | _Boxed | np.int32]
    constants: dict[str, Any]
    stages: int = 1


def peer_side(workload: Any, tensors: Feeds, y: np.ndarray, call: KernelCall, target: GpuArch) -> Side:
    """`tensors` are the feeds and the weights, and `y` is like the output."""
    launch = _launch(workload, tensors, y, call)
    compiled, machine = _compiled(launch, call.threads // 32, target), Machine(target.arch, checks=False)

    def uploaded(array: np.ndarray) -> Pointer:
        machine.write(address := machine.allocate(array.nbytes), array)
        return Pointer(address, array.nbytes, True)

    output, arguments = uploaded(y), list[Any]()
    for x in launch.arguments:
        if isinstance(x, _Boxed):
            shape, width = x.array.shape, x.array.itemsize
            described = TensorMap(
                uploaded(x.array), width, shape[::-1], (shape[1] * width,), x.box[::-1], SLAB_BYTES, False
            )
            arguments += [described, *np.int32(shape), *np.int64([shape[1], 1])]
        else:
            arguments.append(x if np.isscalar(x) else output if x is y else uploaded(x))
    ptx = compiled.asm["ptx"]
    arguments += [Pointer(0, 0)] * (ptx.count(".param .") - len(arguments))  # Triton's own scratch pointers
    cubin = next(Path(x) for x in compiled.metadata_group.values() if x.endswith(".cubin"))
    return Side(machine, ptx, cubin, call.grid, call.threads, compiled.metadata.shared, arguments, output)


def _compiled(launch: _Launch, warps: int, target: GpuArch) -> Any:
    types = [
        f"tensordesc<{_TYPES[x.array.dtype.name]}[{x.box[0]},{x.box[1]}]>"
        if isinstance(x, _Boxed)
        else "*" * (not np.isscalar(x)) + _TYPES[x.dtype.name]
        for x in launch.arguments
    ]
    signature = dict(
        zip(launch.function.arg_names, types + ["constexpr"] * len(launch.constants), strict=True)
    )
    aligned = {(place,): [["tt.divisibility", 16]] for place, x in enumerate(types) if x.startswith("*")}
    return triton.compile(
        ASTSource(launch.function, signature, launch.constants, aligned),
        target=GPUTarget("cuda", target.capability, 32),
        options={"num_warps": warps, "num_stages": launch.stages},
    )


def _launch(workload: Any, tensors: Feeds, y: np.ndarray, call: KernelCall) -> _Launch:
    x, schedule = tensors.get("x"), call.choice and call.choice.schedule
    match workload:
        case workloads.Attention(length=length, head_size=head, is_causal=is_causal):
            constants = {
                "LENGTH": length,
                "HEAD": head,
                "BM": schedule.queries,
                "BN": schedule.keys,
                "CAUSAL": is_causal,
            }
            return _Launch(
                peer_rows.attention,
                [tensors["query"], tensors["key"], tensors["value"], y, np.int32(length // schedule.queries)],
                constants,
                2,
            )
        case workloads.ResidualLayerNorm(columns=columns):
            arguments = [x, tensors["residual"], tensors["norm.weight"], tensors["norm.bias"], y]
            constants = {"N": columns, "BM": schedule.rows, "BN": triton.next_power_of_2(columns)}
            return _Launch(peer_rows.layer_norm, arguments, constants)
        case workloads.Softmax(columns=columns):
            return _Launch(peer_rows.softmax, [x, y], {"N": columns, "BM": schedule.rows})
        case workloads.RowSum(rows=rows, columns=columns):
            splits, arguments = (
                call.grid[1],
                [x, y, np.zeros(math.prod(call.grid), np.float32), np.zeros(rows, np.int32)],
            )
            constants = {
                "N": columns,
                "BN": schedule.team * schedule.width,
                "SPLITS": splits,
                "PADDED_SPLITS": triton.next_power_of_2(splits),
            }
            return _Launch(peer_rows.row_sum, arguments, constants)
        case workloads.PointwiseChain(columns=columns):
            constants = {"N": columns, "BLOCK": x.size // call.grid[0]}
            return _Launch(peer_rows.pointwise_chain, [x, tensors["gate"], tensors["shift"], y], constants)
        case workloads.Transpose(rows=rows, columns=columns):
            points = x.size // call.grid[0]
            height = 1 << points.bit_length() // 2
            return _Launch(
                peer_rows.transpose, [x, y], {"M": rows, "N": columns, "BM": height, "BN": points // height}
            )
    launch = _product(workload, tensors, y, call)
    depth = launch.constants.get("K") or workload.inputs * workload.kernel**2
    return replace(launch, arguments=[*launch.arguments, np.int32(depth // launch.constants["BK"])])


def _product(workload: Any, tensors: Feeds, y: np.ndarray, call: KernelCall) -> _Launch:
    x, (tiling, splits), columns = tensors["x"], call.choice, y.shape[-1]
    partials = np.zeros(
        math.prod(call.grid) * tiling.tile_m * tiling.tile_n if splits > 1 else 4,
        np.int32 if x.dtype == np.int8 else np.float32,
    )
    rest = [y, partials, np.zeros(call.grid[0], np.int32)]
    if isinstance(workload, merged_workloads.Int4Product):
        codes = (tensors["codes"].astype(np.int8).T + 8).astype(np.uint8, order="C")
        words = (codes[:, 0::2] | codes[:, 1::2] << 4).view(np.int32)
        step = 2 * _THIN_LOAD_BYTES * call.threads // tiling.tile_n
        constants = {
            "N": columns,
            "K": x.size,
            "GROUP": workload.GROUP,
            "BN": tiling.tile_n,
            "BK": math.gcd(step, x.size),
            "SPLITS": splits,
        }
        return _Launch(peer_products.one_token_int4, [x, words, tensors["scales"].T.copy(), *rest], constants)
    weight = next(values for name, values in tensors.items() if name.endswith("weight"))
    weight = np.ascontiguousarray(weight.T if weight.ndim == 2 else weight.transpose(0, 2, 3, 1)).reshape(
        columns, -1
    )
    bias = next((values for name, values in tensors.items() if name.endswith("bias")), None)
    epilogue = "scale" if bias is None else "gelu" if isinstance(workload, workloads.Matmul) else "relu"
    rows, depth, rest = (
        y.size // columns,
        weight.shape[1],
        [np.zeros(1, np.float32) if bias is None else bias, *rest],
    )
    if tiling.loop == "thin":
        step = math.gcd(_THIN_LOAD_BYTES * call.threads // tiling.tile_n // x.itemsize, depth)
        constants = {
            "N": columns,
            "K": depth,
            "BN": tiling.tile_n,
            "BK": step,
            "SPLITS": splits,
            "EPILOGUE": epilogue,
        }
        return _Launch(peer_products.one_token, [x, weight, *rest], constants)
    step = SLAB_BYTES // x.itemsize
    tile = {"BM": tiling.tile_m, "BN": tiling.tile_n, "BK": step, "SPLITS": splits, "EPILOGUE": epilogue}
    launch = _Launch(
        peer_products.matmul, [x, weight, *rest], {"M": rows, "N": columns, "K": depth, **tile}, tiling.stages
    )
    if x.size != rows * depth:
        window = {
            "SIZE": workload.size,
            "CHANNELS": workload.inputs,
            "TAPS": workload.kernel,
            "STRIDE": workload.stride,
        }
        return replace(
            launch, function=peer_products.convolution, constants={"M": rows, "N": columns, **window, **tile}
        )
    if tiling.loop == "wgmma":
        boxed = [_Boxed(x.reshape(rows, depth), (tiling.tile_m, step)), _Boxed(weight, (tiling.tile_n, step))]
        return replace(launch, function=peer_products.matmul_by_tma, arguments=[*boxed, *rest])
    return launch
