"""One new process's times, as JSON. It runs as a script, so that it can time another checkout too.

process.py RUNTIME MODEL FIRST.npz [PAUSE LATER.npz ...]
"""

import functools
import json
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np


def _opener(runtime: str) -> Callable[[str], Any]:
    if runtime == "onnxfuse":
        import onnxfuse

        return functools.partial(onnxfuse.InferenceSession, device="cpu")
    import onnxruntime

    onnxruntime.set_default_logger_severity(4)
    return functools.partial(onnxruntime.InferenceSession, providers=["CPUExecutionProvider"])


def _timed(function: Callable[..., Any], *arguments: object) -> tuple[float, Any]:
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result


def main(runtime: str, model: str, first: str, pause: str = "0", *later: str) -> None:
    feeds = dict(np.load(first))
    importing, opener = _timed(_opener, runtime)
    opening, session = _timed(opener, model)
    running, _ = _timed(session.run, None, feeds)
    time.sleep(float(pause))
    stalls = {}
    for path in later:
        feeds = dict(np.load(path))
        try:
            new, again = (_timed(session.run, None, feeds)[0] for _ in range(2))
        except Exception:
            if runtime == "onnxfuse":
                raise
            continue  # the model cannot run at these sizes
        stalls[path] = new - again
    print(json.dumps({"importing": importing, "opening": opening, "running": running, "stalls": stalls}))


if __name__ == "__main__":
    main(*sys.argv[1:])
