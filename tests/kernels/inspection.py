"""Force a schedule on a template, and see what a session launched."""

import contextlib
from dataclasses import astuple
from types import SimpleNamespace
from unittest import mock

import ml_dtypes
import numpy as np

from onnxfuse import InferenceSession
from onnxfuse._codegen.generator import Schedule
from onnxfuse._plan.emit import guards_of
from onnxfuse._plan_ir.conditions import Matcher
from onnxfuse._plan_ir.launches import text_at
from onnxfuse._runtime import engine
from onnxfuse._targets.cuda import target
from onnxfuse._targets.cuda.codegen.gemm.problem import GemmConfig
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


def calls_of(partition, sizes):
    """What the partition launches at these sizes, in order."""
    variants = [partition.specializers[step.dispatch].variant_at(sizes) for step in partition.plan.steps]
    return [
        SimpleNamespace(
            name=launch.name,
            kind=launch.kind,
            source=launch.kernel and launch.kernel.source,
            schedule=text_at(launch.schedule, sizes),
            settings=variant.settings_at(sizes),
            arithmetic=variant.arithmetic,
            grid=launch.grid,
            transfer=launch.transfer,
        )
        for variant in variants
        for launch in variant.at(sizes).launches
    ]


def last_calls(session):
    """The launches of the last partition of the last run."""
    partition, binding = session._last_visits[-1]
    return calls_of(partition, binding.sizes)


def weights_of(session):
    """The packed weights that it has loaded."""
    return list(session._engine.interpreter.loader.weights)


class IllegalSchedule(AssertionError):
    """The forced schedule is not among the candidates for the test's problem."""


@contextlib.contextmanager
def _forcing(config, pick):
    """Sessions that are opened meanwhile take `config` as they would a tuned one."""
    picked = []

    def schedule(function, generator, sizes):
        candidates = generator.candidates(sizes.sizes)
        if not candidates or type(candidates[0].config) is not type(config):
            return None
        for symbol in generator.symbols:  # so that it is asked again at any other size
            sizes.at_least(symbol.expr, sizes.sizes[symbol]), sizes.at_most(symbol.expr, sizes.sizes[symbol])
        if (splits := pick(candidates)) is None:
            raise IllegalSchedule(f"{config} is not legal at {sizes.sizes}")
        picked.append(splits)
        return Schedule(config, splits)

    tuning = SimpleNamespace(schedule=schedule, left_to_onnx_runtime=())
    with mock.patch.object(engine, "tuning_for", return_value=tuning):
        yield
    assert picked


def forced_gemm(config, split=False):
    """Without `split` there is no split-K. With it, K is split in about three."""

    def pick(candidates):
        # A short K leaves a candidate fewer stages.
        alike = [x for x in candidates if x.config == config.for_k_tiles(x.config.stages)]
        return min(
            (x.splits for x in alike if (x.splits > 1) == split), key=lambda x: (abs(x - 3), x), default=None
        )

    return _forcing(config, pick)


def forced_attention(config):
    """The keys are split as many ways as the config allows."""
    return _forcing(
        config, lambda candidates: max((x.splits for x in candidates if x.config == config), default=None)
    )


def shown(value):
    """A test id for a config, such as 64x64-2x2-3-mma."""
    if isinstance(value, GemmConfig):
        shape = f"{value.tile_m}x{value.tile_n}-{value.warps_m}x{value.warps_n}"
        return f"{shape}-{value.stages}-{value.mainloop.name.lower()}" + "-cluster" * (value.cluster > 1)
    return value if isinstance(value, str) else "-".join(map(str, astuple(value)))


def last_schedules(session):
    return " ".join(call.schedule for call in last_calls(session))


def assert_scheduled(session, words, cpu_define):
    """A CUDA schedule has the `words`. A cpu schedule has only block sizes, so its C has the `cpu_define`."""
    if session.device == "cpu":
        assert any(f"#define {cpu_define}\n" in call.source for call in last_calls(session))
    else:
        assert words in last_schedules(session)


def counters_of(session):
    """Of all that the emulator has run for it."""
    return session._device.counters


def planned(model, feeds, **options):
    """The one partition that the feeds lead to, and its sizes. Nothing is compiled."""
    session = InferenceSession(model, "emulator", **options)
    return session._engine.first_partition(session._inputs.checked(feeds))


def guards_hold(shape_env, sizes):
    return Matcher([guards_of(shape_env)]).first(sizes) is not None


def planted(right, wrong, also=""):
    """Every kernel whose own text holds `also` is compiled with `wrong` in the place of `right`."""

    def compile_wrongly(source, arch):
        headers, start, body = source.partition('extern "C"')
        return compile_cuda(headers + start + (body.replace(right, wrong) if also in body else body), arch)

    return mock.patch.object(target, "compile_cuda", compile_wrongly)
