"""The benchmark's cases."""

from collections.abc import Iterator

from benchmarks.workloads.attention import Attention
from benchmarks.workloads.case import Case, Workload
from benchmarks.workloads.convolution import Convolution, Int8Convolution
from benchmarks.workloads.gemm import GeluGemm, Int4Gemm, Int8Gemm
from benchmarks.workloads.memory_bound import PointwiseChain, ResidualLayerNorm, RowSum, Softmax, Transpose

_TOKENS = 128  # of one sample
# N and K.
_BERT = {"bert out": (768, 768), "bert up": (3072, 768), "bert down": (768, 3072)}
_DECODER = {"7b out": (4096, 4096), "7b down": (4096, 11008)}
# Size, input channels, output channels, kernel, stride.
_RESNET = {
    "resnet 3x3": (28, 128, 128, 3, 1),
    "resnet 1x1": (14, 1024, 256, 1, 1),
    "resnet strided": (14, 512, 512, 3, 2),
}


def all_cases() -> Iterator[Case]:
    for batch in (1, 32):
        for name, shape in (_BERT | _DECODER).items():
            sizes = (batch * _TOKENS, *shape)
            yield from _at_each_type(f"{name} batch {batch}", GeluGemm(*sizes), Int8Gemm(*sizes))
        for name, layer in _RESNET.items():
            yield from _at_each_type(
                f"{name} batch {batch}", Convolution(batch, *layer), Int8Convolution(batch, *layer)
            )
    for name, shape in (_DECODER | {"7b up": (11008, 4096)}).items():
        yield Case(f"{name} one token fp16", GeluGemm(1, *shape), "fp16")
        yield Case(f"{name} one token int4", Int4Gemm(1, *shape), "fp16")
    for length, batch in ((128, 32), (512, 8), (2048, 2)):
        for head in (64, 128):
            for is_causal in (False, True):
                workload = Attention(batch, 12, length, head, is_causal=is_causal)
                yield Case(f"attention {length} head {head}{' causal' * is_causal} fp16", workload, "fp16")
    for arithmetic in ("fp16", "fp32"):
        yield Case(f"layer norm {arithmetic}", ResidualLayerNorm(4096, 768), arithmetic)
        yield Case(f"softmax {arithmetic}", Softmax(2048, 2048), arithmetic)
        yield Case(f"pointwise chain {arithmetic}", PointwiseChain(1024, 4096), arithmetic)
        yield Case(f"transpose {arithmetic}", Transpose(2048, 2048), arithmetic)
    yield Case("long reduction fp32", RowSum(8, 1 << 21), "fp32")


def is_memory_bound(case: Case) -> bool:
    return not isinstance(case.workload, Attention) and " batch " not in case.name


def _at_each_type(name: str, real: Workload, quantized: Workload) -> Iterator[Case]:
    yield Case(f"{name} fp16", real, "fp16")
    yield Case(f"{name} tf32", real, "tf32")
    yield Case(f"{name} int8", quantized, "tf32")
