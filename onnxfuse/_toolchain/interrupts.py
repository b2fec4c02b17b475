"""Calling a native function that is written against interrupts.h."""

import ctypes
import threading
from collections.abc import Callable
from importlib import resources

INTERRUPTS_HEADER = {"interrupts.h": resources.files(__package__).joinpath("interrupts.h").read_text("utf-8")}


def interruptible(library: ctypes.CDLL, name: str) -> Callable[..., None]:
    """The function's last parameter is a `const Python*`. It raises what a signal's handler has raised."""
    # Such a call keeps the GIL, which the function gives up itself, and then looks for an exception.
    function = ctypes.PYFUNCTYPE(None)((name, library))
    calls = [
        ctypes.cast(ctypes.pythonapi[x], ctypes.c_void_p)
        for x in ("PyEval_SaveThread", "PyEval_RestoreThread", "PyErr_CheckSignals")
    ]
    in_main_thread, elsewhere = (ctypes.c_void_p * 3)(*calls), (ctypes.c_void_p * 3)(*calls[:2])

    def call(*arguments: object) -> None:
        is_main = threading.get_ident() == threading.main_thread().ident
        function(*arguments, in_main_thread if is_main else elsewhere)

    return call
