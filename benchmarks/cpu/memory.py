"""The peak resident set of a fresh process that opens a model in one runtime and runs it three times."""

import subprocess
import sys
from pathlib import Path

import numpy as np

from benchmarks.workloads.case import Instance

_OPENINGS = {
    "onnxfuse": "import onnxfuse; session = onnxfuse.InferenceSession(path, 'cpu', threads=threads)",
    "ONNX Runtime": "import onnxruntime as ort; options = ort.SessionOptions(); "
    "options.intra_op_num_threads = threads; "
    "session = ort.InferenceSession(path, options, ['CPUExecutionProvider'])",
}
_PROGRAM = """
import sys, numpy
path, feeds, threads = sys.argv[1], dict(numpy.load(sys.argv[2])), int(sys.argv[3])
{}
[session.run(None, feeds) for _ in range(3)]
print(open("/proc/self/status").read())
"""


def peak_megabytes(instance: Instance, threads: int, folder: Path) -> dict[str, float]:
    np.savez(feeds := folder / "feeds.npz", **instance.feeds)
    found = {}
    for name, opening in _OPENINGS.items():
        command = [sys.executable, "-c", _PROGRAM.format(opening), instance.model, feeds, str(threads)]
        status = subprocess.check_output(command, text=True)
        found[name] = int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
    return found
