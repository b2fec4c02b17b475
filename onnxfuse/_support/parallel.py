"""Work that mostly waits outside Python, such as for a compiler, spread over the cores."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from onnxfuse._support.cores import thread_count

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_MOST_WORKERS = 16


def worker_count() -> int:
    return min(thread_count(None), _MOST_WORKERS)


def parallel_map(function: Callable[[_Item], _Result], items: Sequence[_Item]) -> list[_Result]:
    """After an exception, or Ctrl-C, the items that have not started never do."""
    if len(items) < 2:
        return list(map(function, items))
    pool = ThreadPoolExecutor(worker_count())
    try:
        try:
            results = pool.map(function, items)
        except RuntimeError:  # once the main thread has returned, a pool takes no work
            results = map(function, items)
        return list(results)
    finally:
        pool.shutdown(cancel_futures=True)
