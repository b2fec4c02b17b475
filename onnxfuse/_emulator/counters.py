"""What launches did. These are counts of PTX, not timings."""

from dataclasses import astuple, dataclass


@dataclass(frozen=True)
class Counters:
    warp_instructions: int = 0
    tensor_core_instructions: int = 0
    load_sectors: int = 0
    store_sectors: int = 0
    bank_conflicts: int = 0

    @property
    def global_sectors(self) -> int:
        return self.load_sectors + self.store_sectors

    def __add__(self, other: "Counters") -> "Counters":
        return Counters(*(own + its for own, its in zip(astuple(self), astuple(other), strict=True)))


@dataclass(frozen=True)
class Profile:
    """One launch's counters, and where they arose."""

    total: Counters
    loops: list[Counters]  # of each outermost loop that ran, in the order of the code
    sectors: dict[int, int]  # through each pointer or tensor map, by argument number
    executions: list[tuple[str, int]]  # each statement that ran, and how often a warp ran it
