"""Run a built model in stock ONNX Runtime and compare its outputs with the expected ones."""

import contextlib
import shlex
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnxfuse._graph.onnx_runtime import import_runtime
from onnxfuse._graph.tracing.example_shapes import require_fitting_shapes
from onnxfuse._report.render.wording import counted
from onnxfuse._support.errors import InputError
from onnxfuse._verify.built.files import load_built
from onnxfuse._verify.built.session import BuiltSession, UnusableWeightsError
from onnxfuse._verify.comparison import Comparison
from onnxfuse._verify.coverage import listed
from onnxfuse._verify.data.data_sets import DataSets, load_original
from onnxfuse._verify.data.generated_inputs import guess_inputs
from onnxfuse._verify.data.golden_data import DataSet
from onnxfuse._verify.data.recording import record
from onnxfuse._verify.op_by_op import amplification, excused_precision
from onnxfuse._verify.options import Options
from onnxfuse._verify.reference import shows_something, signature, taken_by
from onnxfuse._verify.results import Diagnosis, Library, Run, Verification, compared
from onnxfuse._verify.sensitivity import Sensitivity
from onnxfuse._verify.tolerance import Tolerance


class BuiltVerifier:
    def __init__(self, path: Path, options: Options, on_step: Callable[[str], None]) -> None:
        self._options, self._on_step = options, on_step
        self._built = built = load_built(
            path,
            options.device,
            options.precision,
            arch=options.arch,
            tuning=options.tuning,
            baseline=options.baseline,
        )
        self._original, renamed = load_original(options, built.model)
        self._data_sets = DataSets(path, built.model, self._original, renamed, options, on_step)
        on_step(f"loading {built.library}")
        self._session = BuiltSession(built, is_repeatable=True)
        self._calls = Counter[int]()
        self._rejected: set[str] = set()  # data sets that only the original runs

    def verify(self) -> tuple[Verification, Callable[[object], Diagnosis] | None]:
        built, options, data_sets = self._built, self._options, self._data_sets
        runs, recorded = [], []
        for data_set, _ in data_sets.each(self._session, ()):
            self._on_step(data_set.name)
            if options.record and shows_something(list(data_set.outputs.values())):
                recorded.append(record(data_set, options.record, list(data_sets.reference.inputs)))
            runs.append(self._judged(data_sets.fitted(data_set, self._session)))
        runs = runs or self._any_run()
        verification = Verification(
            model=built.path,
            reference=data_sets.source(),
            device=built.device,
            precision=built.precision,
            runs=runs,
            recorded=recorded,
            not_exercised=[*data_sets.not_exercised, *self._gaps(runs)],
            library=Library(
                path=built.library, targets=built.targets, onnxruntime=import_runtime().__version__
            ),
        )
        failed = next((x for x in runs if not x.agrees), None)
        return verification, (lambda _: self._advice(failed)) if failed and options.diagnose else None

    def _any_run(self) -> list[Run]:
        """There is nothing to compare, but only a run checks the weights in an If's or a Loop's body."""
        model, shapes, seed = self._built.model, self._options.shapes, self._options.seed or 0
        require_fitting_shapes(model, shapes)
        for guess in guess_inputs(model, shapes):
            name = f"generated inputs, seed {seed}"
            data_set = DataSet(name, guess.feeds(seed), {}, Tolerance(), guess.contents)
            # A library hides how its inputs' sizes depend on each other, so every guess may be wrong.
            if not isinstance(run := self._run(self._data_sets.fitted(data_set, self._session)), InputError):
                return [run]
        return []

    def _judged(self, data_set: DataSet) -> Run:
        if not isinstance(run := self._run(data_set), InputError):
            return run
        if self._original is None:
            raise InputError(f"{data_set.name}: {run}") from run
        self._rejected.add(data_set.name)
        return Run(
            name=data_set.name,
            comparisons=[Comparison(next(iter(data_set.outputs)), 0, str(run))],
            unchecked=[],
            launches=None,
            fallback_nodes=0,
            inputs=data_set.contents or {},
            library_calls=0,
        )

    def _run(self, data_set: DataSet) -> Run | InputError:
        """The error is for inputs that the model rejects."""
        session, feeds = self._session, taken_by(self._session, data_set.inputs)
        try:
            outputs = dict(zip(signature(session.get_outputs()), session.run(None, feeds), strict=True))
        except UnusableWeightsError:
            raise
        except InputError as error:
            return error
        profile = session.profile(feeds)
        self._calls += profile.calls
        run = compared(data_set, outputs, self._built.precision, None, profile.fallback_nodes)
        run = replace(run, library_calls=profile.calls.total())
        if run.differs and (evidence := self._amplification(data_set, outputs)):
            return replace(run, is_excused=True, op_by_op=[f"Rounding explains the error: {evidence}."])
        return run

    def _amplification(self, data_set: DataSet, outputs: dict[str, Any]) -> str | None:
        if self._original is None:
            return None
        precision = self._built.precision
        rounding = excused_precision(data_set, precision)
        sensitivity = Sensitivity(
            self._original, data_set.inputs, data_set.outputs, data_set.tolerance, rounding
        )
        with contextlib.suppress(InputError):  # ONNX Runtime may reject the perturbed model
            return amplification(sensitivity, data_set, outputs, precision, self._on_step)
        return None

    def _gaps(self, runs: list[Run]) -> Iterator[str]:
        built, session = self._built, self._session
        if not runs:
            yield "A run, since its inputs could not be guessed without the original."
        for run in (x for x in runs if not x.library_calls and not x.differs):
            yield f"The library on {run.name}, which ran on the original nodes alone."
        if idle := [str(x) for x in session.partitions if x not in self._calls]:
            yield (
                f"{counted(len(idle), 'partition')} that never ran: {listed(idle)}. "
                "In an If or a Loop, only a run checks a partition's weights."
            )
        if any(x.is_excused for x in runs):
            yield (
                "Each op alone, since a library shows no inner values, so rounding would hide a small error. "
                "`onnxfuse verify` checks the fused model op by op."
            )
        if len(built.targets) > 1:
            yield f"The kernels for {listed(built.targets)}, except the one set that this machine chose."
        if built.device == "cuda" and not session.is_on_cuda_provider:
            yield "ONNX Runtime's CUDA provider, which does not work here, so its CPU provider was used."

    def _advice(self, failed: Run) -> Diagnosis:
        built, options = self._built, self._options
        if failed.name in self._rejected:
            finding = "The built model rejects inputs that the original takes."
            return Diagnosis("unknown", finding, ["If no kernel covers their sizes, build with --shape."])
        flags = {
            "--against": options.against,
            "--data": options.data,
            "--seed": options.seed,
            "--device": built.device,
            "--precision": built.precision,
        }
        words = [str(x) for pair in flags.items() if pair[1] is not None for x in pair]
        words += (
            x
            for name, shape in options.shapes.items()
            for x in ("--shape", f"{name}={'x'.join(map(str, shape))}")
        )
        details = [
            "To name the wrong kernel, verify FUSED, the model that it was built from, on the same inputs:",
            shlex.join(["onnxfuse", "verify", "FUSED", *words]),
            "If that passes, the library is at fault, or was built from another model.",
        ]
        if self._original is None:
            details.append("A quantized model needs --against ORIGINAL, which tells rounding from a fault.")
        return Diagnosis(
            "unknown", "A library shows no inner values, so the cause was not looked for.", details
        )
