"""What a library computes from sizes in C, beside what a session computes in Python."""

import ctypes
import itertools
import random
from dataclasses import replace

import numpy as np
import pytest
from onnx_ir import DataType

from onnxfuse._build.c_library import headers
from onnxfuse._build.c_source import Source
from onnxfuse._ir.real_sizes import EXACT
from onnxfuse._plan_ir.host_expr import SYMBOL, Evaluator, HostOp, bits, equal, gcd, maximum, minimum
from onnxfuse._targets.cpu.arch import FAMILIES, arch_with
from onnxfuse._targets.cpu.codegen.attention.blocking import block_queries, block_queries_at_run_time
from onnxfuse._targets.cpu.codegen.gemm.blocking import GemmProblem, choose, chosen_at_run_time
from onnxfuse._targets.cpu.library import blocking_source
from onnxfuse._toolchain import load_shared_library

NAMES = ["threads", "cache_bytes", "a", "b", "c", "d"]
THREADS, _, A, B, C, D = (HostOp(SYMBOL, x) for x in NAMES)


def compiled(roots):
    """A function from sizes to the values of `roots`, or to None for a fault."""
    source = Source("library.h", "arithmetic.h")
    name = source.evaluator("f", {x: place for place, x in enumerate(NAMES)}, roots)
    text = f"{source.text}\nint evaluate(Index* sizes, Index* values) {{ return {name}(sizes, values); }}"
    files = {x: headers()[x] for x in ("library.h", "arithmetic.h")}
    library = load_shared_library(files | {"f.c": f"{text}\n{blocking_source()}"}, ["-fwrapv"])

    def evaluate(**sizes):
        given, values = (
            (ctypes.c_int64 * len(NAMES))(*(sizes.get(x, 1) for x in NAMES)),
            (ctypes.c_int64 * len(roots))(),
        )
        return None if library.evaluate(given, values) else list(values)

    return evaluate


def test_integers_round_as_in_python_and_never_wrap():
    roots = [A + B, A - B, A * B, A // B, A % B, minimum(A, B), maximum(A, B), gcd(A, B), equal(A, B)]
    ours, theirs = compiled(roots), Evaluator(roots)
    for a, b in itertools.product([-13, -6, -1, 0, 1, 6, 13, 2**31], [-6, -1, 1, 4, 13, 2**31]):
        assert ours(a=a, b=b) == theirs({"a": a, "b": b})
    assert [ours(a=1, b=0), ours(a=2**32, b=2**31), ours(a=-(2**63), b=-1)] == [None] * 3


@pytest.mark.parametrize("dtype", [DataType.FLOAT, DataType.DOUBLE, DataType.INT32], ids=str)
def test_typed_values_have_the_bits_that_numpy_gives(dtype):
    kind, unary = dtype.name.lower(), {"neg", "abs", "floor", "ceil", "sqrt", "not", "cast"}
    a, b = (HostOp(f"{kind}.cast", HostOp("int64.from_size", x)) for x in (A, B))
    x, roots = HostOp(f"{kind}.div", a, b), []
    for function in sorted(EXACT.keys() - ({"sqrt"} if dtype.is_integer() else {"and", "or", "xor", "not"})):
        result = (
            "bool" if function in ("less", "less_equal", "equal") else "int16" if function == "cast" else kind
        )
        roots.append(bits(HostOp(f"{result}.{function}", *[x, b][: 2 - (function in unary)])))
    ours, theirs = compiled(roots), Evaluator(roots)
    for sizes in ({"a": a, "b": b} for a in (0, 1, 10, 49, 9999) for b in (1, 3, 7)):
        assert np.int64(ours(**sizes)).view(np.uint64).tolist() == theirs(sizes)


@pytest.mark.parametrize("family", ["AVX2", "AVX-512"])
def test_block_sizes_are_a_session_s(family):
    portable = replace(arch_with(FAMILIES[family], 0, 0), is_portable=True)
    cases = list(itertools.product(portable.tiles, (1, 2), (False, True), (False, True)))
    roots = [block_queries_at_run_time(A, B, 6, THREADS)]
    for tile, operands, *flags in cases:
        roots += chosen_at_run_time(GemmProblem(A, B, C, operands, D, 4, *flags), portable, tile)
    ours, generator = compiled(roots), random.Random(0)
    for _ in range(30):
        a, b, c, d = (int(2 ** generator.uniform(0, top)) for top in (5, 17, 10, 13))
        threads, cache = generator.choice([1, 2, 3, 8, 48]), generator.choice([2**18, 2**20, 5 * 2**18])
        arch, expected = arch_with(FAMILIES[family], cache, threads), [block_queries(a, b, 6, threads)]
        for tile, operands, *flags in cases:
            expected += choose(GemmProblem(a, b, c, operands, d, 4, *flags), arch, tile)
        assert ours(threads=threads, cache_bytes=cache, a=a, b=b, c=c, d=d) == expected
