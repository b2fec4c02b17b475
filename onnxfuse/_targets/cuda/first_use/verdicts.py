"""Decides which kernel families a session may use: from the cache, or else by starting the check.

Processes take no lock. Those that miss the cache at once each run the check, and each stores a whole verdict.
"""

import contextlib
import functools
import hashlib
import json
import logging
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import Path

from onnxfuse._support.errors import UnavailableError
from onnxfuse._support.locks import ProcessLock
from onnxfuse._targets.cuda.arch import Family, GpuArch, switched_off
from onnxfuse._targets.cuda.first_use.probes import PROBES
from onnxfuse._targets.cuda.runtime.device import local_gpu, require_gpu
from onnxfuse._toolchain import cache_folder, cached_binary, nvrtc_release

# The check prints this before each report: a family, or None if it cannot go on, and an outcome. That is
# None for a pass, LAUNCHING before each launch, or else what went wrong.
REPORT, LAUNCHING = "onnxfuse check: ", "launching"
_SECTION = "verdicts"
_MOST_SECONDS = 480.0  # for one process, with its compilations; other ranks wait 600 s by default
_KERNEL_PACKAGES = ("onnxfuse._codegen", "onnxfuse._targets.cuda")
_SENT_BY_OTHERS = {x for x in signal.Signals if x.name in ("SIGKILL", "SIGTERM", "SIGINT", "SIGHUP")}

_lock = ProcessLock()  # threads share one check
_log = logging.getLogger("onnxfuse")

Failures = dict[Family, str | None]  # None for a family that passed


def checked_gpu(arch: str | None, checker: str | None, number: int | None = None) -> GpuArch:
    """As `local_gpu`, with each family distrusted that has not passed. Without a `checker`, none has.

    `checker` names the module that runs comparison.py. Call this before opening a context, which in
    exclusive mode would shut the check out.
    """
    gpu, number = local_gpu(arch, number), require_gpu().cuda.Device(number).id
    gpu = replace(gpu, distrusted=gpu.distrusted | switched_off())
    failures: Failures = {}
    if checker and (families := list(filter(gpu.allows, PROBES))):
        try:
            failures = _cached_failures(gpu, number, checker, families)
        except UnavailableError as error:
            _log.warning(
                "the newer kernels for %s could not be checked, so this session uses slower, proven ones: %s",
                gpu.arch,
                error,
            )
    for family, failure in failures.items():
        if failure:
            _log.warning(
                "the %s kernels failed their check on this GPU, so slower, proven ones are used: %s. "
                "Delete %s to check again",
                *(family, failure, cache_folder() / _SECTION),
            )
    possible = filter(replace(gpu, distrusted=frozenset()).allows, Family)
    return replace(gpu, distrusted=frozenset(x for x in possible if failures.get(x, "unchecked")))


def _cached_failures(gpu: GpuArch, number: int, checker: str, families: Sequence[Family]) -> Failures:
    def check() -> tuple[bytes, dict[str, str]]:
        return json.dumps(checked_afresh(gpu, number, checker, families)).encode(), {}

    with _lock:
        entry = cached_binary(_SECTION, [fingerprint(gpu), families], check)
    return {Family(name): failure for name, failure in json.loads(entry.binary).items()}


def fingerprint(gpu: GpuArch) -> str:
    """Of all that a verdict depends on: the GPU's model, the driver, NVRTC and the kernels' source."""
    driver = [require_gpu().cuda.runtime.driverGetVersion()]  # only its CUDA version
    with contextlib.suppress(OSError):
        driver.append(Path("/proc/driver/nvidia/version").read_text(errors="replace"))
    facts = [gpu.name, gpu.arch, gpu.multiprocessors, driver, nvrtc_release(), _source_digest()]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()


@functools.cache
def _source_digest() -> str:
    def contents(folder: Traversable) -> Iterator[bytes]:
        for entry in sorted(folder.iterdir(), key=lambda x: x.name):
            if entry.name.endswith((".py", ".cuh")):
                yield entry.read_bytes()
            elif entry.is_dir():
                yield from contents(entry)

    return hashlib.sha256(
        b"\0".join(x for name in _KERNEL_PACKAGES for x in contents(resources.files(name)))
    ).hexdigest()


def checked_afresh(gpu: GpuArch, number: int, checker: str, families: Sequence[Family]) -> Failures:
    """A process stops at its first failure, and a new one takes the families that are left."""
    failures: Failures = {}
    while pending := [x for x in families if x not in failures and gpu.allows(x)]:
        request = {
            "gpu": number,
            "arch": gpu.arch,
            "fingerprint": fingerprint(gpu),
            "passed": [x for x, failure in failures.items() if not failure],
            "pending": pending,
        }
        failures |= _failures_in(_run(checker, json.dumps(request)), pending)
        gpu = replace(gpu, distrusted=gpu.distrusted | {x for x, failure in failures.items() if failure})
    return failures


def _run(checker: str, request: str) -> subprocess.CompletedProcess[str]:
    if not sys.executable or getattr(sys, "frozen", False):
        raise UnavailableError("this program has no Python interpreter to start")
    try:
        return subprocess.run(
            [sys.executable, "-P", "-m", checker, request],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(str(Path(x).absolute()) for x in sys.path)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_MOST_SECONDS,
        )
    except subprocess.TimeoutExpired as error:
        raise UnavailableError(f"the check took over {_MOST_SECONDS:g} s") from error
    except OSError as error:
        raise UnavailableError(f"{sys.executable} cannot be started: {error.strerror}") from error


def _failures_in(finished: subprocess.CompletedProcess[str], pending: Sequence[Family]) -> Failures:
    """It raises UnavailableError if the process ended early, and no kernel under test is to blame."""
    lines = finished.stdout.splitlines()
    outcomes = dict(json.loads(x.removeprefix(REPORT)) for x in lines if x.startswith(REPORT))
    if None in outcomes:
        raise UnavailableError(outcomes[None])
    status, failures = finished.returncode, {x: outcomes[x] for x in pending if x in outcomes}
    if LAUNCHING in failures.values():
        if -status in _SENT_BY_OTHERS:
            raise UnavailableError(f"the check was stopped by signal {-status}")
        is_late = "Timeout (" in finished.stderr  # faulthandler's word
        death = "a launch did not finish" if is_late else f"a launch crashed with status {status}"
        return {x: death if outcome == LAUNCHING else outcome for x, outcome in failures.items()}
    if len(failures) < len(pending) and not any(failures.values()):
        last_line = finished.stderr.strip().rpartition("\n")[2]
        raise UnavailableError(f"the check ended with status {status}: {last_line or 'it printed nothing'}")
    return failures
