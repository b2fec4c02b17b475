"""Run one benchmark."""

import importlib
import os
import sys

MODULES = {
    "cpu": "cpu.latency",
    "gpu": "gpu.check",
    "schedules": "gpu.schedules",
    "triton": "triton.counts",
    "distributed": "distributed.overlap",
    "host": "host.overhead",
    "scale": "host.scale",
    "decode": "host.decode",
}

if __name__ == "__main__":
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    sys.exit(importlib.import_module(f"benchmarks.{MODULES[sys.argv.pop(1)]}").main())
