"""Locks that survive a fork. A child inherits each lock as it was, but none of the threads that held them."""

import contextlib
import functools
import os
import sys
import threading
from typing import TYPE_CHECKING, Any


class ProcessLock:
    """Reentrant, and one for each process, so a fork never waits for it."""

    def __init__(self) -> None:
        self._locks: dict[int, threading.RLock] = {}

    def __enter__(self) -> None:
        process = os.getpid()
        (self._locks.get(process) or self._locks.setdefault(process, threading.RLock())).acquire()

    def __exit__(self, *exception: object) -> None:
        self._locks[os.getpid()].release()


def global_lock() -> contextlib.AbstractContextManager[Any]:
    """A faster lock, for a module's short critical sections. A fork waits for it."""
    lock = threading.Lock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


if TYPE_CHECKING or sys.version_info >= (3, 12):
    from functools import cached_property as cached_property  # noqa: TID251
else:

    class cached_property(functools.cached_property):  # noqa: TID251
        """Python 3.11 takes one lock for all the instances of a class. Later versions take none."""

        def __init__(self, function: Any) -> None:
            super().__init__(function)
            self.lock = contextlib.nullcontext()
