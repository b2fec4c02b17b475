"""What verifying one model found."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from onnxfuse._report.baseline import Regression
from onnxfuse._report.schema import SourceNode
from onnxfuse._runtime.debug.headroom import Headroom
from onnxfuse._verify.comparison import Comparison, compare
from onnxfuse._verify.data.golden_data import DataSet

_NO_KERNEL = "no generated kernel ran, so every output is ONNX Runtime's own or needs no computing"


@dataclass(frozen=True)
class Run:
    """One data set, run once."""

    name: str
    comparisons: list[Comparison]
    # Outputs of the model for which the data set has no value.
    unchecked: list[str]
    launches: int | None  # a built model does not tell
    fallback_nodes: int
    # What each generated input holds.
    inputs: dict[str, str] = field(default_factory=dict)
    ignores_inputs: bool = False  # other seeds gave the same expected outputs
    # It differs, but was judged op by op and found right, or is a built model's and within rounding.
    # `op_by_op` says why and how.
    is_excused: bool = False
    op_by_op: list[str] = field(default_factory=list)
    stock_fault: str | None = None  # of the fused file in stock ONNX Runtime, where the original has none
    library_calls: int | None = None  # by a built model

    @property
    def differs(self) -> bool:
        return any(x.mismatch for x in self.comparisons)

    @property
    def agrees(self) -> bool:
        return (self.is_excused or not self.differs) and not self.stock_fault


def compared(
    data_set: DataSet, ours: Mapping[str, Any], precision: str, launches: int | None, fallback_nodes: int
) -> Run:
    tolerance = replace(data_set.tolerance, precision=precision)
    comparisons = []
    for name, expected in data_set.outputs.items():
        if name in ours:
            comparisons += compare(name, ours[name], expected, tolerance)
        else:
            comparisons.append(Comparison(name, 0, "the model has no such output"))
    return Run(
        name=data_set.name,
        comparisons=comparisons,
        unchecked=[name for name in ours if name not in data_set.outputs],
        launches=launches,
        fallback_nodes=fallback_nodes,
        inputs=data_set.contents or {},
        ignores_inputs=data_set.ignores_inputs,
    )


@dataclass(frozen=True)
class Library:
    """That a built model ran with."""

    path: Path
    targets: list[str]
    onnxruntime: str  # the version


@dataclass(frozen=True)
class Diagnosis:
    cause: Literal["kernel", "simplification", "rounding", "models", "data", "unknown"]
    finding: str
    details: list[str] = field(default_factory=list)
    fused_op: str | None = None
    nodes: list[SourceNode] = field(default_factory=list)
    simplification: str | None = None
    reproducer: str | None = None  # the command that shows the fault
    remedy: str | None = None


@dataclass(frozen=True)
class Verification:
    model: Path
    # Where the expected values came from, in words.
    reference: str
    device: str
    precision: str
    runs: list[Run]
    headroom: Headroom | None = None  # at fp16
    diagnosis: Diagnosis | None = None
    regression: Regression | None = None
    recorded: list[Path] = field(default_factory=list)
    tuned: tuple[int, int] | None = None  # of a tuning file's schedules: those that ran, and all
    not_exercised: list[str] = field(default_factory=list)
    library: Library | None = None

    @property
    def comparisons(self) -> list[Comparison]:
        return [comparison for run in self.runs for comparison in run.comparisons]

    @property
    def differs(self) -> bool:
        return any(run.differs for run in self.runs)

    @property
    def emptiness(self) -> str | None:
        """Why a match proves nothing, if that is so."""
        if self.differs or any(
            not x.blank for run in self.runs if not run.ignores_inputs for x in run.comparisons
        ):
            return None if self.ran_our_kernels or self.differs else _NO_KERNEL
        if not self.comparisons:
            return "there is no expected output"
        if all(x.blank for x in self.comparisons):
            return "every expected output is " + " or ".join(
                sorted({x.blank or "" for x in self.comparisons})
            )
        return "every expected output is constant, whatever the inputs hold"

    @property
    def agrees(self) -> bool:
        return not self.emptiness and all(run.agrees for run in self.runs)

    @property
    def passed(self) -> bool:
        return self.agrees and (self.regression is None or self.regression.passed)

    @property
    def is_unremarkable(self) -> bool:
        return self.passed and not self.not_exercised and not any(x.differs or x.unchecked for x in self.runs)

    @property
    def ran_our_kernels(self) -> bool:
        return any(run.launches or run.library_calls for run in self.runs)
