"""SIGTERM and SIGHUP end a command as Ctrl-C does, so that it cleans up after itself."""

import contextlib
import os
import signal
import socket
import threading
from collections.abc import Collection, Iterator

_ENDINGS = [x for x in signal.Signals if x.name in ("SIGTERM", "SIGHUP")]
_SECONDS_TO_CLEAN_UP = 5.0


class Terminated(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        super().__init__()
        self.signal = signal.Signals(number)


@contextlib.contextmanager
def terminating_cleanly() -> Iterator[None]:
    """A signal that is ignored, as under nohup, stays so."""
    is_main = threading.current_thread() is threading.main_thread()
    taken = [x for x in _ENDINGS if is_main and signal.getsignal(x) == signal.SIG_DFL]

    def terminate(number: int, frame: object) -> None:
        for ending in taken:  # a closed terminal sends two, and the second must not cut the cleaning short
            signal.signal(ending, signal.SIG_IGN)
        raise Terminated(number)

    with contextlib.ExitStack() as restore:
        if taken:
            restore.enter_context(_deadline_after(taken))
        for number in taken:
            restore.callback(signal.signal, number, signal.signal(number, terminate))
        yield


@contextlib.contextmanager
def _deadline_after(endings: Collection[int]) -> Iterator[None]:
    """A handler waits for a native call to return, and what it raises inside a finalizer is dropped."""
    (reader, writer), has_ended = socket.socketpair(), threading.Event()

    def watch() -> None:
        with reader:
            while received := reader.recv(1):
                if received[0] in endings and not has_ended.wait(_SECONDS_TO_CLEAN_UP):
                    os._exit(128 + received[0])

    threading.Thread(target=watch, daemon=True).start()
    with writer:
        writer.setblocking(False)
        earlier = signal.set_wakeup_fd(writer.fileno())
        try:
            yield
        finally:
            has_ended.set()
            signal.set_wakeup_fd(earlier)
