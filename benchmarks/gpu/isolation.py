"""Run each job in a process of its own: several at once while they compile, and one at a time to be timed.

A faulting kernel spoils its CUDA context for good and a deadlocked one never returns, so only a process
keeps one job from stopping the rest. The caller must not have used CUDA yet, as a forked child could not.
"""

import multiprocessing
import os
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import NamedTuple

from benchmarks.gpu.results import LACK_OF_TIME, Result

# Returns once no other job is running. None runs again until the caller has finished.
Acquire = Callable[[], None]

_MOST_PROCESSES = 16
_SECONDS_RESERVED, _SECONDS_TO_DIE = 5, 10  # for each job that waits; for a killed one


class Job(NamedTuple):
    """`run` fills in the result that it is given. What it has filled in at a `yield` survives its death."""

    name: str
    run: Callable[[Result, Acquire], Iterator[None]]
    seconds: float  # the limit before it acquires the GPU, and again after


class _Child:
    def __init__(self, job: Job) -> None:
        context = multiprocessing.get_context("fork")
        self.job, self.result, self.is_waiting = job, Result(job.name), False
        self.pipe, own = context.Pipe()
        self.process = context.Process(target=_serve, args=(job, own), daemon=True)
        self.process.start()
        own.close()
        self.limit = time.monotonic() + job.seconds

    def resume(self) -> None:
        self.is_waiting, self.limit = False, time.monotonic() + self.job.seconds
        self.pipe.send(None)

    def receive(self) -> bool:
        """Takes one message, and says whether more will come."""
        try:
            message = self.pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join(_SECONDS_TO_DIE)
            if self.process.exitcode:
                self.result.problems.append(f"its process died with status {self.process.exitcode}")
            return False
        self.is_waiting, self.result = message is None, message or self.result
        return True

    def close(self) -> None:
        self.process.kill()
        self.process.join(_SECONDS_TO_DIE)
        self.pipe.close()


def run_each(jobs: Sequence[Job], deadline: float) -> Iterator[Result]:
    """Yields each job's result as it ends. Those that `deadline`, a monotonic time, cuts short say so."""
    queued, children = list(jobs), list[_Child]()
    slots, is_exclusive = min(_MOST_PROCESSES, os.cpu_count() or 1), False
    while queued or children:
        waiting = [x for x in children if x.is_waiting]
        # A slow compilation must leave time for the jobs that are ready.
        end = deadline if is_exclusive else deadline - _SECONDS_RESERVED * len(waiting)
        while queued and not is_exclusive and len(children) < slots and time.monotonic() < end:
            children.append(_Child(queued.pop(0)))
        if not children:
            yield from (Result(x.name, skipped=LACK_OF_TIME) for x in queued)
            return
        if len(waiting) == len(children):
            is_exclusive, end = True, deadline
            waiting[0].resume()
        ready = wait([x.pipe for x in children], timeout=0.2)
        for child in list(children):
            now = time.monotonic()
            if child.pipe in ready:
                if child.receive():
                    continue
            elif now > (deadline if child.is_waiting else end):
                child.result.skipped = LACK_OF_TIME
            elif not child.is_waiting and now > child.limit:
                child.result.problems.append(f"it did not finish in {child.job.seconds:g} s")
            else:
                continue
            child.close()
            children.remove(child)
            yield child.result
        is_exclusive &= bool(children)


def _serve(job: Job, pipe: Connection) -> None:
    result = Result(job.name)

    def acquire() -> None:
        pipe.send(None)
        pipe.recv()

    try:
        for _ in job.run(result, acquire):
            pipe.send(result)
    except Exception as error:
        traceback.print_exc(limit=-4)
        result.problems.append(f"{type(error).__name__}: {error}")
    pipe.send(result)
