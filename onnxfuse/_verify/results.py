"""What verifying one model found."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from onnxfuse._report.baseline import Regression
from onnxfuse._report.schema import SourceNode
from onnxfuse._runtime.debug.headroom import Headroom
from onnxfuse._verify.comparison import Comparison

_NO_KERNEL = "no generated kernel ran, so every output is ONNX Runtime's own or needs no computing"


@dataclass(frozen=True)
class Run:
    """One data set, run once."""

    name: str
    comparisons: list[Comparison]
    # Outputs of the model for which the data set has no value.
    unchecked: list[str]
    launches: int
    fallback_nodes: int
    # What each generated input holds.
    inputs: dict[str, str] = field(default_factory=dict)
    ignores_inputs: bool = False  # other seeds gave the same expected outputs
    # It differs, but was judged op by op and found right. `op_by_op` says why and how.
    is_excused: bool = False
    op_by_op: list[str] = field(default_factory=list)
    stock_fault: str | None = None  # of the fused file in stock ONNX Runtime, where the original has none

    @property
    def differs(self) -> bool:
        return any(x.mismatch for x in self.comparisons)

    @property
    def agrees(self) -> bool:
        return (self.is_excused or not self.differs) and not self.stock_fault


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
        return any(run.launches for run in self.runs)
