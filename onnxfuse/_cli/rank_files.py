"""Names with {rank} in them, which stand for one file of each rank."""

import itertools
from pathlib import Path
from typing import TYPE_CHECKING

from onnxfuse._support.errors import InputError
from onnxfuse._support.files import RANK_FIELD, for_rank, is_rank_pattern

if TYPE_CHECKING:
    import onnx_ir as ir

    from onnxfuse._distributed.world import World

# A command's ranks start together, so one that is this late has died.
_SECONDS_TO_START = 60


def joined_world(timeout: float | None) -> "World":
    from onnxfuse._distributed.world import DEFAULT_TIMEOUT, world

    world(timeout or _SECONDS_TO_START)
    return world(timeout or DEFAULT_TIMEOUT)


def files_of(pattern: Path, count: int | None) -> list[Path]:
    """As many as the first file or `count` says, or else all that there are."""
    from onnxfuse._graph.io.load import load_model
    from onnxfuse._graph.ranks import SET_KEY, stated_count

    first = load_model(for_rank(pattern, 0))
    count = stated_count(first) or count
    paths = (for_rank(pattern, rank) for rank in itertools.count())
    files = list(itertools.islice(paths, count) if count else itertools.takewhile(Path.exists, paths))
    for path in files[1:]:
        if not path.exists():
            raise InputError(f"there is no {path}, and {count} ranks need a file each")
        if load_model(path).metadata_props.get(SET_KEY) != first.metadata_props.get(SET_KEY):
            raise InputError(f"{files[0]} and {path} were not split together: their {SET_KEY} differs")
    return files


def require_rank_field(path: Path, option: str) -> None:
    if RANK_FIELD not in str(path):
        raise InputError(f"each rank writes a file of its own, so put {RANK_FIELD} in {option}")


def load_unsplit(path: Path, command: str) -> "ir.Model":
    from onnxfuse._graph.io.load import load_model
    from onnxfuse._graph.ranks import collectives_in

    if is_rank_pattern(path) or collectives_in(model := load_model(path)):
        raise InputError(f"{command} does not take tensor-parallel models, and {path} is part of one")
    return model
