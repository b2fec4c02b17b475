"""Start MPI with a timeout, since MPI_Init waits for ever for a rank that has already exited."""

import ctypes
import os
import sys
import threading
from typing import Any

from onnxfuse._support.errors import UnavailableError
from onnxfuse._support.extras import install_command

_FAULT = 3


def started_mpi(timeout: float) -> Any:
    """The MPI module. If the caller has started MPI, it stays as it is."""
    try:
        import mpi4py

        if "mpi4py.MPI" not in sys.modules:
            mpi4py.rc(initialize=False, finalize=True)
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise UnavailableError(
            f"a model with collectives needs MPI: run {install_command('distributed')}"
        ) from error
    if not MPI.Is_initialized():
        watchdog = threading.Timer(min(timeout, threading.TIMEOUT_MAX), _give_up, [timeout])
        watchdog.start()
        try:
            _initialize(MPI)
        finally:
            watchdog.cancel()
    return MPI


def _initialize(mpi: Any) -> None:
    # mpi4py's own call holds the GIL, so the watchdog would never run.
    start = getattr(ctypes.CDLL(mpi.__file__), "MPI_Init_thread", None)
    if start is None:
        mpi.Init_thread()
    elif start(None, None, mpi.THREAD_MULTIPLE, ctypes.byref(ctypes.c_int())):
        raise UnavailableError("MPI cannot start")
    for communicator in (mpi.COMM_SELF, mpi.COMM_WORLD):
        communicator.Set_errhandler(mpi.ERRORS_RETURN)


def _give_up(timeout: float) -> None:
    """Exit the process. MPI_Init cannot be interrupted, so there is no way to raise."""
    try:
        os.write(2, f"error: another rank did not start within {timeout:g} s\n".encode())
    finally:
        os._exit(_FAULT)
