"""Where one node of the original went, and why it went no further."""

import difflib
import re
from collections.abc import Iterator

from onnxfuse._report import misses
from onnxfuse._report.commands import Commands
from onnxfuse._report.profile import Profile
from onnxfuse._report.render.lines import Line, Prose, indented
from onnxfuse._report.render.text import miss_lines
from onnxfuse._report.render.wording import counted, duration, printable, quantity
from onnxfuse._report.schema import FusedOp, Report
from onnxfuse._support.errors import InputError
from onnxfuse._support.kinds import WINDOWED

_MOST_SUGGESTIONS, _MOST_OWNERS = 5, 3


def explanation(profile: Profile, commands: Commands, name: str) -> list[Line]:
    """`name` is a node's or a fused op's, as it is or as a report prints it, or a part that only one has."""
    name = _resolved(report := profile.report, name)
    owners = [
        op for op in report["fused_ops"] if op["id"] == name or any(x["name"] == name for x in op["nodes"])
    ]
    lines: list[Line] = [[(name, "bold")]]
    if len(owners) > 1:
        lines.append(
            indented(2, f"It costs too little to store, so each of {len(owners):,} fused ops recomputes it.")
        )
    lines += (line for op in owners[:_MOST_OWNERS] for line in _fused_op_lines(profile, op, name))
    lines += (
        indented(2, f"ONNX Runtime runs it: {x['reason']}") for x in report["fallbacks"] if x["node"] == name
    )
    for miss in (x for x in misses.left(profile, commands) if name in x.nodes):
        together = f"With {len(miss.nodes) - 1:,} like it, it" if len(miss.nodes) > 1 else "It"
        lines.append(indented(2, f"{together} takes {miss.cost}, {profile.basis}. {miss.cure.words}"))
    lines += (indented(2, fate) for fate, names in report.get("other_nodes", {}).items() if name in names)
    own = {name, *(x["name"] for op in owners[:1] * (len(owners) == 1) for x in op["nodes"])}
    refusals = [
        x
        for x in report["refusals"]
        if x["node"] in own or re.search(rf"(?<!\S){re.escape(name)}(?![^\s,])", x["reason"])
    ]
    if refusals:
        lines += [
            "",
            [("Not fused further", "bold")],
            *miss_lines(misses.refused(profile, commands, refusals)),
        ]
    return lines


def _fused_op_lines(profile: Profile, op: FusedOp, name: str) -> Iterator[Line]:
    kind = "windowed op" if op["kind"] == WINDOWED else op["kind"]
    whole = f"{kind} of {counted(len(op['nodes']), 'node')}"
    yield indented(2, f"A fused {whole}." if op["id"] == name else f"It is in {op['id']}, a fused {whole}.")
    rank = next(rank for rank, x in enumerate(profile.layers, 1) if any(y is op for y in x.ops))
    rows = {
        "Time": f"{duration(profile.of(op))}, {profile.basis}; rank {rank} of {len(profile.layers)}",
        "Kernels": ", ".join(op["kernels"]),
        "Schedule": op["schedule"],
        "Traffic": quantity(op["bytes"], "B"),
    }
    yield from (Prose([(f"    {label:<10}", "")], text) for label, text in rows.items() if text)
    width = max((len(printable(x["op_type"])) for x in op["nodes"]), default=0)
    for number, node in enumerate(op["nodes"]):
        text = f"    {'' if number else 'Nodes':<10}{printable(node['op_type']):<{width}}  {node['name']}"
        yield [(text, "bold" if node["name"] == name else "dim" * node.get("is_free", False))]


def _resolved(report: Report, name: str) -> str:
    known = dict.fromkeys(
        [
            *(x["name"] for op in report["fused_ops"] for x in op["nodes"]),
            *(op["id"] for op in report["fused_ops"]),
            *(x["node"] for x in report["fallbacks"]),
            *(x["node"] for x in report["refusals"]),
            *(x for names in report.get("other_nodes", {}).values() for x in names),
        ]
    )
    if name in known:
        return name
    found = [x for x in known if printable(x) == name] or [x for x in known if name and name in printable(x)]
    if len(found) == 1:
        return found[0]
    if found:
        listed = ", ".join(found[:_MOST_SUGGESTIONS]) + ", ..." * (len(found) > _MOST_SUGGESTIONS)
        raise InputError(f"{len(found):,} nodes have {name!r} in their names: {listed}")
    close = difflib.get_close_matches(name, known, _MOST_SUGGESTIONS)
    hint = f"; the nearest are {', '.join(close)}" if close else ""
    if "other_nodes" not in report:
        hint += "; this report is older, and lists only the nodes that do work"
    raise InputError(f"there is no node {name!r}{hint}")
