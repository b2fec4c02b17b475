"""What verifying one model found."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from onnxfuse._report.baseline import Regression
from onnxfuse._report.schema import SourceNode
from onnxfuse._runtime.headroom import Headroom
from onnxfuse._verify.comparison import Comparison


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
    is_excused: bool = False  # as its diagnosis says

    @property
    def differs(self) -> bool:
        return any(x.mismatch for x in self.comparisons)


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
    # The inputs were made up, nothing is wrong, and rounding moves the reference itself as much.
    is_excused: bool = False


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

    @property
    def comparisons(self) -> list[Comparison]:
        return [comparison for run in self.runs for comparison in run.comparisons]

    @property
    def differs(self) -> bool:
        return any(run.differs for run in self.runs)

    @property
    def emptiness(self) -> str | None:
        """Why agreeing shows nothing, if it does not."""
        if self.differs or any(
            not x.blank for run in self.runs if not run.ignores_inputs for x in run.comparisons
        ):
            return None
        if not self.comparisons:
            return "there is no expected output"
        if all(x.blank for x in self.comparisons):
            return "every expected output is " + " or ".join(
                sorted({x.blank or "" for x in self.comparisons})
            )
        return "every expected output is constant, whatever the inputs hold"

    @property
    def agrees(self) -> bool:
        return not self.emptiness and all(run.is_excused or not run.differs for run in self.runs)

    @property
    def passed(self) -> bool:
        return self.agrees and (self.regression is None or self.regression.passed)

    @property
    def is_unremarkable(self) -> bool:
        return self.passed and not any(run.differs or run.unchecked for run in self.runs)

    @property
    def ran_our_kernels(self) -> bool:
        return any(run.launches for run in self.runs)
