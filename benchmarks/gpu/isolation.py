"""Run each case in a process of its own, several at once.

A faulting kernel spoils its CUDA context for good and a deadlocked one never returns, so only a
process keeps one case from stopping the rest. Compiling in parallel also fills the kernel cache
for the timings. The caller must not have used CUDA yet, as a forked child could not.
"""

import multiprocessing
import os
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

from benchmarks.gpu.results import Result
from benchmarks.workloads.case import Case

Check = Callable[[Case], list[Result]]

_MOST_PROCESSES = 12
_SECONDS_FOR_A_CASE = 180


def check_each(cases: Sequence[Case], check: Check) -> Iterator[tuple[Case, list[Result]]]:
    """Yield each case's results as it finishes."""
    context = multiprocessing.get_context("fork")
    # Whole models take longest, so they start first.
    waiting = sorted(cases, key=lambda case: not case.workload.is_whole_model)
    running: dict[Connection, tuple[Case, BaseProcess, float]] = {}
    while waiting or running:
        while waiting and len(running) < min(_MOST_PROCESSES, os.cpu_count() or 1):
            case = waiting.pop(0)
            receiver, sender = context.Pipe(duplex=False)
            child = context.Process(target=_check_and_send, args=(check, case, sender), daemon=True)
            child.start()
            sender.close()
            running[receiver] = case, child, time.monotonic() + _SECONDS_FOR_A_CASE
        ready = wait(list(running), timeout=1)
        for receiver, (case, process, deadline) in list(running.items()):
            if receiver in ready or time.monotonic() > deadline:
                del running[receiver]
                yield case, _collect(case, process, receiver)


def _check_and_send(check: Check, case: Case, sender: Connection) -> None:
    try:
        sender.send(check(case))
    except Exception as error:
        traceback.print_exc(limit=-4)
        sender.send([Result(case.name, [f"{type(error).__name__}: {error}"])])


def _collect(case: Case, process: BaseProcess, receiver: Connection) -> list[Result]:
    try:
        if receiver.poll():
            return receiver.recv()
        return [Result(case.name, [f"it did not finish in {_SECONDS_FOR_A_CASE} s"])]
    except EOFError:
        process.join()
        return [Result(case.name, [f"its process died with status {process.exitcode}"])]
    finally:
        process.kill()
        process.join()
        receiver.close()
