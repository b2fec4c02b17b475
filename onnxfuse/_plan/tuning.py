"""What `onnxfuse tune` measured to be faster than the defaults, as a plan uses it."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from onnxfuse._codegen.launch import Choice

Settings = Mapping[str, object]


class Place(NamedTuple):
    """A kernel at some sizes, in terms that outlast a release."""

    function: str  # of its fused op, which is named by a hash of its body
    kind: str
    extents: tuple[int, ...]  # of its loops


@dataclass(frozen=True)
class Tuning:
    schedules: Mapping[Place, Settings] = field(default_factory=dict)
    left_to_onnx_runtime: frozenset[str] = frozenset()  # functions
    shapes: Sequence[Mapping[str, Sequence[int]]] = ()  # of the inputs that it was timed on
    used: set[Place] = field(default_factory=set, compare=False, init=False)  # by the plans so far

    @cached_property
    def functions(self) -> frozenset[str]:
        return frozenset(place.function for place in self.schedules)

    def choice(self, place: Place, candidates: Callable[[], list[Choice]]) -> Choice | None:
        """A file can only pick among the legal schedules, so it cannot make a kernel wrong."""
        if (settings := self.schedules.get(place)) is None:
            return None
        found = next((x for x in candidates() if x.settings() == settings), None)
        if found is None:
            logging.getLogger("onnxfuse").warning(
                "the tuned schedule of %s is not one that this onnxfuse has for it; tune the model again",
                place.function,
            )
        else:
            self.used.add(place)
        return found
