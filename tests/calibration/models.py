"""Small models with real-looking inputs, for which a narrow format pays on a CPU."""

import numpy as np

from tests.support import parse, random

WIDTH, TOKENS = 256, 192


def weight(*shape, seed=0):
    return random(*shape, seed=seed) / np.float32(np.sqrt(shape[0]))


def layers(opset=18):
    text = f"""g (float[M, {WIDTH}] x) => (float[M, {WIDTH}] y) {{
        first = MatMul(x, a)  active = Tanh(first)
        second = Gemm<transB = 1>(active, b, bias)  y = Relu(second)
    }}"""
    return parse(text, opset, a=weight(WIDTH, WIDTH), b=weight(WIDTH, WIDTH, seed=1), bias=weight(WIDTH))


def write_sets(folder, make=lambda seed: random(TOKENS, WIDTH, seed=seed), count=16):
    folder.mkdir(exist_ok=True)
    for seed in range(count):
        np.savez(folder / f"{seed:02}.npz", x=make(seed))
    return folder


def cosine(a, b):
    return np.vdot(a, b) / np.linalg.norm(a) / np.linalg.norm(b)
