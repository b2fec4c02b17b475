"""Triton's kernel for a case, at the tile, warps, stages and split-K of ours."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from benchmarks.triton import peer_gemm, peer_others
from benchmarks.triton.ours import LaunchConfig
from benchmarks.triton.side import Side
from benchmarks.workloads.attention import Attention
from benchmarks.workloads.gemm import GeluGemm, Int4Gemm
from benchmarks.workloads.graph import Feeds
from benchmarks.workloads.memory_bound import PointwiseChain, ResidualLayerNorm, RowSum, Softmax, Transpose
from onnxfuse._emulator import Machine, Pointer, TensorMap
from onnxfuse._targets.cuda.arch import GpuArch
from onnxfuse._targets.cuda.codegen.gemm.problem import K_TILE_BYTES, Mainloop

_TYPES = {"float16": "fp16", "float32": "fp32", "int8": "i8", "int32": "i32"}
_GEMV_LOAD_BYTES = 128  # that a thread has in flight, as in ours


class _TmaOperand(NamedTuple):
    array: np.ndarray
    box: tuple[int, int]


@dataclass
class _Launch:
    function: Any
    arguments: list[np.ndarray | _TmaOperand | np.int32]
    constants: dict[str, Any]
    stages: int = 1


def peer_side(workload: Any, tensors: Feeds, y: np.ndarray, ours: LaunchConfig, arch: GpuArch) -> Side:
    """`tensors` are the feeds and the weights, and `y` is like the output."""
    launch = _launch(workload, tensors, y, ours)
    compiled, machine = _compiled(launch, ours.threads // 32, arch), Machine(arch.arch, checks=False)

    def uploaded(array: np.ndarray) -> Pointer:
        machine.write(address := machine.allocate(array.nbytes), array)
        return Pointer(address, array.nbytes, True)

    output, arguments = uploaded(y), list[Any]()
    for x in launch.arguments:
        if isinstance(x, _TmaOperand):
            shape, width = x.array.shape, x.array.itemsize
            described = TensorMap(
                uploaded(x.array), width, shape[::-1], (shape[1] * width,), x.box[::-1], K_TILE_BYTES, False
            )
            arguments += [described, *np.int32(shape), *np.int64([shape[1], 1])]
        else:
            arguments.append(x if np.isscalar(x) else output if x is y else uploaded(x))
    ptx = compiled.asm["ptx"]
    arguments += [Pointer(0, 0)] * (ptx.count(".param .") - len(arguments))  # Triton's own scratch pointers
    cubin = next(Path(x) for x in compiled.metadata_group.values() if x.endswith(".cubin"))
    return Side(machine, ptx, cubin, ours.grid, ours.threads, compiled.metadata.shared, arguments, output)


def _compiled(launch: _Launch, warps: int, arch: GpuArch) -> Any:
    types = [
        f"tensordesc<{_TYPES[x.array.dtype.name]}[{x.box[0]},{x.box[1]}]>"
        if isinstance(x, _TmaOperand)
        else "*" * (not np.isscalar(x)) + _TYPES[x.dtype.name]
        for x in launch.arguments
    ]
    signature = dict(
        zip(launch.function.arg_names, types + ["constexpr"] * len(launch.constants), strict=True)
    )
    aligned = {(place,): [["tt.divisibility", 16]] for place, x in enumerate(types) if x.startswith("*")}
    return triton.compile(
        ASTSource(launch.function, signature, launch.constants, aligned),
        target=GPUTarget("cuda", arch.capability, 32),
        options={"num_warps": warps, "num_stages": launch.stages},
    )


def _launch(workload: Any, tensors: Feeds, y: np.ndarray, ours: LaunchConfig) -> _Launch:
    x, config = tensors.get("x"), ours.config
    match workload:
        case Attention(length=length, head_dim=head, is_causal=is_causal):
            constants = {
                "LENGTH": length,
                "HEAD": head,
                "BM": config.queries,
                "BN": config.keys,
                "CAUSAL": is_causal,
            }
            return _Launch(
                peer_others.attention,
                [tensors["query"], tensors["key"], tensors["value"], y, np.int32(length // config.queries)],
                constants,
                2,
            )
        case ResidualLayerNorm(columns=columns):
            arguments = [x, tensors["residual"], tensors["norm.weight"], tensors["norm.bias"], y]
            constants = {"N": columns, "BM": config.rows, "BN": triton.next_power_of_2(columns)}
            return _Launch(peer_others.layer_norm, arguments, constants)
        case Softmax(columns=columns):
            return _Launch(peer_others.softmax, [x, y], {"N": columns, "BM": config.rows})
        case RowSum(rows=rows, columns=columns):
            splits, arguments = (
                ours.grid[1],
                [x, y, np.zeros(math.prod(ours.grid), np.float32), np.zeros(rows, np.int32)],
            )
            constants = {
                "N": columns,
                "BN": config.threads_per_row * config.width,
                "SPLITS": splits,
                "PADDED_SPLITS": triton.next_power_of_2(splits),
            }
            return _Launch(peer_others.split_row_sum, arguments, constants)
        case PointwiseChain(columns=columns):
            constants = {"N": columns, "BLOCK": x.size // ours.grid[0]}
            return _Launch(peer_others.pointwise_chain, [x, tensors["gate"], tensors["shift"], y], constants)
        case Transpose(rows=rows, columns=columns):
            points = x.size // ours.grid[0]
            height = 1 << points.bit_length() // 2
            return _Launch(
                peer_others.transpose, [x, y], {"M": rows, "N": columns, "BM": height, "BN": points // height}
            )
    launch = _gemm(workload, tensors, y, ours)
    k = launch.constants.get("K") or workload.inputs * workload.kernel**2
    return replace(launch, arguments=[*launch.arguments, np.int32(k // launch.constants["BK"])])


def _gemm(workload: Any, tensors: Feeds, y: np.ndarray, ours: LaunchConfig) -> _Launch:
    x, config, splits, columns = tensors["x"], ours.config, ours.splits, y.shape[-1]
    partials = np.zeros(
        math.prod(ours.grid) * config.tile_m * config.tile_n if splits > 1 else 4,
        np.int32 if x.dtype == np.int8 else np.float32,
    )
    rest = [y, partials, np.zeros(ours.grid[0], np.int32)]
    if isinstance(workload, Int4Gemm):
        values = (tensors["quantized"].astype(np.int8).T + 8).astype(np.uint8, order="C")
        words = (values[:, 0::2] | values[:, 1::2] << 4).view(np.int32)
        tile_k = 2 * _GEMV_LOAD_BYTES * ours.threads // config.tile_n
        constants = {
            "N": columns,
            "K": x.size,
            "GROUP": workload.GROUP,
            "BN": config.tile_n,
            "BK": math.gcd(tile_k, x.size),
            "SPLITS": splits,
        }
        return _Launch(peer_gemm.gemv_int4, [x, words, tensors["scales"].T.copy(), *rest], constants)
    weight = next(values for name, values in tensors.items() if name.endswith("weight"))
    weight = np.ascontiguousarray(weight.T if weight.ndim == 2 else weight.transpose(0, 2, 3, 1)).reshape(
        columns, -1
    )
    bias = next((values for name, values in tensors.items() if name.endswith("bias")), None)
    epilogue = "scale" if bias is None else "gelu" if isinstance(workload, GeluGemm) else "relu"
    rows, k, rest = (
        y.size // columns,
        weight.shape[1],
        [np.zeros(1, np.float32) if bias is None else bias, *rest],
    )
    if config.mainloop is Mainloop.GEMV:
        tile_k = math.gcd(_GEMV_LOAD_BYTES * ours.threads // config.tile_n // x.itemsize, k)
        constants = {
            "N": columns,
            "K": k,
            "BN": config.tile_n,
            "BK": tile_k,
            "SPLITS": splits,
            "EPILOGUE": epilogue,
        }
        return _Launch(peer_gemm.gemv, [x, weight, *rest], constants)
    tile_k = K_TILE_BYTES // x.itemsize
    tile = {"BM": config.tile_m, "BN": config.tile_n, "BK": tile_k, "SPLITS": splits, "EPILOGUE": epilogue}
    launch = _Launch(
        peer_gemm.matmul, [x, weight, *rest], {"M": rows, "N": columns, "K": k, **tile}, config.stages
    )
    if x.size != rows * k:
        window = {
            "SIZE": workload.size,
            "CHANNELS": workload.inputs,
            "TAPS": workload.kernel,
            "STRIDE": workload.stride,
        }
        return replace(
            launch, function=peer_gemm.convolution, constants={"M": rows, "N": columns, **window, **tile}
        )
    if config.mainloop is Mainloop.WGMMA:
        operands = [
            _TmaOperand(x.reshape(rows, k), (config.tile_m, tile_k)),
            _TmaOperand(weight, (config.tile_n, tile_k)),
        ]
        return replace(launch, function=peer_gemm.matmul_by_tma, arguments=[*operands, *rest])
    return launch
