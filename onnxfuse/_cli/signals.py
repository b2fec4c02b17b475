"""SIGTERM and SIGHUP end a command as Ctrl-C does, so that it cleans up after itself."""

import contextlib
import signal
import threading
from collections.abc import Iterator

_ENDINGS = [x for x in signal.Signals if x.name in ("SIGTERM", "SIGHUP")]


class Terminated(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        super().__init__()
        self.signal = signal.Signals(number)


@contextlib.contextmanager
def terminating_cleanly() -> Iterator[None]:
    """A signal that is ignored, as under nohup, stays so. A second SIGTERM ends the process at once."""
    is_main = threading.current_thread() is threading.main_thread()
    taken = [x for x in _ENDINGS if is_main and signal.getsignal(x) == signal.SIG_DFL]

    def terminate(number: int, frame: object) -> None:
        # A closed terminal sends SIGHUP twice: once itself, and once through the shell.
        signal.signal(number, signal.SIG_DFL if number == signal.SIGTERM else signal.SIG_IGN)
        raise Terminated(number)

    for number in taken:
        signal.signal(number, terminate)
    try:
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)
