"""Work that is mostly done outside Python, such as by a compiler, spread over the cores."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from onnxfuse._support.cores import thread_count

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_MOST_WORKERS = 16


def worker_count() -> int:
    return min(thread_count(None), _MOST_WORKERS)


def parallel_map(function: Callable[[_Item], _Result], items: Sequence[_Item]) -> list[_Result]:
    if len(items) < 2:
        return list(map(function, items))
    with meanwhile(function, items) as results:
        return list(results)


@contextlib.contextmanager
def meanwhile(
    function: Callable[[_Item], _Result], items: Sequence[_Item], most_workers: int = _MOST_WORKERS
) -> Iterator[Iterator[_Result]]:
    """Threads work on `items` during the block. Those that have not started when it ends never do."""
    pool = ThreadPoolExecutor(min(worker_count(), most_workers) if len(items) > 1 else 1)
    try:
        try:
            results = pool.map(function, items)
        except RuntimeError:  # once the main thread has returned, a pool takes no work
            results = map(function, items)
        yield results
    finally:
        pool.shutdown(cancel_futures=True)
