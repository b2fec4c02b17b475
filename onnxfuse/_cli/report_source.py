"""Finding the report that `onnxfuse report` is to show: saved, measured, or counted afresh."""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from onnxfuse._cli import terminal
from onnxfuse._report import storage
from onnxfuse._report.commands import Commands
from onnxfuse._report.digest import is_for_cpu
from onnxfuse._report.schema import Report
from onnxfuse._support.errors import InputError

if TYPE_CHECKING:
    from onnxfuse._optimize.describe import Description
    from onnxfuse._optimize.platform import Platform


class Hardware(NamedTuple):
    """As the options name it."""

    device: str | None = None
    arch: str | None = None
    gpu: str | None = None

    def is_that_of(self, report: Report) -> bool:
        own = report["assumptions"]
        return self.device in (None, own.get("device", "cuda")) and self.arch in (None, own["arch"])

    def platform(self, saved: Report | None) -> "Platform":
        from onnxfuse._optimize.platform import Platform, gpu_platform, platform_for, platform_of
        from onnxfuse._targets.registry import target_of_gpu

        if self.device in ("cpu", "auto") and (self.arch or self.gpu):
            flag = "--arch is a GPU's" if self.arch else "--gpu is a GPU's name"
            raise InputError(f"{flag}, so it cannot go with --device {self.device}")
        if self.arch is not None:
            return gpu_platform(self.arch, self.device or "cuda")
        if self.gpu is not None:
            return Platform(self.device or "cuda", target_of_gpu(self.gpu))
        return (
            platform_of(saved["assumptions"]) if saved and self.device is None else platform_for(self.device)
        )


class Source:
    """A model or a saved report."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.saved = storage.read_report(path) if storage.looks_like_report(path) else None
        self.model = path if self.saved is None else storage.model_beside(path)

    def described(self, hardware: Hardware) -> "Description":
        """With the times of `bench`, unless the options name other hardware than it ran on."""
        if self.saved is None:
            measured = self._measured(hardware)
            return measured or self._estimated(hardware)
        if not self.model.is_file():
            raise InputError(
                "--plan, --kernels, --device and --arch need a model, "
                f"and {self.path} has none beside it: name one"
            )
        is_as_saved = hardware.is_that_of(self.saved) and not hardware.gpu
        return self._described((Hardware() if is_as_saved else hardware).platform(self.saved))

    def kernels(self) -> dict[str, str]:
        """Those of a saved report, as far as its model gives them."""
        with contextlib.suppress(InputError):  # the page says which sources it lacks
            return self.described(Hardware()).kernels
        return {}

    def beside(self, older: "Source", hardware: Hardware) -> tuple["Description", Report]:
        """Both, measured if both are. Otherwise each model is counted as the other side was."""
        if self.saved is None and (timed := older.saved or older._measured_report(hardware)):
            measured = self._measured(hardware) if "measurement" in timed else None
            if measured and measured.report["assumptions"]["shapes"] == timed["assumptions"]["shapes"]:
                return measured, timed
        if self.saved is not None:
            described = self.described(hardware)
        elif older.saved is not None:
            described = self._counted_like(older.saved, hardware)
        else:
            described = self._estimated(hardware)
        return described, older.like(described.report)

    def like(self, other: Report) -> Report:
        """Its report, to set beside `other`."""
        if self.saved is not None:
            return self.saved
        measured = self._measured_report(Hardware()) if "measurement" in other else None
        if measured and measured["assumptions"]["shapes"] == other["assumptions"]["shapes"]:
            return measured
        return self._counted_like(other, Hardware()).report

    def _counted_like(self, other: Report, hardware: Hardware) -> "Description":
        from onnxfuse._optimize import describe

        platform = hardware.platform(other)
        with terminal.progress(f"Planning {self.model}"):
            with contextlib.suppress(InputError):  # another export may have other inputs
                return describe(self.model, platform, None, other["assumptions"]["shapes"])
            return describe(self.model, platform)

    def _measured_report(self, hardware: Hardware) -> Report | None:
        measured = self._measured(hardware)
        return measured.report if measured else None

    def commands(self, report: Report, described: "Description | None") -> Commands:
        """The report beside a fused model names its original, which is looked for in the same folder."""
        model = str(self.model) if self.model.is_file() else None
        if described and described.is_of_a_plain_model:
            return Commands.of(report, model, model)
        with contextlib.suppress(OSError, ValueError):
            if beside := _read(storage.report_path(self.model)):
                original = self.model.parent / Path(beside["model"]).name
                return Commands.of(
                    report, model, str(original) if original.is_file() and original != self.model else None
                )
        return Commands.of(report, model)

    def _estimated(self, hardware: Hardware) -> "Description":
        """A model, by default for the hardware of the report beside it."""
        return self._described(hardware.platform(_read(storage.report_path(self.model))))

    def _described(self, platform: "Platform") -> "Description":
        from onnxfuse._optimize import describe

        # The cpu device's fp32 says nothing of the model's own precision.
        saved = self.saved
        precision = saved["assumptions"]["precision"] if saved and not is_for_cpu(saved) else None
        with terminal.progress(f"Planning {self.model}"):
            return describe(
                self.model, platform, precision, saved["assumptions"]["shapes"] if saved else None
            )

    def _measured(self, hardware: Hardware) -> "Description | None":
        from onnxfuse._optimize.describe import describe_as_run
        from onnxfuse._optimize.platform import platform_of

        path = storage.bench_report_path(self.model)
        if (timed := _read(path)) is None and path.exists():
            terminal.note(f"{path} is not a report, so these times are estimates")
        if not timed or "measurement" not in timed or hardware.gpu or not hardware.is_that_of(timed):
            return None
        assumed = timed["assumptions"]
        with terminal.progress(f"Planning {self.model}"), contextlib.suppress(InputError):
            described = describe_as_run(self.model, platform_of(assumed), None, assumed["shapes"])
            if _plan_of(described.report) == _plan_of(timed):
                own = described.report
                own["fused_ops"], own["fallbacks"] = timed["fused_ops"], timed["fallbacks"]
                own["measurement"] = timed["measurement"]
                return described
        terminal.note(f"The times in {path} are of other kernels than this model's, so these are estimates")
        return None


def _plan_of(report: Report) -> object:
    """A kernel's name is a hash of its source, so this changes with the precision and the release too."""
    return [(x["id"], x["kernels"], x["bytes"]) for x in report["fused_ops"]], [
        x["node"] for x in report["fallbacks"]
    ]


def _read(path: Path) -> Report | None:
    with contextlib.suppress(InputError):
        return storage.read_report(path)
    return None
