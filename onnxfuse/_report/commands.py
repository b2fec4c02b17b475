"""Command lines that a report suggests, ready to paste into a shell."""

import shlex
from typing import NamedTuple

from onnxfuse._report.schema import Report

_UNKNOWN = "ORIGINAL.onnx"


class Commands(NamedTuple):
    model: str  # the path of the one that the report describes
    original: str | None  # of the plain model, which may be the same
    device: str

    @staticmethod
    def of(report: Report, model: str | None = None, original: str | None = None) -> "Commands":
        return Commands(model or report["model"], original, report["assumptions"].get("device", "cuda"))

    def optimize_again(self, tag: str, *options: str) -> str:
        return _line("optimize", self.model, "-o", self._output(tag), *options, *self._cpu)

    def calibrate(self, *tolerance: str) -> str:
        options = (
            "-o",
            self._output("auto"),
            "--precision",
            "auto",
            "--data",
            "SAMPLES",
            *tolerance,
            *self._cpu,
        )
        return _line("optimize", self.original or _UNKNOWN, *options)

    @property
    def placeholders(self) -> str:
        """What `calibrate` leaves to the user."""
        original = "" if self.original else f", and {_UNKNOWN} the model before fusion"
        return f"SAMPLES is a folder of real inputs as .npz files{original}."

    def explain(self, node: str) -> str:
        return _line(
            "report", self.model, *([f"--explain={node}"] if node.startswith("-") else ["--explain", node])
        )

    def bench(self) -> str:
        against = ("--against", _path(self.original)) if self.original not in (None, self.model) else ()
        return _line("bench", self.model, *against, *self._cpu)

    def tune(self) -> str:
        return _line("tune", self.model)

    def build(self) -> str:
        return _line("build", self.model, "-o", "deploy", *(() if self._cpu else ("--device", "cuda")))

    def _output(self, tag: str) -> str:
        """Never the model's own name, so that the two can be compared."""
        stem = self.model.removesuffix(".onnx").removesuffix(".fused")
        return _path(f"{stem}.{tag}.fused.onnx")

    @property
    def _cpu(self) -> tuple[str, ...]:
        return ("--device", "cpu") if self.device == "cpu" else ()


def _line(command: str, model: str, *options: str) -> str:
    return shlex.join(["onnxfuse", command, _path(model), *options])


def _path(path: str | None) -> str:
    return f"./{path}" if path and path.startswith("-") else str(path)
