"""What kernels are made for."""

from dataclasses import dataclass, field

from onnxfuse._plan.tuning import Tuning
from onnxfuse._target_api.target import Target


@dataclass(frozen=True)
class CompileOptions:
    target: Target
    precision: str  # of the fused ops that state none, and of the nodes outside any
    tuning: Tuning = field(default_factory=Tuning)
    always_overlaps: bool = False  # a windowed op overlaps its transfers even where that does not pay

    @property
    def windows(self) -> str:
        return "always" if self.always_overlaps else "auto" if self.target.overlaps_transfers else "never"
