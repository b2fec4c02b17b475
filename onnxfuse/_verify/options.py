"""How a model is to be verified. docs/verify.md explains each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from onnxfuse._distributed.world import DEFAULT_TIMEOUT
from onnxfuse._verify.tolerance import Setting


@dataclass(frozen=True)
class Options:
    against: Path | None = None
    data: Path | None = None
    # These ask for generated inputs, even where data sets lie beside the model.
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    seed: int | None = None
    device: str | None = None
    precision: str | None = None
    arch: str | None = None
    tuning: Path | None = None
    tolerances: Sequence[Setting] = ()
    others: Sequence[Path] = ()  # models that are verified with the same options
    record: Path | None = None
    baseline: Path | None = None
    diagnose: bool = True
    reproducers: Path | None = None
    rank_timeout: float = DEFAULT_TIMEOUT
