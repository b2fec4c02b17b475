"""Finding a rank's own file, and checking that the ranks' files belong together."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnxfuse._distributed.world import World, world
from onnxfuse._graph.io.load import load_model
from onnxfuse._graph.ranks import COUNT_KEY, RANK_KEY, SET_KEY, collectives_in, stated_count, stated_rank
from onnxfuse._ops.registry import Ranks
from onnxfuse._support.errors import InputError
from onnxfuse._support.files import RANK_FIELD, for_rank, is_rank_pattern


@contextlib.contextmanager
def opening(source: Any, timeout: float) -> Iterator[tuple[ir.Model, World | None]]:
    """Yield the model, and the world if it is one rank's. The block then fails on all ranks or on none."""
    pattern = (
        Path(source) if isinstance(source, str | os.PathLike) and is_rank_pattern(Path(source)) else None
    )
    model = None if pattern else load_model(source)
    if model is not None and not collectives_in(model):
        yield model, None
        return
    joined = world(timeout)
    with joined.together("a new session"):
        if pattern:
            model = _own_model(pattern, joined.ranks)
        assert model is not None
        _assign_rank(model, joined.ranks)
        name = model.metadata_props.get(SET_KEY)
        joined.agree([f"a file of the set {name!r}" if name else "a file of no stated set"])
        yield model, joined


def _own_model(pattern: Path, ranks: Ranks) -> ir.Model:
    path, beyond = for_rank(pattern, ranks.own), for_rank(pattern, ranks.size)
    if ranks.own and not path.exists():
        raise InputError(f"{_started(ranks)}, but there is no {path}")
    model = load_model(path)
    if stated_count(model) is None and beyond.exists():
        raise InputError(f"{_started(ranks)}, but there is also {beyond}: start one for each file")
    return model


def _assign_rank(model: ir.Model, ranks: Ranks) -> None:
    own, count = stated_rank(model), stated_count(model)
    if count is None and ranks.size == 1 and collectives_in(model):
        raise InputError("the model has collectives, so start one process for each rank with mpiexec")
    if count not in (None, ranks.size):
        raise InputError(f"the model is for {count} ranks, but {_started(ranks)}: use mpiexec -n {count}")
    if own not in (None, ranks.own):
        raise InputError(
            f"rank {ranks.own} was given the file of rank {own}: put {RANK_FIELD} in the file's name"
        )
    model.metadata_props.update({RANK_KEY: str(ranks.own), COUNT_KEY: str(ranks.size)})


def _started(ranks: Ranks) -> str:
    return "1 rank was started" if ranks.size == 1 else f"{ranks.size} ranks were started"
