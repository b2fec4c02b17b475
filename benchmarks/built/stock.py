"""A process with ONNX Runtime and NumPy alone. It opens one model, and then answers each line of its input.

python stock.py MODEL THREADS [LIBRARY]
"""

import json
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime


def megabytes(field: str) -> float:
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) * 1024 / 1e6


class Server:
    def __init__(self, model: str, threads: str, library: str | None = None) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = int(threads), 3
        if library:
            options.register_custom_ops_library(library)
        self._session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])

    def run(self, feeds: str, outputs: str | None = None) -> float:
        """The peak resident set so far."""
        results = self._session.run(None, dict(np.load(feeds)))
        peak = megabytes("VmHWM")
        if outputs:
            np.savez(outputs, *results)
        return peak

    def time(self, feeds: str, seconds: float) -> float:
        fed, times = dict(np.load(feeds)), []
        self._session.run(None, fed)  # brings its weights back into the caches
        while not times or sum(times) < seconds:
            start = time.perf_counter()
            self._session.run(None, fed)
            times.append(time.perf_counter() - start)
        return statistics.median(times)

    def soak(self, feeds: list[str], callers: int, seconds: float) -> dict[str, float]:
        """Each caller goes through `feeds`, and must get the bits that one caller alone gets."""
        fed = [dict(np.load(x)) for x in feeds]
        expected, end = [self._session.run(None, x) for x in fed], time.monotonic() + seconds

        def call(first: int) -> list[bool]:
            rights = []
            while time.monotonic() < end:
                number = (first + len(rights)) % len(fed)
                rights.append(
                    all(map(np.array_equal, self._session.run(None, fed[number]), expected[number]))
                )
            return rights

        with ThreadPoolExecutor(callers) as pool:
            calls, resident = pool.map(call, range(callers)), []
            for _ in range(10):
                time.sleep(seconds / 10)
                resident.append(round(megabytes("VmRSS"), 1))
            rights = [x for own in calls for x in own]
        return {"runs": len(rights), "wrong": rights.count(False), "resident MB": resident}


if __name__ == "__main__":
    server = Server(*sys.argv[1:])
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(json.dumps(getattr(server, name)(*arguments)), flush=True)
