"""The changes that would gain most, each with its command."""

from collections.abc import Iterator
from typing import NamedTuple

from onnxfuse._report import misses
from onnxfuse._report.commands import Commands
from onnxfuse._report.estimate import estimated_nanoseconds
from onnxfuse._report.formats import LEAST_SPEED_UP, with_twice_the_error
from onnxfuse._report.naming import folded
from onnxfuse._report.profile import Profile
from onnxfuse._report.render.wording import counted, percent
from onnxfuse._report.schema import Calibration, FusedOp

NO_ADVICE = "No change that onnxfuse knows of would gain 1% of the time."
_MOST_SHOWN = 3
_FLOAT32 = ("float", "split tf32", "tf32", "Winograd 2x2", "Winograd 4x4")
_TUNED_KINDS = ("gemm", "conv", "attention")
_LEAST_HOST_SHARE = 0.1  # less may be the noise between two timings


class Advice(NamedTuple):
    share: float  # of a call's time, that it would save
    words: str
    command: str
    is_bound: bool = True  # it cannot save more

    @property
    def gain(self) -> str:
        return f"{'up to' if self.is_bound else 'about'} {percent(self.share)}"


def advice(profile: Profile, commands: Commands) -> list[Advice]:
    found = [*_cures(profile, commands), *_precisions(profile, commands), *_from_timings(profile, commands)]
    return sorted((x for x in found if x.share >= misses.NEGLIGIBLE), key=lambda x: -x.share)[:_MOST_SHOWN]


def _share(profile: Profile, nanoseconds: float) -> float:
    return min(profile.share(nanoseconds), 0.99)


def _cures(profile: Profile, commands: Commands) -> Iterator[Advice]:
    for found, noun, fate in (
        (misses.left(profile, commands), "node", "in ONNX Runtime"),
        (misses.refused(profile, commands), "fusion", "refused"),
    ):
        for alike in folded(
            (x for x in found if x.cure.is_needed and x.cure.command), lambda x: x.cure.words
        ):
            first, count = alike[0], sum(len(x.nodes) for x in alike)
            example = f"{first.subject.removesuffix(' not fused')} at {first.nodes[0]}"
            lead = f"{counted(count, noun)} {fate}{', such as' if count > 1 else ':'}"
            words = f"{lead} {example}. {first.cure.words}"
            yield Advice(
                _share(profile, sum(x.nanoseconds for x in alike)), words, first.cure.command, is_bound=False
            )


def _precisions(profile: Profile, commands: Commands) -> Iterator[Advice]:
    report = profile.report
    if calibration := report.get("calibration"):
        yield from _looser(profile, calibration, commands)
        if "reason" not in calibration:
            return
    elif (share := _narrowing(profile, "8-bit", 4)) > 1 - 1 / LEAST_SPEED_UP:
        words = f"Quantize the layers that can bear it. {commands.placeholders}"
        yield Advice(share, words, commands.calibrate("--min-cosine", "0.999"))
    if commands.device != "cpu" and report["assumptions"]["precision"] not in ("fp16", "bf16"):
        words = "Multiply in float16, and check that the outputs bear it."
        yield Advice(
            _narrowing(profile, "half", 2),
            words,
            commands.optimize_again("fp16", "--precision", "fp16", "--verify"),
        )


def _narrowing(profile: Profile, arithmetic: str, shrinking: int) -> float:
    """The share that is saved if float32 products took that arithmetic, and moved fewer bytes."""

    def saved(op: FusedOp) -> float:
        before = estimated_nanoseconds(op, profile.roofline)
        if not op["flops"] or op.get("arithmetic", "float") not in _FLOAT32 or not before:
            return 0
        if op["kind"] == "attention" and arithmetic == "8-bit":
            return 0
        narrow: FusedOp = {**op, "arithmetic": arithmetic, "bytes": op["bytes"] // shrinking}
        return profile.of(op) * max(1 - estimated_nanoseconds(narrow, profile.roofline) / before, 0)

    return _share(profile, sum(map(saved, profile.report["fused_ops"])))


def _looser(profile: Profile, calibration: Calibration, commands: Commands) -> Iterator[Advice]:
    """A tolerance of twice the error, if faster choices were expected to err by no more than that."""
    own = max(calibration["speed_up"], 1)
    fastest = max((x["speed_up"] for x in calibration["frontier"] if x["error"] <= 2), default=0)
    if fastest <= own:
        return
    looser = with_twice_the_error(calibration["tolerance"]).items()
    options = [word for key, x in looser for word in (f"--{key.replace('_', '-')}", str(x))]
    share = _share(profile, profile.nanoseconds * (1 - own / fastest))
    yield Advice(
        share, f"Allow twice the error, if you can. {commands.placeholders}", commands.calibrate(*options)
    )


def _from_timings(profile: Profile, commands: Commands) -> Iterator[Advice]:
    if not profile.is_measured:
        return
    if commands.device == "cuda":
        tuned = (x for x in profile.layers if x.ops[0]["kind"] in _TUNED_KINDS)
        slack = sum(x.nanoseconds * (1 - x.efficiency) for x in tuned)
        yield Advice(_share(profile, slack), "Find the fastest schedules for this GPU.", commands.tune())
    if (host := _share(profile, profile.call_nanoseconds - profile.nanoseconds)) > _LEAST_HOST_SHARE:
        yield Advice(host, "Build a library, which spends no time in Python.", commands.build())
