"""The half of the check that launches kernels. It has a process of its own, since a trap ruins a context."""

import faulthandler
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np
import onnx

from onnxfuse._support.errors import ExhaustedError, OnnxfuseError, UnavailableError
from onnxfuse._support.parallel import parallel_map
from onnxfuse._target_api.device import Device
from onnxfuse._targets.cuda.arch import Family, GpuArch, arch_of_device
from onnxfuse._targets.cuda.first_use.probes import MULTIPROCESSORS, PROBES, Probe, ProbeModel
from onnxfuse._targets.cuda.first_use.verdicts import LAUNCHING, REPORT, fingerprint
from onnxfuse._targets.cuda.runtime.device import CudaDevice, local_gpu, require_gpu
from onnxfuse._toolchain import CompileError

_RUNS = 3  # the first launches directly, the second makes a graph, and the third updates its addresses
LAUNCH_SECONDS = 60.0  # for one probe's runs, which take milliseconds on an idle GPU


class PlannedModel(Protocol):
    """A model at its declared sizes. Nothing is compiled or launched until it is asked for."""

    sources: Sequence[str]

    def load(self) -> None: ...

    def run(self, seed: int) -> np.ndarray:
        """Its output for random inputs."""


# From a model, its precision, the device and `Probe.settings`.
Planner = Callable[[onnx.ModelProto, str, Device, Mapping[str, int | str]], PlannedModel]


def serve(request: str, planner: Planner) -> None:
    """Checks the request's families in order, up to the first that fails. verdicts.py reads the reports."""
    asked = json.loads(request)
    try:
        require_gpu().cuda.Device(asked["gpu"]).use()
        if fingerprint(gpu := local_gpu(asked["arch"])) != asked["fingerprint"]:
            raise UnavailableError("a new process finds another GPU, or other libraries")
        _Comparison(gpu, planner).run(list(map(Family, asked["passed"])), list(map(Family, asked["pending"])))
    except OnnxfuseError as error:
        _report(None, str(error))
        raise SystemExit(1) from error


def _report(family: Family | None, outcome: str | None) -> None:
    print(f"\n{REPORT}{json.dumps([family, outcome])}", flush=True)


class _Comparison:
    def __init__(self, gpu: GpuArch, planner: Planner) -> None:
        # The same schedules are checked on every model of an architecture.
        self._gpu = arch_of_device("", gpu.arch, MULTIPROCESSORS, gpu.shared_bytes)
        self._planner = planner
        self._expected: dict[ProbeModel, list[np.ndarray]] = {}

    def run(self, passed: Sequence[Family], pending: Sequence[Family]) -> None:
        proven = self._device(self._gpu.arch.removesuffix("a"), ())
        models = dict.fromkeys(probe.model for family in pending for probe in PROBES[family])
        references = {x: self._planner(x.proto(), x.precision, proven, {}) for x in models}
        trials = []
        for count, family in enumerate(pending, 1):
            device = self._device(self._gpu.arch, [*passed, *pending[:count]])
            planned = [
                self._planner(x.model.proto(), x.model.precision, device, x.settings) for x in PROBES[family]
            ]
            trials.append((family, device, planned))
        _compile_ahead([(proven, list(references.values())), *(x[1:] for x in trials)])
        for model, reference in references.items():
            reference.load()
            self._expected[model] = _outputs(reference)
        for family, device, planned in trials:
            failures = (self._failure(family, device, *x) for x in zip(PROBES[family], planned, strict=True))
            _report(family, failure := next(filter(None, failures), None))
            if failure:
                return

    def _device(self, arch: str, trusted: Sequence[Family]) -> Device:
        return CudaDevice(replace(self._gpu, arch=arch, distrusted=frozenset(Family).difference(trusted)))

    def _failure(self, family: Family, device: Device, probe: Probe, planned: PlannedModel) -> str | None:
        name = probe.model.name
        compiled = device.target.compile_all(list(planned.sources))
        if error := next((x for x in compiled if isinstance(x, CompileError)), None):
            return f"its {name} does not compile: {error}"
        if not any(re.search(probe.instruction, x.ptx) for x in compiled):
            return f"it was not selected for its {name}"
        try:
            planned.load()
            _report(family, LAUNCHING)
            outputs = _outputs(planned)
        except ExhaustedError:
            raise
        except OnnxfuseError as error:
            return f"its {name} stopped: {error}"
        for actual, expected in zip(outputs, self._expected[probe.model], strict=True):
            difference = np.abs(actual - expected).max() / np.abs(expected).max()
            if not difference <= probe.model.tolerance:
                return f"its {name} differs from the proven kernels' by {difference:.2g} of the largest value"
        return None


def _compile_ahead(groups: Sequence[tuple[Device, Sequence[PlannedModel]]]) -> None:
    """Fills the kernel cache on all cores. An error is met again where its kernel is needed."""
    devices = {source: device for device, models in groups for x in models for source in x.sources}
    parallel_map(lambda source: devices[source].target.compile_all([source]), list(devices))


def _outputs(planned: PlannedModel) -> list[np.ndarray]:
    """Each run has other inputs, so a kernel that reads too early or fails to write gets a wrong value."""
    faulthandler.dump_traceback_later(LAUNCH_SECONDS, exit=True)  # it needs no GIL
    try:
        return list(map(planned.run, range(_RUNS)))
    finally:
        faulthandler.cancel_dump_traceback_later()
