"""Runs a data set again with its KV caches updated in place, for which a session has other kernels."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from onnxfuse._runtime.session import InferenceSession
from onnxfuse._verify.data.golden_data import DataSet
from onnxfuse._verify.reference import signature, taken_by
from onnxfuse._verify.results import Run, compared


def feeds_with_room(
    session: InferenceSession, data_set: DataSet, outputs: Mapping[str, Any]
) -> dict[str, Any]:
    """Each past is a copy with its present's shape. There are no feeds if that cannot be."""
    feeds = taken_by(session, data_set.inputs)
    for past, present in session._caches:
        given, shape = feeds.get(past.name or ""), outputs[present.name or ""].shape
        is_open = past.shape is not None and not past.shape.is_static() and len(past.uses()) == 1
        if given is None or (given.shape != shape and not is_open):
            return {}
        feeds[past.name or ""] = np.pad(given, [(0, x - y) for x, y in zip(shape, given.shape, strict=True)])
    return feeds if session._caches else {}


def run_in_place(
    session: InferenceSession, data_set: DataSet, feeds: Mapping[str, Any], plain: Mapping[str, Any]
) -> Run:
    """`plain` are the outputs without that."""
    before = {x.present.name or "": feeds[x.past.name or ""].copy() for x in session._caches}
    values = session._run_with_caches(None, feeds, None, frozenset(session._caches))
    outputs = dict(zip(signature(session.get_outputs()), values, strict=True))
    for name, past in before.items():
        # Rows beyond a sequence's end keep what they held, where a plain run clears them.
        is_kept = (plain[name] == 0) & (outputs[name] == past)
        outputs[name] = np.where(is_kept, plain[name], outputs[name])
    named = replace(data_set, name=f"{data_set.name}, with the KV cache in place")
    return compared(named, outputs, session._arithmetic, session.stats.launches, session.stats.fallback_nodes)
