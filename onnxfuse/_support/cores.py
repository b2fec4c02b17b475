"""What the system says of the cores that this process may use."""

import contextlib
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

_CORES, _PROCESS = Path("/sys/devices/system/cpu"), Path("/proc/self")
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
    return min([count, *map(math.ceil, _quotas())])


def _quotas() -> Iterator[float]:
    """In cores, of the process's control group and of each one above it."""
    for group in _groups():
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # versions 2 and 1
            with contextlib.suppress(OSError, ValueError):  # "max" is no limit, and nor is -1
                quota, period = (int(x) for name in files for x in (group / name).read_text().split())
                if quota > 0:
                    yield quota / period


def _groups() -> Iterator[Path]:
    """A container's mount shows only a part of the tree that the process's groups are named in."""
    with contextlib.suppress(OSError, ValueError):
        own: dict[str, Path] = {}
        for line in (_PROCESS / "cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            own |= dict.fromkeys(controllers.split(","), Path(path))
        for line in (_PROCESS / "mountinfo").read_text(errors="replace").splitlines():
            *_, kind, _, options = fields = line.split(" ")
            if kind == "cgroup2" or (kind == "cgroup" and "cpu" in options.split(",")):
                root, mount = map(_unescaped, fields[3:5])
                group = own.get("" if kind == "cgroup2" else "cpu", root)
                inner = group.relative_to(root) if group.is_relative_to(root) else Path()
                yield from (mount / x for x in (inner, *inner.parents))


def _unescaped(field: str) -> Path:
    return Path(re.sub(r"\\([0-7]{3})", lambda x: chr(int(x[1], 8)), field))


def cache_bytes() -> int:
    """Of one core's second level."""
    with contextlib.suppress(OSError, ValueError):
        for cache in (_CORES / f"cpu{min(_allowed())}/cache").glob("index*"):
            if int((cache / "level").read_text()) == 2:
                return max(int((cache / "size").read_text().strip().removesuffix("K")) * 1024, 2**18)
    return _USUAL_CACHE_BYTES
