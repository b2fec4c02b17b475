"""The comparison as a table, and the targets that it is held to."""

import statistics
from collections.abc import Iterator, Sequence

from benchmarks.triton.comparison import Comparison
from onnxfuse._report.render.wording import aligned

_MOST_MEAN, _MOST_RATIO, _MOST_MOVES = 1.05, 1.25, 1.05
_HEADINGS = (
    "case",
    "loop SASS",
    "ratio",
    "rounding too",
    "sectors",
    "ratio",
    "operand",
    "conflicts",
    "registers",
    "spills",
    "occupancy",
    "waves",
    "schedule",
)


def table(comparisons: Sequence[Comparison]) -> str:
    """With the means of each family too, since a weak peer in one would flatter the mean of all."""
    families: dict[str, list[Comparison]] = {}
    for x in comparisons:
        families.setdefault(_family(x), []).append(x)
    means = [["ours over Triton's", "cases", "instructions", "worst", "sectors", "worst", ""]]
    for name, own in [*families.items(), ("all", comparisons)]:
        instructions, sectors = _means(own).values()
        figures = (
            instructions,
            max(x.instruction_ratio for x in own),
            sectors,
            max(x.sector_ratio for x in own),
        )
        means.append([name, str(len(own)), *(f"{x:.2f}" for x in figures), ""])
    return "\n".join([*aligned([_HEADINGS, *map(_row, comparisons)]), "", *aligned(means)])


def _family(x: Comparison) -> str:
    if x.is_memory_bound:
        return "GEMVs" if "one token" in x.case else "rows, pointwise, transposes"
    return "attention" if x.case.startswith("attention") else f"{x.case.split()[-1]} GEMMs"


def _row(x: Comparison) -> list[str]:
    def both(field: str, style: str = "") -> str:
        return "/".join(format(getattr(side, field), style) for side in (x.ours, x.triton))

    return [
        x.case,
        "/".join(f"{side.loop_instructions}{'' if side.is_a_loop else '*'}" for side in (x.ours, x.triton)),
        f"{x.instruction_ratio:.2f}",
        f"{x.ours.cost_with_rounding / x.triton.cost:.2f}" if "tf32" in x.schedule else "",
        both("sectors"),
        f"{x.sector_ratio:.2f}",
        both("operand_moves", ".2f") if x.is_memory_bound else "",
        both("bank_conflicts"),
        both("registers"),
        both("spill_bytes"),
        both("occupancy", ".0%"),
        both("waves", ".1f"),
        x.schedule,
    ]


def _means(comparisons: Sequence[Comparison]) -> dict[str, float]:
    return {
        "instructions": statistics.geometric_mean(x.instruction_ratio for x in comparisons),
        "sectors": statistics.geometric_mean(x.sector_ratio for x in comparisons),
    }


def misses(comparisons: Sequence[Comparison]) -> Iterator[str]:
    yield from (
        f"the mean for {name} is {mean:.3f}"
        for name, mean in _means(comparisons).items()
        if mean > _MOST_MEAN
    )
    for x in comparisons:
        faults = {
            f"{x.instruction_ratio:.2f} times the instructions": x.instruction_ratio > _MOST_RATIO,
            f"{x.sector_ratio:.2f} times the sectors": x.sector_ratio > _MOST_RATIO,
            f"its largest operand moves {x.ours.operand_moves:.2f} times": x.is_memory_bound
            and x.ours.operand_moves > _MOST_MOVES,
            "bank conflicts": x.ours.bank_conflicts,
            "spills": x.ours.spill_bytes,
            "no loop where Triton has one, or the reverse": x.ours.is_a_loop != x.triton.is_a_loop,
        }
        yield from (f"{x.case}: {fault}" for fault, holds in faults.items() if holds)
