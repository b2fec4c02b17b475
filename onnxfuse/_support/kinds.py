"""The kinds of fused op, as options and reports name them."""

WINDOWED = "windowed"
KINDS = ("attention", "conv", "gemm", "pointwise", "pool", "recurrence", "reduce", "split_reduce", WINDOWED)
WINDOWS = ("auto", "always", "never")  # when collectives and their GEMMs become windowed ops


def is_of_kind(kind: str, wanted: str) -> bool:
    """A split reduction is a reduction too: which of the two it is depends on the shapes planned for."""
    return wanted in (kind, kind.removeprefix("split_"))
