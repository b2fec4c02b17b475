"""Cuts a long epilogue into several loops over the micro-tile.

A processor overlaps only as many iterations as its scheduler holds. With GELU in one loop it waits for each
step of the polynomials, and takes 1.6 times as long.
"""

from collections.abc import Collection, Sequence

from onnx_ir import DataType

from onnxfuse._ir.scalar import Apply, Scalar, walk

_LONG_CHAINS = ("erf", "one_plus_erf", "exp", "sigmoid", "tanh")


def early_stages(stored: Sequence[Scalar], results: Collection[Scalar]) -> list[list[Scalar]]:
    """What each loop but the last keeps: what precedes the first long chain, and then its result."""
    made = dict.fromkeys(results)
    for x in walk(stored, made.__contains__):
        if not made.keys().isdisjoint(x.dependencies):
            made[x] = None
    floats = [x for x in made if x.dtype == DataType.FLOAT]
    chain = next((x for x in floats if isinstance(x, Apply) and x.function in _LONG_CHAINS), None)
    if chain is None:
        return []
    before = set(walk(chain.operands, results.__contains__)).intersection(floats)
    needed = walk(stored, lambda x: x in before or x in results)
    return [[x for x in needed if x in before], [chain]]
