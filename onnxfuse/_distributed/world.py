"""The processes that run a model together, and the handshakes that detect one that is out of step.

A transfer between ranks that disagree would hang, or mix up their data. So before each sequence of
transfers the ranks compare what they are about to do. A rank that fails or exits reports that at the next
handshake, and then all raise.
"""

import atexit
import contextlib
import hashlib
import itertools
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from onnxfuse._distributed.startup import started_mpi
from onnxfuse._ops.registry import Ranks
from onnxfuse._support.errors import InputError, OnnxfuseError

DEFAULT_TIMEOUT = 600.0  # seconds
_EAGER_SECONDS, _NAP_SECONDS = 0.1, 0.001
_DIGEST_BYTES = 16
_FINE, _BAD_INPUT, _FAULT, _ENDED = "fine", "bad input", "fault", "ended"


class World:
    def __init__(self, mpi: Any, timeout: float) -> None:
        self.mpi, self.timeout = mpi, timeout
        # Its own communicator, so that the caller's messages never match ours.
        self.communicator, request = mpi.COMM_WORLD.Idup()
        self.ranks = Ranks(mpi.COMM_WORLD.rank, mpi.COMM_WORLD.size)
        self._lock, self._process = threading.RLock(), os.getpid()
        self._known_to_all: BaseException | None = None
        self._broken: str | None = None
        self.wait(request.Test, "start")
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
        places = self.communicator.allgather((host := mpi.Get_processor_name(), cores))
        self.place_on_host = sum(name == host for name, _ in places[: self.ranks.own])
        self.sharing_cores = sum(name == host and not cores.isdisjoint(theirs) for name, theirs in places)
        atexit.register(self._leave)

    @contextlib.contextmanager
    def together(self, ending: str) -> Iterator[None]:
        """A block that succeeds on all ranks or on none. `ending` describes what they have then done."""
        with self._lock:
            if self._broken or os.getpid() != self._process:
                raise OnnxfuseError(f"the ranks cannot go on: {self._broken or 'this process was forked'}")
            try:
                yield
            except Exception as error:
                if error is not self._known_to_all and not self._broken:
                    self._known_to_all = error
                    state = _BAD_INPUT if isinstance(error, InputError) else _FAULT
                    with contextlib.suppress(OnnxfuseError):
                        self._handshake(state, [str(error) or type(error).__name__])
                raise
            except BaseException:
                self._break("this one was interrupted")
                raise
            self.agree([ending])

    def agree(self, plan: Sequence[str]) -> None:
        """Raises on every rank unless all have the same `plan`."""
        reports = self._handshake(_FINE, plan)
        if reports is not None:
            self._known_to_all = error = _error_from(reports)
            raise error

    @contextlib.contextmanager
    def exchanging(self) -> Iterator[None]:
        """A block with messages in flight. After a failure in it, no further handshake is possible."""
        try:
            yield
        except BaseException as error:
            self._break(str(error) or type(error).__name__)
            if isinstance(error, self.mpi.Exception):
                raise OnnxfuseError(f"MPI failed: {str(error).splitlines()[0]}") from error
            raise

    def wait(self, is_done: Callable[[], bool], purpose: str, is_patient: bool = False) -> None:
        """Poll `is_done`, yielding the core, since ranks may outnumber cores."""
        start = time.monotonic()
        while not is_done():
            waited = time.monotonic() - start
            if waited > self.timeout and not is_patient:
                self._break(message := f"another rank did not {purpose} within {self.timeout:g} s")
                raise OnnxfuseError(message)
            time.sleep(_NAP_SECONDS) if waited > _EAGER_SECONDS else os.sched_yield()

    def _handshake(self, state: str, lines: Sequence[str]) -> list[tuple[str, list[str]]] | None:
        """Every rank's report, or None if all agree, which costs only one small message."""
        text = "\n".join([state, *lines]).encode(errors="replace")
        own = hashlib.blake2b(text, digest_size=_DIGEST_BYTES).digest()
        digests = bytearray(_DIGEST_BYTES * self.ranks.size)
        with self.exchanging():
            self.wait(self.communicator.Iallgather(own, digests).Test, "answer", is_patient=state == _ENDED)
            if digests == own * self.ranks.size:
                return None
            reports = self.communicator.allgather((state, list(lines)))
        if ended := [rank for rank, (theirs, _) in enumerate(reports) if theirs == _ENDED]:
            self._broken = f"rank {ended[0]} has ended"
        return reports

    def _break(self, reason: str) -> None:
        from mpi4py.run import set_abort_status

        if not self._broken:
            self._broken = reason
            set_abort_status(3)  # at exit, in place of an MPI_Finalize that would wait for the others

    def _leave(self) -> None:
        if self._broken or os.getpid() != self._process or self.mpi.Is_finalized():
            return
        if self._lock.acquire(blocking=False):
            self._handshake(_ENDED, [])
        else:
            self._break("a run was under way at exit")


def _error_from(reports: Sequence[tuple[str, list[str]]]) -> OnnxfuseError:
    for rank, (state, lines) in enumerate(reports):
        if state == _ENDED:
            return OnnxfuseError(f"rank {rank} has ended, and the others cannot run without it")
        if state != _FINE:
            return (InputError if state == _BAD_INPUT else OnnxfuseError)(f"rank {rank} failed: {lines[0]}")
    first = reports[0][1]
    rank, other = next((rank, lines) for rank, (_, lines) in enumerate(reports) if lines != first)
    ours, theirs = next(x for x in itertools.zip_longest(first, other, fillvalue="nothing") if x[0] != x[1])
    return InputError(
        f"the ranks' files or inputs do not match: where rank 0 has {ours}, rank {rank} has {theirs}"
    )


_joined: list[World] = []


def world(timeout: float = DEFAULT_TIMEOUT) -> World:
    """The process's one world. Its waits now give up after `timeout` seconds."""
    if not _joined:
        _joined.append(World(started_mpi(timeout), timeout))
    _joined[0].timeout = timeout
    return _joined[0]
