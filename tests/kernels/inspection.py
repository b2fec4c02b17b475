"""Force a schedule on a template, and see what a session launched."""

import contextlib
from unittest import mock

import ml_dtypes
import numpy as np

from onnxfuse import InferenceSession
from onnxfuse._codegen.launch import Choice
from onnxfuse._targets import compiling
from onnxfuse._targets.cuda.codegen.attention import config as attention_config
from onnxfuse._targets.cuda.codegen.gemm import config as gemm_config
from onnxfuse._toolchain import compile_cuda

# An element type in ONNX's text syntax and in NumPy, and the precision to run it at.
ARITHMETICS = {
    "tf32": ("float", np.float32, "tf32"),
    "fp32": ("float", np.float32, "fp32"),
    "fp16": ("float16", np.float16, "fp32"),
    "bf16": ("bfloat16", ml_dtypes.bfloat16, "fp32"),
    "double": ("double", np.float64, "fp32"),
    "int32": ("int32", np.int32, "fp32"),
    "int64": ("int64", np.int64, "fp32"),
}


def last_calls(session):
    """The kernel calls of the plan that ran last."""
    *_, prepared = session._engine.executor._prepared.values()
    return [prepared.plan.calls[launch.call] for launch in prepared.plan.arrangement.launches]


class IllegalSchedule(AssertionError):
    """The forced schedule is not among the candidates for the test's problem."""


@contextlib.contextmanager
def _forcing(module, schedule, pick):
    default, picked, loop = module.choose, [], schedule.settings()["loop"]

    def choose(problem, target, *rest):
        if loop == "wgmma" and not target.has_wgmma:  # a report is for the default architecture
            return default(problem, target, *rest)
        picked.append(pick(list(module.candidates(problem, target, *rest))))
        if not picked[-1]:
            raise IllegalSchedule(f"{schedule} is not legal for {problem}")
        return picked[-1]

    with mock.patch.object(module, "choose", side_effect=choose):
        yield
    assert picked


def forced_tiling(tiling, split=False):
    """Without `split` the depth is whole. With it, it is split in about three."""

    def pick(candidates):
        counts = [count for one, count in candidates if one == tiling and (count > 1) == split]
        return counts and Choice(tiling, min(counts, key=lambda count: abs(count - 3)))

    return _forcing(gemm_config, tiling, pick)


def forced_attention(schedule):
    """The keys are split as many ways as the schedule allows."""

    def pick(candidates):
        return next((choice for choice in reversed(candidates) if choice[0] == schedule), None)

    return _forcing(attention_config, schedule, pick)


def last_schedules(session):
    return " ".join(call.schedule for call in last_calls(session))


def assert_scheduled(session, words, cpu_define):
    """A CUDA schedule has the `words`. A cpu schedule has only block sizes, so its C has the `cpu_define`."""
    if session.device == "cpu":
        assert any(f"#define {cpu_define}\n" in call.code.source for call in last_calls(session))
    else:
        assert words in last_schedules(session)


def counters_of(session):
    """Of all that the emulator has run for it."""
    return session._engine.executor.device.counters


def planned(model, feeds, **options):
    """The one stage that the feeds lead to, and its sizes. Nothing is compiled."""
    session = InferenceSession(model, "emulator", **options)
    return session._engine.first_stage(session._inputs.checked(feeds))


def planted(right, wrong, also=""):
    """Every kernel whose own text holds `also` is compiled with `wrong` in the place of `right`."""

    def compile_wrongly(source, arch):
        headers, start, body = source.partition('extern "C"')
        return compile_cuda(headers + start + (body.replace(right, wrong) if also in body else body), arch)

    return mock.patch.object(compiling, "compile_cuda", compile_wrongly)
