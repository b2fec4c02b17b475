"""The trials, in parts, most valuable first.

Each workload comes at a size that fills a GPU, and at one that the emulator finishes quickly.
"""

import enum
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from benchmarks.workloads.attention import Attention, DecodeAttention
from benchmarks.workloads.case import Case, Workload
from benchmarks.workloads.convolution import (
    AveragePooling,
    Convolution,
    InstanceNormConvolution,
    MaxPooling,
    PlainConvolution,
)
from benchmarks.workloads.gemm import (
    Fp8Gemm,
    GatedGemm,
    GeluGemm,
    HeadNormGemm,
    Int4Gemm,
    Int8ActivationsGemm,
    Int8Gemm,
    PlainGemm,
)
from benchmarks.workloads.language import Sizes
from benchmarks.workloads.memory_bound import PointwiseChain, ResidualLayerNorm, RowSum, Softmax, Transpose
from benchmarks.workloads.models import BERT_BASE, VIT_BASE, Bert, DecoderStep, ResNet, Vit
from onnxfuse._targets.cuda.arch import Family


class Peer(enum.Enum):
    CUBLAS = "cuBLAS"
    SDPA = "SDPA"  # each of its backends
    EAGER = "PyTorch"
    COMPILED = "torch.compile"


class Trial(NamedTuple):
    case: Case
    peer: Peer | Family  # a family stands for our own kernels without it
    bound: float | None  # the least speed, as a multiple of the peer's


# The name, the kinds of arithmetic, the workload for a GPU and the one for the emulator.
Row = tuple[str, str, Workload, Workload]

_SMALL_DECODER = Sizes(layers=30, heads=9, head_dim=64, inner=1536, vocabulary=49152, positions=8192)
_TINY = Sizes(layers=1, heads=2, head_dim=32, inner=64, vocabulary=99, positions=32)

_BERT = Bert(BERT_BASE, 1, 128), Bert(_TINY, 1, 19)
_VIT = Vit(VIT_BASE, 1, 224), Vit(replace(_TINY, positions=5), 1, 32)
_RESNET = ResNet((3, 4, 6, 3), 64, 1, 224), ResNet((1, 1), 8, 1, 32)
_DECODER = DecoderStep(_SMALL_DECODER, 3, 1, 512), DecoderStep(_TINY, 1, 1, 19)
_MODELS = {"bert-base": _BERT, "vit-base": _VIT, "resnet-50": _RESNET}

# A family is selected only by a problem that fills the GPU, so the small ones are planned for so few SMs.
FEW_MULTIPROCESSORS = 2
# No size is a multiple of its tile.
_GEMM = GeluGemm(4000, 4040, 2056), GeluGemm(500, 328, 584)
_ATTENTION = Attention(4, 16, 2000, 128), Attention(1, 2, 300, 64)
_CAUSAL = Attention(4, 16, 2000, 64, is_causal=True), Attention(1, 2, 300, 64, is_causal=True)
_CONVOLUTION = Convolution(31, 28, 128, 128, 3), Convolution(3, 13, 128, 128, 3)
_STRIDED = Convolution(31, 28, 256, 256, 3, 2), Convolution(5, 13, 64, 128, 3, 2)
_BYTES: list[Row] = [
    ("matmul int8", "tf32", Int8Gemm(4000, 4048, 2064), Int8Gemm(500, 336, 592)),
    ("matmul e4m3", "tf32", Fp8Gemm(4000, 4048, 2064), Fp8Gemm(500, 336, 592)),
]
# At these precisions TMA loads only the activations between two kernels, since an input needs converting.
_HALVES = "fp16-precision bf16-precision"
# Of the last layer only the class token is computed, so it takes two.
_LAYER = (
    Vit(replace(VIT_BASE, layers=2, positions=1025), 15, 512),
    Vit(replace(VIT_BASE, layers=2, heads=2, inner=512, positions=226), 2, 240),
)
_BLOCKS = ResNet((1, 1), 64, 31, 224), ResNet((1, 1), 64, 2, 52)
_FAMILIES: dict[Family, list[Row]] = {
    Family.PERSISTENT_GEMM: [("matmul", "fp32 tf32 fp16", *_GEMM), ("vit layer", _HALVES, *_LAYER), *_BYTES],
    Family.CLUSTER_MULTICAST: [("matmul", "tf32 fp16", *_GEMM), ("vit layer", _HALVES, *_LAYER), *_BYTES],
    Family.SPECIALIZED_ATTENTION: [
        ("attention", "fp16", *_ATTENTION),
        ("attention causal", "fp16", *_CAUSAL),
        ("vit layer", _HALVES, *_LAYER),
    ],
    Family.IM2COL: [
        ("conv 3x3", "fp32 tf32 fp16", *_CONVOLUTION),
        ("conv strided", "fp16", *_STRIDED),
        ("resnet blocks", _HALVES, *_BLOCKS),
    ],
    Family.WGMMA: [("matmul", f"tf32 {_HALVES}", *_GEMM), ("attention", _HALVES, *_ATTENTION)],
    Family.DEPENDENT_LAUNCH: [("bert-base", f"fp32 tf32 {_HALVES}", *_BERT)],
}
_GEMMS: list[Row] = [
    ("matmul 4096", "fp16 tf32 fp32", PlainGemm(4096, 4096, 4096), PlainGemm(160, 128, 96)),
    ("matmul 4096 e4m3", "tf32", Fp8Gemm(4096, 4096, 4096), Fp8Gemm(160, 128, 96)),
    ("matmul 8192", "fp16", PlainGemm(8192, 8192, 8192), PlainGemm(160, 128, 96)),
]
_ATTENTIONS: list[Row] = [
    (
        f"attention 4096 head {head}{' causal' * is_causal}",
        "fp16",
        Attention(2, 16, 4096, head, is_causal=is_causal),
        Attention(1, 1, 200 if is_causal else 80, head, is_causal=is_causal),
    )
    for head in (128, 64)
    for is_causal in (False, True)
]
_KERNELS: list[Row] = [
    ("matmul one token", "tf32 fp16", PlainGemm(1, 11008, 4096), PlainGemm(1, 72, 1024)),
    ("matmul one token int4", "fp16", Int4Gemm(1, 11008, 4096), Int4Gemm(1, 72, 1024)),
    ("matmul int4 by int8", "fp32", Int8ActivationsGemm(2048, 4096, 4096), Int8ActivationsGemm(70, 72, 160)),
    ("matmul large", "tf32 fp16 fp32", GeluGemm(4096, 4096, 4096), GeluGemm(160, 128, 96)),
    ("matmul fed weight", "tf32 fp16 fp32", GeluGemm(4096, 4096, 4096, True), GeluGemm(160, 128, 96, True)),
    ("matmul bert up", "tf32 fp16 fp32", GeluGemm(4096, 3072, 768), GeluGemm(96, 128, 96)),
    ("matmul bert batch 1", "tf32 fp16 fp32", GeluGemm(128, 768, 3072), GeluGemm(16, 128, 96)),
    ("matmul ragged", "tf32 fp16", GeluGemm(1001, 1003, 999, True), GeluGemm(37, 43, 29, True)),
    ("matmul split-k", "tf32 fp16", GeluGemm(64, 128, 32768), GeluGemm(16, 32, 4096)),
    ("matmul gated", "tf32 fp16", GatedGemm(4096, 4096, 1024), GatedGemm(40, 72, 96)),
    ("matmul head norm", "tf32 fp16", HeadNormGemm(4096, 4096, 1024), HeadNormGemm(40, 128, 96)),
    ("matmul int8", "tf32", Int8Gemm(4096, 4096, 4096), Int8Gemm(40, 72, 160)),
    (
        "conv instance norm",
        "tf32 fp16",
        InstanceNormConvolution(8, 64, 128, 128, 3),
        InstanceNormConvolution(2, 9, 32, 32, 3),
    ),
    (
        "conv plain",
        "tf32 fp16 fp32",
        PlainConvolution(32, 28, 128, 128, 3),
        PlainConvolution(2, 9, 32, 32, 3),
    ),
    ("conv 3x3", "tf32 fp16 fp32", Convolution(32, 28, 128, 128, 3), Convolution(2, 9, 32, 32, 3)),
    ("conv 1x1", "tf32 fp16", Convolution(32, 14, 1024, 256, 1), Convolution(2, 7, 64, 32, 1)),
    ("conv strided", "tf32 fp16", Convolution(32, 28, 256, 256, 3, 2), Convolution(2, 9, 32, 32, 3, 2)),
    ("conv stem", "tf32 fp16", Convolution(32, 224, 3, 64, 7, 2), Convolution(1, 21, 3, 16, 7, 2)),
    ("depthwise", "fp32 fp16", Convolution(32, 56, 144, 144, 3, 1, 144), Convolution(2, 9, 24, 24, 3, 1, 24)),
    ("pooling max", "fp32", MaxPooling(32, 112, 64, 64, 3, 2), MaxPooling(2, 11, 16, 16, 3, 2)),
    ("pooling average", "fp32", AveragePooling(32, 112, 64, 64, 3, 2), AveragePooling(2, 11, 16, 16, 3, 2)),
    ("attention head 64", "tf32 fp16 fp32", Attention(8, 16, 1024, 64), Attention(1, 2, 80, 64)),
    ("attention head 128", "tf32 fp16 fp32", Attention(4, 16, 1024, 128), Attention(1, 1, 80, 128)),
    ("attention masked", "tf32 fp16 fp32", Attention(16, 12, 384, 64, True), Attention(2, 1, 37, 64, True)),
    (
        "attention causal",
        "tf32 fp16",
        Attention(2, 16, 2048, 128, is_causal=True),
        Attention(1, 1, 200, 64, is_causal=True),
    ),
    ("attention decoding", "tf32 fp16", DecodeAttention(8, 8192, 128), DecodeAttention(2, 600, 64)),
    ("layer norm", "fp32 fp16", ResidualLayerNorm(32768, 768), ResidualLayerNorm(9, 768)),
    ("softmax", "fp32 fp16", Softmax(8192, 4096), Softmax(5, 1000)),
    ("softmax long rows", "fp32", Softmax(512, 50257), Softmax(2, 50257)),
    ("split reduction", "fp32", RowSum(8, 1 << 22), RowSum(3, 1 << 17)),
    ("pointwise", "fp32 fp16", PointwiseChain(8192, 4096), PointwiseChain(9, 264)),
    ("transpose", "fp32", Transpose(8192, 4096), Transpose(70, 45)),
]


def trials_by_part(small: bool) -> dict[str, list[Trial]]:
    def trials(rows: Iterable[Row], peer: Peer | Family, bound: float | None = None) -> list[Trial]:
        prefix = f"{peer}: " if isinstance(peer, Family) else ""
        return [
            Trial(
                case=Case(f"{prefix}{name} {arithmetic}", little if small else large, arithmetic),
                peer=peer,
                bound=bound,
            )
            for name, kinds, large, little in rows
            for arithmetic in kinds.split()
        ]

    with_decoder = _MODELS | {"decoder step": _DECODER}
    return {
        "families": [x for family, rows in _FAMILIES.items() for x in trials(rows, family)],
        "gemm": trials(_GEMMS, Peer.CUBLAS, bound=0.9),
        "attention": trials(_ATTENTIONS, Peer.SDPA, bound=0.9),
        "models": trials(_batches(_MODELS, "fp16-precision tf32", 1, 32), Peer.COMPILED, bound=1.2),
        "dependent-launch": trials(_batches(with_decoder, "fp16-precision", 1), Family.DEPENDENT_LAUNCH),
        "kernels": trials(_KERNELS, Peer.EAGER),
        "more-models": [
            *trials(_batches(_MODELS, "fp32", 1, 32), Peer.COMPILED, bound=1.2),
            *trials(_batches({"decoder step": _DECODER}, "fp16-precision tf32", 1, 32), Peer.COMPILED),
        ],
    }


def _batches(models: dict[str, tuple[Workload, Workload]], kinds: str, *batches: int) -> Iterator[Row]:
    for name, (large, little) in models.items():
        for batch in batches:
            yield (
                f"{name} batch {batch}",
                kinds,
                replace(large, batch=batch),
                replace(little, batch=min(batch, 2)),
            )
