"""What each refusal and each fallback costs, and what would cure it."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from onnxfuse._report.commands import Commands
from onnxfuse._report.estimate import round_trip_nanoseconds
from onnxfuse._report.naming import folded
from onnxfuse._report.profile import Profile
from onnxfuse._report.render.wording import duration, percent
from onnxfuse._report.schema import Fallback, Refusal

NEGLIGIBLE = 0.01  # of a run's time
# The numbers that tell one layer's names from the next one's: layer.3, Add_17, val_2.
_NUMBER_IN_A_NAME = re.compile(r"(?<=[^\W\d][_./:-])\d+|(?<=/)\d+")

# Words of a reason, and the change to the model that removes it.
_FALLBACK_CURES = {
    "kernels need opset": "Export the model again with opset 17 or later.",
    "is newer than opset": "Upgrade onnxfuse, or export the model with an older opset.",
    "depends on data": "Give its result a fixed size, with a mask or padding, or do it after the model.",
    "optional outputs": "Export it without the outputs that nothing needs.",
    "its attribute": "Export it without that attribute.",
    "no kernel reads": "Cast its input to a type that kernels take, or do it before the model.",
    "no kernel for this op": "Write it with ops that have kernels, or do it outside the model.",
}
_ATTENTION_CURES = {
    "never reach memory": "Export it with no other use of the attention weights, such as an output.",
    "head size": "Export the model with a constant head size of at most 256.",
    "quantiz": "Leave the attention's two products out when you quantize the model.",
}


class Cure(NamedTuple):
    words: str
    command: str = ""
    is_needed: bool = True


class Miss(NamedTuple):
    """Refusals or fallbacks that differ only in their layer. Reads as "{subject} at {nodes[0]}: {reason}"."""

    subject: str
    nodes: list[str]
    reason: str
    nanoseconds: float  # of them all
    share: float
    cure: Cure

    @property
    def cost(self) -> str:
        return f"{duration(self.nanoseconds)} ({percent(self.share)})"


def refused(profile: Profile, commands: Commands, refusals: Iterable[Refusal] | None = None) -> list[Miss]:
    """Their time is always an estimate: a launch, and the traffic of the tensor in between."""
    found = []
    refusals = profile.report["refusals"] if refusals is None else refusals
    for alike in folded(refusals, lambda x: (x["kind"], _NUMBER_IN_A_NAME.sub("#", x["reason"]))):
        alike.sort(key=lambda x: -x.get("bytes", 0))
        first, nbytes = alike[0], sum(x.get("bytes", 0) for x in alike)
        launches = len(alike) * (2 if first["kind"] == "attention" else 1)  # which would join three kernels
        time = round_trip_nanoseconds(launches, nbytes, profile.roofline)
        cure, nodes = _refusal_cure(first, profile.share(time), commands), [x["node"] for x in alike]
        found.append(
            Miss(f"{first['kind']} not fused", nodes, first["reason"], time, profile.share(time), cure)
        )
    return sorted(found, key=lambda x: (not x.cure.is_needed, -x.nanoseconds))


def left(profile: Profile, commands: Commands) -> list[Miss]:
    found, fallbacks = [], profile.report["fallbacks"]
    for alike in folded(fallbacks, lambda x: (x["op_type"], _NUMBER_IN_A_NAME.sub("#", x["reason"]))):
        alike.sort(key=lambda x: -profile.of_fallback(x))
        first, time = alike[0], sum(map(profile.of_fallback, alike))
        cure, nodes = _fallback_cure(first, profile.share(time), commands), [x["node"] for x in alike]
        found.append(Miss(first["op_type"], nodes, first["reason"], time, profile.share(time), cure))
    return sorted(found, key=lambda x: -x.nanoseconds)


def _refusal_cure(refusal: Refusal, share: float, commands: Commands) -> Cure:
    kind, reason = refusal["kind"], refusal["reason"]
    if "on request" in reason or reason.endswith(" was asked for"):
        return Cure("Optimize it again without --skip and --only.", commands.optimize_again("new"))
    if kind == "pattern":
        return Cure("Change the pattern, or leave it out.")
    if kind != "attention":
        return _nothing("it is an ordinary boundary between two kernels")
    if share < NEGLIGIBLE:
        return _nothing("it costs under 1% of the time")
    words = next((x for key, x in _ATTENTION_CURES.items() if key in reason), None)
    words = words or "Export it as MatMul, Softmax over the keys and MatMul, with only pointwise ops between."
    return Cure(words, commands.explain(refusal["node"]))


def _fallback_cure(node: Fallback, share: float, commands: Commands) -> Cure:
    reason = node["reason"]
    if "on request" in reason:
        return Cure("Give it back to its kernels.", commands.optimize_again("new", "--fallback", "none"))
    if node.get("is_untaken") and not share:
        return _nothing("these inputs do not take its branch")
    if share < NEGLIGIBLE:
        return _nothing("it takes under 1% of the time")
    if node["op_type"].startswith("Random"):
        words = "Draw the numbers outside the model, and feed them as an input."
    else:
        cures = (x for key, x in _FALLBACK_CURES.items() if key in reason)
        words = next(cures, "Export it without that feature, or do it outside the model.")
    return Cure(words, commands.explain(node["node"]))


def _nothing(why: str) -> Cure:
    return Cure(f"Nothing is needed: {why}.", is_needed=False)
