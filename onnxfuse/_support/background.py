"""Work that nobody waits for. It goes in short steps, one at a time in a process, and is dropped at exit."""

import atexit
import contextlib
import logging
import os
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from contextvars import ContextVar

_DELAY_SECONDS = 0.2  # so that a program that wants one answer has ended before any work starts
_PAUSE_SECONDS = 0.001  # between steps, to hand over the GIL and the locks
_MOST_EXIT_SECONDS, _MOST_JOBS = 10, 256
_is_declining = ContextVar("is_declining", default=False)


class Background:
    """Its thread lasts only while there is work."""

    def __init__(self) -> None:
        self._stopped = threading.Event()
        self.forget()

    def forget(self) -> None:
        """For a forked child, which has no such thread. The work so far stays the parent's."""
        self._jobs: deque[tuple[weakref.ref[object], Iterator[None]]] = deque(maxlen=_MOST_JOBS)
        self._lock = threading.Lock()
        self._stopped = self._stopped if self._stopped.is_set() else threading.Event()
        self._thread: threading.Thread | None = None

    def add(self, owner: object, steps: Iterator[None]) -> None:
        """The steps are taken for as long as `owner` lives, so they must not refer to it."""
        with self._lock, contextlib.suppress(RuntimeError):  # the system may refuse a thread
            if not self._stopped.is_set() and not _is_declining.get():
                self._jobs.append((weakref.ref(owner), steps))
                if self._thread is None:
                    (thread := threading.Thread(target=self._work, name="onnxfuse", daemon=True)).start()
                    self._thread = thread

    @contextlib.contextmanager
    def declining(self) -> Iterator[None]:
        """Takes no work from this thread, whose sessions will get no later requests."""
        token = _is_declining.set(True)
        try:
            yield
        finally:
            _is_declining.reset(token)

    def wait(self, seconds: float | None = None) -> None:
        if thread := self._thread:
            thread.join(seconds)

    def stop(self) -> None:
        """For good. It lets the current step end, which would otherwise leave a compiler and its files."""
        self._stopped.set()
        self.wait(_MOST_EXIT_SECONDS)

    def _work(self) -> None:
        self._stopped.wait(_DELAY_SECONDS)
        while job := self._next_job():
            owner, steps = job
            try:
                while not self._stopped.wait(_PAUSE_SECONDS) and owner() is not None:
                    next(steps)
            except StopIteration:
                continue
            except Exception:  # whoever needs the result will meet it again
                logging.getLogger("onnxfuse").debug("background work has failed", exc_info=True)

    def _next_job(self) -> tuple[weakref.ref[object], Iterator[None]] | None:
        with self._lock:
            if self._jobs:
                return self._jobs.popleft()
            self._thread = None
            return None


BACKGROUND = Background()
atexit.register(BACKGROUND.stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=BACKGROUND.forget)
