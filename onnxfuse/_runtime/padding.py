"""Finds, in a run's feeds, an attention mask and the padding at the end of all its rows.

This only looks at the values. A plan proves for itself what the mask hides, so a wrong guess costs only time.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

_LEAST_SHARE = 1 / 8  # of the tokens. Less does not repay the launches that it adds.


def find_padding(feeds: Mapping[ir.Value, Any]) -> tuple[ir.Value, int] | None:
    """A matrix whose first column is all 1, and the column from which on it is all 0."""
    found = None
    for value, x in feeds.items():
        if type(x) is not np.ndarray:
            return None
        if x.size == 0:
            continue
        if x.dtype.kind not in "biu":  # a NaN that is fed in the padding must still spoil the results
            return None
        if not found and x.ndim == 2 and x[0, 0] == 1 and x[0, -1] == 0 and (start := _start_of_padding(x)):
            found = value, start
    return found


def imagined_padding(feeds: Mapping[ir.Value, Any]) -> tuple[ir.Value, int] | None:
    """Where a mask is all 1, what `find_padding` would give if its second half were 0."""
    if not all(type(x) is np.ndarray and x.dtype.kind in "biu" for x in feeds.values()):
        return None
    masks = (value for value, x in feeds.items() if x.ndim == 2 and x.shape[1] > 1 and (x == 1).all())
    return next(((value, feeds[value].shape[1] // 2) for value in masks), None)


def _start_of_padding(mask: np.ndarray) -> int | None:
    start = int(np.flatnonzero(mask.any(axis=0))[-1]) + 1
    is_long = start <= mask.shape[1] * (1 - _LEAST_SHARE)
    return start if is_long and mask.max() == 1 and mask[:, 0].min() == 1 else None
