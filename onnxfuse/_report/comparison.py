"""Two reports side by side, op by op."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from onnxfuse._report.naming import folded, op_list, title
from onnxfuse._report.profile import Profile
from onnxfuse._report.render.wording import duration, quantity, shapes_text
from onnxfuse._report.schema import Report
from onnxfuse._target_api.roofline import Roofline

_NOISE, _LEAST_SHARE = 0.1, 0.01  # of an op's own measured time, and of the run's
_LEFT = "fallback"


class _Step(NamedTuple):
    """A fused op, or a node in ONNX Runtime."""

    id: str
    title: str
    kind: str
    nodes: dict[str, str]  # op types by name
    ops: str
    flops: int
    facts: dict[str, str]
    nanoseconds: float


class Row(NamedTuple):
    """Steps that changed alike."""

    title: str
    id: str  # in the new report, or empty
    kind: str
    repeats: int
    before: float  # nanoseconds of them all
    after: float
    changes: str

    @property
    def cells(self) -> list[str]:
        return [duration(self.before), duration(self.after), _signed(self.after - self.before)]


class Total(NamedTuple):
    label: str
    before: str
    after: str
    change: str


class Comparison(NamedTuple):
    name: str  # of the older one
    basis: str
    totals: list[Total]
    caveats: list[str]
    rows: list[Row]  # the largest change in time first
    unchanged: int


def compare(report: Report, older: Report, name: str, roofline: Roofline | None = None) -> Comparison:
    """A measurement is never set against an estimate."""
    if not all("nanoseconds" in op for x in (report, older) for op in x["fused_ops"]):
        report, older = map(_without_instructions, (report, older))
    then, now = Profile(older, roofline), Profile(report, roofline)
    if then.is_measured != now.is_measured:
        then, now = (Profile(x.report, x.roofline) for x in (then, now))
    pairs = list(_paired(_steps(then), _steps(now)))
    groups = folded(pairs, lambda pair: (*((x.kind, x.ops, x.flops) for x in pair if x), _changes(*pair)))
    rows = [x for x in map(_row, groups) if x.changes or _has_moved(x, now)]
    return Comparison(
        name=name,
        basis=now.basis if now.basis == then.basis else f"{then.basis}, and now {now.basis}",
        totals=list(_totals(then, now)),
        caveats=list(_caveats(older, report)),
        rows=sorted(rows, key=lambda x: -abs(x.after - x.before)),
        unchanged=len(pairs) - sum(x.repeats for x in rows),
    )


def _without_instructions(report: Report) -> Report:
    """Earlier releases did not count them, and the two estimates must be made alike."""
    return {**report, "fused_ops": [{**x, "instructions": 0} for x in report["fused_ops"]]}


def _steps(profile: Profile) -> list[_Step]:
    steps, left = [], {x["node"] for x in profile.report["fallbacks"]}
    for op in profile.report["fused_ops"]:
        nodes = {x["name"]: x["op_type"] for x in op["nodes"] if not x.get("is_free")}
        if op["kernels"] or left.isdisjoint(nodes):
            facts = {
                "arithmetic": op.get("arithmetic", ""),
                "launches": str(len(op["kernels"])),
                "work": quantity(op["flops"], "FLOP"),
                "traffic": quantity(op["bytes"], "B"),
                "schedule": op["schedule"],
            }
            steps.append(
                _Step(op["id"], title(op), op["kind"], nodes, op_list(op), op["flops"], facts, profile.of(op))
            )
    for x in profile.report["fallbacks"]:
        name, op_type = x["node"], x["op_type"]
        steps.append(_Step(name, name, _LEFT, {name: op_type}, op_type, 0, {}, profile.of_fallback(x)))
    return steps


def _paired(old: Sequence[_Step], new: Sequence[_Step]) -> Iterator[tuple[_Step | None, _Step | None]]:
    """The surest evidence comes first. A new export renames and renumbers, so a name alone is the weakest."""
    keys: list[Callable[[_Step], Hashable]] = [
        lambda x: (x.title, x.kind, x.ops, x.flops),
        lambda x: x.flops and (x.title, x.kind, x.flops),
        lambda x: (x.kind, x.ops, x.flops, x.facts.get("traffic")),
        lambda x: x.flops and (x.kind, x.flops),
        lambda x: (x.title, x.nodes.get(x.title)),
        lambda x: x.id,
        lambda x: (x.kind, x.ops),
    ]
    for key in keys:
        waiting: dict[Hashable, deque[int]] = defaultdict(deque)
        for place, step in enumerate(old):
            waiting[key(step)].append(place)
        taken, rest = set(), []
        for step in new:
            if (own := key(step)) and waiting[own]:
                taken.add(place := waiting[own].popleft())
                yield old[place], step
            else:
                rest.append(step)
        old, new = [x for place, x in enumerate(old) if place not in taken], rest
    yield from ((x, None) for x in old)
    yield from ((None, x) for x in new)


def _changes(old: _Step | None, new: _Step | None) -> str:
    if old is None or new is None:
        step = old or new
        assert step
        return f"{'gone' if old else 'new'}{' in ONNX Runtime' * (step.kind == _LEFT)}: {step.ops}"
    if _LEFT in (old.kind, new.kind):
        return (
            ""
            if old.kind == new.kind
            else "now in ONNX Runtime"
            if new.kind == _LEFT
            else f"now a fused {new.kind}"
        )
    then, now = Counter(old.nodes.values()), Counter(new.nodes.values())
    found = [f"{old.kind} -> {new.kind}"] * (old.kind != new.kind)
    for verb, counts in (("gains", now - then), ("loses", then - now)):
        listed = ", ".join(x if count == 1 else f"{x} x{count}" for x, count in sorted(counts.items()))
        found += [f"{verb} {listed}"] * bool(listed)
    differing = {
        key: (x, new.facts[key]) for key, x in old.facts.items() if x and new.facts[key] not in (x, "")
    }
    # A schedule follows from the rest, and is long.
    if found or len(differing) > 1:
        differing.pop("schedule", None)
    return "; ".join(found + [f"{key} {a} -> {b}" for key, (a, b) in differing.items()])


def _row(pairs: Sequence[tuple[_Step | None, _Step | None]]) -> Row:
    old, new = pairs[0]
    shown = new or old
    assert shown
    before, after = (sum(x.nanoseconds for x in side if x) for side in zip(*pairs, strict=True))
    return Row(shown.title, new.id if new else "", shown.kind, len(pairs), before, after, _changes(old, new))


def _has_moved(row: Row, profile: Profile) -> bool:
    change = abs(row.after - row.before)
    return change > _NOISE * row.before and profile.share(change) > _LEAST_SHARE


def _totals(then: Profile, now: Profile) -> Iterator[Total]:
    def total(label: str, before: float, after: float, text: Callable[[int], str]) -> Total:
        change = f"{after / before - 1:+.1%}" if before and round(before) != round(after) else ""
        return Total(label, text(round(before)), text(round(after)), change)

    old, new = then.report["summary"], now.report["summary"]
    yield total("Time", then.call_nanoseconds, now.call_nanoseconds, duration)
    yield total("Launches", old["kernels_after"], new["kernels_after"], "{:,}".format)
    yield total("Memory traffic", old["bytes_after"], new["bytes_after"], lambda x: quantity(x, "B"))
    yield total("Fallback nodes", old["fallback_nodes"], new["fallback_nodes"], "{:,}".format)


def _caveats(older: Report, report: Report) -> Iterator[str]:
    then, now = older["assumptions"], report["assumptions"]
    if then["shapes"] != now["shapes"]:
        yield f"The shapes differ: {shapes_text(then['shapes'])} -> {shapes_text(now['shapes'])}."
    if then["precision"] != now["precision"]:
        yield f"The precision differs: {then['precision']} -> {now['precision']}."
    if then["arch"] != now["arch"]:
        yield f"The hardware differs: {then['arch']} -> {now['arch']}."


def _signed(nanoseconds: float) -> str:
    return "" if abs(nanoseconds) < 1 else ("+" if nanoseconds > 0 else "-") + duration(abs(nanoseconds))
