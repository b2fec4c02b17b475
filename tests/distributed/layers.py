"""One transformer layer, in each of the spellings that `onnxfuse shard` must recognize."""

import numpy as np

from tests.support import parse, random

HEADS = "r{0} = Reshape({0}, heads) h{0} = Transpose<perm = [0, 2, 1, 3]>(r{0})"
QKV = "q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv)"
SPLIT_HEADS = " ".join(map(HEADS.format, "qkv"))
SCORES = "kt = Transpose<perm = [0, 1, 3, 2]>(hk) s = MatMul(hq, kt)"
JOIN = "t = Transpose<perm = [0, 2, 1, 3]>(c) j = Reshape(t, joined) o = MatMul(j, wo)"
ATTEND = f"{SCORES} p = Softmax<axis = -1>(s) c = MatMul(p, hv) {JOIN}"
SPELLINGS = {
    "separate": f"{QKV} {SPLIT_HEADS} {ATTEND}",
    "a bias for each head": f"{QKV} {SPLIT_HEADS} {SCORES} b = Add(s, per_head) "
    f"p = Softmax<axis = -1>(b) c = MatMul(p, hv) {JOIN}",
    "merged, then Split": f"m = MatMul(x, wqkv) q, k, v = Split<axis = 2>(m, thirds) {SPLIT_HEADS} {ATTEND}",
    "merged, then Slice": "m = MatMul(x, wqkv) q = Slice(m, at0, at24, last) k = Slice(m, at24, at48, last) "
    f"v = Slice(m, at48, far, last) {SPLIT_HEADS} {ATTEND}",
    "merged, then Gather": "m = MatMul(x, wqkv) r = Reshape(m, packed) "
    "u = Transpose<perm = [2, 0, 3, 1, 4]>(r) "
    f"hq = Gather(u, zero) hk = Gather(u, one) hv = Gather(u, two) {ATTEND}",
    "merged head by head": "m = MatMul(x, wqkv) r = Reshape(m, interleaved) "
    f"u = Transpose<perm = [0, 2, 1, 3]>(r) hq, hk, hv = Split<axis = 3>(u, fours) {ATTEND}",
    "heads folded into the batch": f"{QKV} {SPLIT_HEADS} {SCORES} full = Shape(s) "
    "tokens = Slice(full, at2, far) target = Concat<axis = 0>(last, tokens) f = Reshape(s, target) "
    "wide = Expand(per_head, full) mask = Reshape(wide, target) b = Add(f, mask) "
    f"e = Softmax<axis = -1>(b) p = Reshape(e, full) c = MatMul(p, hv) {JOIN}",
    "the op, with key heads merged in": "m = MatMul(x, wgrouped) q, k, v = Split<axis = 2>(m, uneven) "
    "a = Attention<q_num_heads = 6, kv_num_heads = 3, is_causal = 1>(q, k, v) o = MatMul(a, wo)",
    "Gemm": "f = Reshape(x, flat) g = Gemm<transB = 1>(f, wq, bias) h = Tanh(g) "
    "d = Gemm<transB = 1>(h, wo, bias) full = Shape(x) o = Reshape(d, full)",
    "gate and up merged": "m = MatMul(x, wgrouped) g, u = Split<axis = -1, num_outputs = 2>(m) "
    "a = Sigmoid(g) h = Mul(a, u) o = MatMul(h, wo)",
    "quantized weights": "up = DequantizeLinear<axis = 1>(codes, bias) "
    "down = DequantizeLinear<axis = 1>(more, bias) g = MatMul(x, up) h = Tanh(g) o = MatMul(h, down)",
}
MATRICES = {"wq": 24, "wk": 24, "wv": 24, "wo": 24, "wqkv": 72, "wgrouped": 48}
CONSTANTS = {name: random(24, x, seed=n) / 5 for n, (name, x) in enumerate(MATRICES.items())} | {
    **{"bias": random(24) / 20, "per_head": random(1, 6, 1, 1), "gain": random(24, seed=1)},
    **{"codes": random(24, 24, dtype=np.int8), "more": random(24, 24, dtype=np.int8, seed=1)},
    **{"heads": [0, 0, 6, 4], "joined": [0, 0, -1], "packed": [0, 0, 3, 6, 4], "interleaved": [0, 0, 6, 12]},
    **{"thirds": [24] * 3, "fours": [4] * 3, "uneven": [24, 12, 12], "flat": [-1, 24]},
    **{"at0": [0], "at2": [2], "at24": [24], "at48": [48], "far": [2**40], "last": [-1]},
    **{"zero": 0, "one": 1, "two": 2},
}


def layer(body, outputs=""):
    text = f"""
        g (float[B, S, 24] x) => (float[B, S, 24] y {outputs}) {{
            {body} sum = Add(o, x) y = LayerNormalization(sum, gain)
        }}"""
    words = set(text.replace(",", " ").replace("(", " ").replace(")", " ").split())
    return parse(text, 23, **{name: x for name, x in CONSTANTS.items() if name in words})
