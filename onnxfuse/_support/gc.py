"""Pause Python's cycle collector, which would rescan a large graph each time that it grows a little."""

import contextlib
import gc
from collections.abc import Iterator

_MANY_OBJECTS = 50_000  # so many would soon bring on a full collection, perhaps in the middle of a request


@contextlib.contextmanager
def collector_paused(is_last_work: bool = False) -> Iterator[None]:
    """With `is_last_work` the process is about to end, so the garbage is frozen and not collected."""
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
