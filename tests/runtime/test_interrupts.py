"""A signal's handler runs in the middle of a launch, and the session outlives what it raises."""

import contextlib
import signal

import numpy as np
import pytest

from onnxfuse import InferenceSession
from tests.support import assert_close, parse, random

# One launch, whose work grows with the square of its input.
MODEL = parse("""
    g (float[N, 1] x, float[1, N] z) => (float[N] y) <int64[1] one = {1}> {
        d = Sub(x, z) s = Sin(d) y = ReduceMax<keepdims = 0>(s, one)
    }""")


@contextlib.contextmanager
def handling(handler):
    """Calls it again and again during native calls."""

    def on_tick(number, frame):
        if frame.f_code.co_filename.endswith("interrupts.py"):
            handler()

    earlier = signal.signal(signal.SIGPROF, on_tick)
    signal.setitimer(signal.ITIMER_PROF, 0.01, 0.01)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, earlier)


@pytest.mark.parametrize(
    ("name", "threads", "size"), [("cpu", 1, 2**17), ("cpu", 2, 2**17), ("emulator", 1, 2**15)]
)
def test_a_long_launch_is_stopped_and_the_next_run_is_right(name, threads, size):
    session, calls = InferenceSession(MODEL, name, threads=threads), []

    def interrupt_the_third_time():
        calls.append(None)
        if len(calls) == 3:  # a native call that hears nothing lets it run only once, at its end
            raise KeyboardInterrupt

    with handling(interrupt_the_third_time), pytest.raises(KeyboardInterrupt):
        session.run(None, {"x": random(size, 1), "z": random(1, size)})
    x, z = random(300, 1), random(1, 300)
    assert_close(session.run(None, {"x": x, "z": z}), [np.sin(x - z).max(1)])
