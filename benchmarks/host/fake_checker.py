"""The process of the first-use check, on the stand-in for CuPy that started it."""

import os

from benchmarks.host.fake_cupy import GPU_VARIABLE, standing_in
from onnxfuse._runtime import checker

if __name__ == "__main__":
    with standing_in(emulates=True, gpu=os.environ[GPU_VARIABLE]):
        checker.main()
