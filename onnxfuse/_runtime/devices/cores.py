"""What the system says of the cores that this process may use."""

import contextlib
import math
import os
from pathlib import Path

_CORES, _QUOTA = Path("/sys/devices/system/cpu"), Path("/sys/fs/cgroup/cpu.max")
_USUAL_CACHE_BYTES = 2**20


def _allowed() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def thread_count(wanted: int | None) -> int:
    """By default one for each physical core, within a container's quota. Never more than may run at once."""
    allowed = _allowed()
    if wanted is not None:
        return min(wanted, len(allowed))
    count = len(allowed)
    with contextlib.suppress(OSError):
        count = len({(_CORES / f"cpu{x}/topology/thread_siblings_list").read_text() for x in allowed})
    with contextlib.suppress(OSError, ValueError):  # "max" is no limit
        quota, period = map(int, _QUOTA.read_text().split())
        count = min(count, math.ceil(quota / period))
    return count


def cache_bytes() -> int:
    """Of one core's second level."""
    with contextlib.suppress(OSError, ValueError):
        for cache in (_CORES / f"cpu{min(_allowed())}/cache").glob("index*"):
            if int((cache / "level").read_text()) == 2:
                return max(int((cache / "size").read_text().strip().removesuffix("K")) * 1024, 2**18)
    return _USUAL_CACHE_BYTES
