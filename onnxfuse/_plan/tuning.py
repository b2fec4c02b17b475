"""What `onnxfuse tune` measured to be faster than the defaults, as a plan uses it."""

import logging
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from onnxfuse._codegen.generator import Generator, Schedule
from onnxfuse._codegen.guards import SizeGuards
from onnxfuse._lowering.kernel_ir.kernels import extent_of
from onnxfuse._plan_ir.host_expr import equal, host
from onnxfuse._support.locks import cached_property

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
    def places(self) -> dict[str | None, list[Place]]:
        """By function."""
        found: dict[str | None, list[Place]] = defaultdict(list)
        for place in self.schedules:
            found[place.function].append(place)
        return dict(found)

    def schedule(
        self, function: str | None, generator: Generator[Any, Any], sizes: SizeGuards
    ) -> Schedule[Any] | None:
        """The one point at which a schedule is imposed on a kernel. None leaves the choice to `generator`.

        A file can only pick among the legal schedules, so it cannot make a kernel wrong.
        """
        kernel = generator.kernel
        for place in self.places.get(function, ()):
            if (place.kind, len(place.extents)) == (kernel.kind, len(kernel.loops)):
                extents = (host(extent_of(axes)) for axes in kernel.loops)
                if sizes.at_least(math.prod(map(equal, extents, place.extents)), 1):
                    return self._among(generator.candidates(sizes.sizes), place)
        return None

    def _among(self, candidates: Sequence[Schedule[Any]], place: Place) -> Schedule[Any] | None:
        found = next((x for x in candidates if x.settings() == self.schedules[place]), None)
        if found is None:
            logging.getLogger("onnxfuse").warning(
                "the tuned schedule of %s is from another release, or of a kernel family that is not in use "
                "here, so the default runs; tune the model again",
                place.function,
            )
        else:
            self.used.add(place)
        return found
