"""The small models on which each kernel family is checked."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx

from onnxfuse._targets.cuda.arch import Family

# The probes are planned for so few SMs that small problems give each persistent block several tiles.
MULTIPROCESSORS = 4
# Of the largest value. Both sides round their operands alike, but sum in different orders.
_TOLERANCES = {"fp32": 5e-5, "tf32": 3e-3, "fp16": 5e-3}


@dataclass(frozen=True, kw_only=True, eq=False)
class ProbeModel:
    name: str
    graph: str  # in ONNX's text syntax, with float inputs and one output
    weights: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    precision: str

    def proto(self) -> onnx.ModelProto:
        model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]>\n{self.graph}')
        random = np.random.default_rng(0)
        for name, shape in self.weights.items():
            weight = random.standard_normal(shape, np.float32) / np.float32(max(shape) ** 0.5)
            model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
        return model

    @property
    def tolerance(self) -> float:
        return _TOLERANCES[self.precision]


@dataclass(frozen=True, kw_only=True)
class Probe:
    """Each kernel takes its best schedule that has `settings`, or else its default."""

    model: ProbeModel
    settings: Mapping[str, int | str] = field(default_factory=dict)
    instruction: str  # a pattern that the PTX matches only if the family was really selected


def _gemm(precision: str) -> ProbeModel:
    """Ragged in M, N and K, with more k-tiles than a pipeline has stages."""
    return ProbeModel(
        name=f"{precision} GEMM",
        graph="g (float[500, 584] x) => (float[500, 328] y) { p = MatMul(x, w) y = Add(p, b) }",
        weights={"w": (584, 328), "b": (328,)},
        precision=precision,
    )


_HALF_GEMM, _FLOAT_GEMM = _gemm("fp16"), _gemm("fp32")
# The first converts its A and stores halves, and TMA loads both operands of the second.
_HALF_GEMMS = ProbeModel(
    name="pair of fp16 GEMMs",
    graph="g (float[300, 136] x) => (float[300, 328] y) { p = MatMul(x, v) y = MatMul(p, w) }",
    weights={"v": (136, 584), "w": (584, 328)},
    precision="fp16",
)
# TMA can neither load its A nor store its output.
_UNALIGNED_GEMM = ProbeModel(
    name="tf32 GEMM of odd sizes",
    graph="g (float[500, 290] x) => (float[500, 330] y) { y = MatMul(x, w) }",
    weights={"w": (290, 330)},
    precision="tf32",
)
_ATTENTION = ProbeModel(
    name="fp16 attention",
    graph="""g (float[3, 300, 64] q, float[3, 64, 300] k, float[3, 300, 64] v) => (float[3, 300, 64] y) {
        scale = Constant<value_float = 0.125>()
        s = MatMul(q, k) t = Mul(s, scale) p = Softmax(t) y = MatMul(p, v)
    }""",
    precision="fp16",
)


def _self_attention(name: str, head: int, softmax: str) -> ProbeModel:
    """The projections are stored in float16, so that TMA can load them. `softmax` makes p from t."""
    return ProbeModel(
        name=name,
        graph=f"""g (float[3, 520, {head}] x, float[3, 1, 520] noise) => (float[3, 520, {head}] y)
          <float scale = {{0.1}}, float fill = {{-3e38}}, float zero = {{0}},
           int64 first = {{0}}, int64 count = {{520}}, int64 one = {{1}}, int64[1] axis = {{1}}> {{
            q = MatMul(x, a) k = MatMul(x, b) v = MatMul(x, c) turned = Transpose<perm = [0, 2, 1]>(k)
            s = MatMul(q, turned) t = Mul(s, scale) {softmax} y = MatMul(p, v)
        }}""",
        weights=dict.fromkeys("abc", (head, head)),
        precision="fp16",
    )


_THREE_CONSUMERS = _self_attention("fp16 self-attention", 64, "p = Softmax(t)")
# Random padding leaves some first queries no key at all, and their tiles are redone.
_TWO_CONSUMERS = _self_attention(
    "fp16 causal attention",
    128,
    """row = Range(first, count, one) rows = Unsqueeze(row, axis) is_past = LessOrEqual(row, rows)
    is_token = Less(noise, zero) seen = And(is_past, is_token) u = Where(seen, t, fill) p = Softmax(u)""",
)
_Q_IN_REGISTERS = _self_attention("fp16 self-attention of wide heads", 128, "p = Softmax(t)")
# Kernels that read what their predecessors wrote, and write where those read.
_CHAIN = ProbeModel(
    name="chain of kernels",
    graph="""g (float[200, 328] x) => (float[200, 328] y) <int64 axis = {1}> {
        a = MatMul(x, u) b = MatMul(a, v) c = CumSum(b, axis) d = MatMul(c, w) y = MatMul(d, u)
    }""",
    weights=dict.fromkeys("uvw", (328, 328)),
    precision="fp32",
)
# Its width and its height differ in every respect, and its tiles cross images.
_CONVOLUTION = ProbeModel(
    name="tf32 convolution",
    graph="""g (float[5, 14, 13, 64] image) => (float[5, 72, 8, 10] y) {
        x = Transpose<perm = [0, 3, 1, 2]>(image)
        y = Conv<pads = [1, 0, 2, 1], strides = [2, 1], dilations = [1, 2]>(x, w)
    }""",
    weights={"w": (72, 64, 3, 3)},
    precision="tf32",
)
# A probe is run with the families that passed before it, so a family follows those that it builds on.
# Dependent launch is first, so that the others are checked as they will run.
PROBES = {
    Family.DEPENDENT_LAUNCH: (Probe(model=_CHAIN, instruction="griddepcontrol.wait"),),
    Family.WGMMA: (
        Probe(model=_HALF_GEMM, settings={"loop": "wgmma"}, instruction="wgmma"),
        Probe(model=_ATTENTION, settings={"loop": "wgmma"}, instruction="wgmma"),
    ),
    Family.SPECIALIZED_ATTENTION: tuple(
        Probe(
            model=model,
            settings={"loop": "specialized_wgmma", "query_warps": warps, "warp_keys": 128},
            instruction=r"(?s)setmaxnreg.*ex2\.approx",
        )
        for model, warps in ((_THREE_CONSUMERS, 12), (_TWO_CONSUMERS, 8), (_Q_IN_REGISTERS, 8))
    ),
    Family.IM2COL: (Probe(model=_CONVOLUTION, settings={"loop": "wgmma"}, instruction="im2col"),),
    Family.PERSISTENT_GEMM: (
        Probe(model=_HALF_GEMMS, settings={"loop": "ping_pong"}, instruction="stmatrix"),
        Probe(model=_FLOAT_GEMM, settings={"loop": "split_wgmma"}, instruction="setmaxnreg"),
        Probe(model=_UNALIGNED_GEMM, settings={"loop": "cooperative"}, instruction="setmaxnreg"),
        Probe(model=_CONVOLUTION, settings={"loop": "cooperative"}, instruction="setmaxnreg"),
    ),
    Family.CLUSTER_MULTICAST: (
        Probe(model=_HALF_GEMMS, settings={"loop": "cooperative", "cluster": 2}, instruction="multicast"),
    ),
}
