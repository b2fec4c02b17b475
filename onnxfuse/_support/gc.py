"""Python's cycle collector would walk a large graph again each time that it has grown a little."""

import contextlib
import gc
from collections.abc import Iterator

_MANY_OBJECTS = 200_000


@contextlib.contextmanager
def collector_paused(is_last_work: bool = False) -> Iterator[None]:
    """If the process is about to end, much garbage is not worth finding."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        if gc.get_count()[0] > _MANY_OBJECTS:
            (gc.freeze if is_last_work else gc.collect)()  # once, and not once for each generation
        gc.enable()
