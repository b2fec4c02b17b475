"""A lock that survives a fork."""

import os
import threading


class ProcessLock:
    """Reentrant, and one for each process: a forked child may inherit one that another thread held."""

    def __init__(self) -> None:
        self._locks: dict[int, threading.RLock] = {}

    def __enter__(self) -> None:
        process = os.getpid()
        (self._locks.get(process) or self._locks.setdefault(process, threading.RLock())).acquire()

    def __exit__(self, *exception: object) -> None:
        self._locks[os.getpid()].release()
