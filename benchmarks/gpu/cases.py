"""The cases: each workload at a size that fills a GPU, and at one that the emulator finishes quickly."""

from benchmarks.workloads.attention import Attention, DecodeAttention
from benchmarks.workloads.case import Case, Workload
from benchmarks.workloads.convolution import (
    AveragePooling,
    Convolution,
    InstanceNormConvolution,
    MaxPooling,
    PlainConvolution,
)
from benchmarks.workloads.gemm import GatedGemm, GeluGemm, HeadNormGemm, Int4Gemm, Int8Gemm, PlainGemm
from benchmarks.workloads.language import Sizes
from benchmarks.workloads.memory_bound import PointwiseChain, ResidualLayerNorm, RowSum, Softmax, Transpose
from benchmarks.workloads.models import BERT_BASE, Bert, DecoderStep, ResNet

_SMALL_DECODER = Sizes(layers=30, heads=9, head_dim=64, inner=1536, vocabulary=49152, positions=8192)
_TINY = Sizes(layers=1, heads=2, head_dim=32, inner=64, vocabulary=99, positions=32)

# The name, the kinds of arithmetic, the workload for a GPU and the one for the emulator.
_TABLE: list[tuple[str, str, Workload, Workload]] = [
    ("matmul plain", "tf32 fp16 fp32", PlainGemm(4096, 4096, 4096), PlainGemm(160, 128, 96)),
    ("matmul one token", "tf32 fp16", PlainGemm(1, 11008, 4096), PlainGemm(1, 72, 1024)),
    ("matmul one token int4", "fp16", Int4Gemm(1, 11008, 4096), Int4Gemm(1, 72, 1024)),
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
    (
        "decoder step",
        "tf32 fp16-precision",
        DecoderStep(_SMALL_DECODER, 3, 32, 512),
        DecoderStep(_TINY, 1, 2, 19),
    ),
    ("bert-base", "fp32 tf32 fp16-precision", Bert(BERT_BASE, 32, 128), Bert(_TINY, 2, 19)),
    ("resnet-50", "fp32 tf32 fp16-precision", ResNet((3, 4, 6, 3), 64, 32, 224), ResNet((1, 1), 8, 2, 32)),
]


def all_cases(small: bool) -> list[Case]:
    return [
        Case(f"{name} {arithmetic}", little if small else large, arithmetic)
        for name, kinds, large, little in _TABLE
        for arithmetic in kinds.split()
    ]
