"""Run ONNX's own node, simple and light real cases through `optimize` and a session, and in ONNX Runtime.

    python -m scripts.conformance [--device DEVICE] [--only SUBSTRING] [--every N] [--table FILE]

The status is 1 if a case fails that ONNX Runtime passes, or gives a wrong answer that ONNX Runtime does not.
"""

import argparse
import functools
import multiprocessing
import os
import sys
import textwrap
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import onnxfuse
from onnxfuse import backend
from onnxfuse._graph.onnx_runtime import open_session, run_session
from onnxfuse._support.files import write_whole
from onnxfuse._verify.data import golden_data
from onnxfuse._verify.reference import signature

PASSED, WRONG, REFUSED, CRASHED = "passed", "wrong", "refused", "crashed"


class Outcome(NamedTuple):
    name: str
    op: str  # if the model is one node
    ours: str
    stock: str
    fallback_nodes: int
    message: str

    @property
    def is_a_fault(self) -> bool:
        is_excused = self.ours == WRONG == self.stock and self.fallback_nodes
        return self.ours != PASSED and not is_excused and (self.stock == PASSED or self.ours != REFUSED)


@functools.cache
def all_cases() -> dict[str, Any]:
    with warnings.catch_warnings(action="ignore"):
        return {x.name: x for kind in ("node", "simple", "real") for x in load_model_tests(kind=kind)}


def _plain(value: Any) -> Any:
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return (
        list(map(_plain, value))
        if isinstance(value, list)
        else np.asarray(value)
        if np.isscalar(value)
        else value
    )


def _model_of(case: Any) -> onnx.ModelProto:
    if case.kind == "real":
        return onnx.load(Path(onnx.__file__).parents[1] / case.url)
    return case.model or onnx.load(Path(case.model_dir, "model.onnx"))


def _data_sets(case: Any, model: onnx.ModelProto, session: Any) -> Iterator[tuple[list[Any], list[Any]]]:
    if case.data_sets:
        yield from ((_plain(list(inputs)), _plain(list(outputs))) for inputs, outputs in case.data_sets)
    elif case.kind == "real":
        names = {x.name for x in session.get_inputs()}
        inputs = [
            Runner.generate_dummy_data(x, seed=0, name=case.name)
            for x in model.graph.input
            if x.name in names
        ]
        stored = Path(onnx.__file__).parents[1] / case.url.replace(".onnx", "_output_0.pb")
        yield inputs, [_plain(onnx.load_tensor(stored))]
    else:
        roles = {"input": signature(session.get_inputs()), "output": signature(session.get_outputs())}
        for folder in golden_data.data_sets_in(Path(case.model_dir)):
            inputs, outputs = (list(golden_data.read_values(folder, *x).values()) for x in roles.items())
            yield inputs, outputs


def _attempt(
    case: Any, model: onnx.ModelProto, opened: Callable[[], Any], run: Callable[..., Any]
) -> tuple[str, str]:
    try:
        session = opened()
        for inputs, expected in _data_sets(case, model, session):
            outputs = run(session, dict(zip((x.name for x in session.get_inputs()), inputs, strict=False)))
            try:
                Runner.assert_similar_outputs(expected, outputs, case.rtol, case.atol, case.model_dir)
            except (AssertionError, TypeError) as error:
                return WRONG, " ".join(str(error).split())
        if getattr(session, "_device", None) and (failures := session._engine.uncompilable):
            return CRASHED, next(iter(failures.values()))
    except onnxfuse.InputError as error:
        return REFUSED, str(error)
    except Exception as error:
        return CRASHED, f"{type(error).__name__}: {error}"
    return PASSED, ""


def check(name: str, device: str) -> Outcome:
    case, sessions = all_cases()[name], []
    model = _model_of(case)

    def ours() -> Any:
        sessions.append(backend.prepare(onnxfuse.optimize(model).model, device, threads=1).session)
        return sessions[-1]

    verdict, message = _attempt(case, model, ours, lambda x, feeds: x.run(None, feeds))
    stock, _ = _attempt(
        case,
        model,
        lambda: open_session(model, optimize=True, threads=1),
        lambda x, feeds: run_session(x, None, feeds),
    )
    nodes = [x for x in model.graph.node if x.op_type != "Constant"] or model.graph.node
    op = nodes[0].op_type if len(nodes) == 1 and "_expanded" not in name else ""
    return Outcome(name, op, verdict, stock, sessions[0].stats.fallback_nodes if sessions else 0, message)


def table(outcomes: list[Outcome], device: str) -> str:
    counts = Counter(
        (x.op, "other" if x.ours != PASSED else "fallback" if x.fallback_nodes else "ours") for x in outcomes
    )
    ops = sorted({x.op for x in outcomes} - {""})
    total = {
        column: sum(n for (_, own), n in counts.items() if own == column)
        for column in ("ours", "fallback", "other")
    }
    with_kernels = [op for op in ops if counts[op, "ours"]]
    stock, missed = (sum(x.stock == PASSED and x.ours != but for x in outcomes) for but in (None, PASSED))
    paragraphs = [
        f"These are the results of ONNX's own test suite: the {len(outcomes):,} node, simple and light real "
        f"cases of onnx {onnx.__version__}, run on `{device}` at `fp32`. {total['ours']:,} cases pass with "
        f"no node left to ONNX Runtime, and {total['fallback']:,} pass with some. Of the other "
        f"{total['other']}, stock ONNX Runtime passes {missed}. It passes {stock:,} in all. "
        "`python -m scripts.conformance --table docs/conformance.md` writes this page.",
        "The table counts the cases that are one op. [Fusions](fusions.md#ops-with-kernels) says why an op "
        "with kernels may still fall back.",
        f"No case of these ran on our kernels: {', '.join(op for op in ops if op not in with_kernels)}.",
    ]
    first, second, last = (textwrap.fill(x, 120, break_on_hyphens=False) for x in paragraphs)
    rows = [
        "| Op | Cases on our kernels | In ONNX Runtime | Refused, or as wrong as in ONNX Runtime |",
        "| --- | --- | --- | --- |",
        *(f"| {op} | {' | '.join(str(counts[op, x] or '') for x in total)} |" for op in with_kernels),
    ]
    return "\n\n".join(["# Conformance", first, second, "\n".join(rows), last]) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="emulator")
    parser.add_argument("--only", action="append", metavar="SUBSTRING", help="the cases whose names hold it")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="each Nth case, and no real model")
    parser.add_argument("--table", type=Path, metavar="FILE", help="write the page of which ops have kernels")
    arguments = parser.parse_args()
    names = [name for name, x in all_cases().items() if x.kind != "real" or arguments.every == 1]
    names = [x for x in names[:: arguments.every] if any(part in x for part in arguments.only or [""])]
    outcomes = []
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork")) as workers:
        for x in workers.map(functools.partial(check, device=arguments.device), names):
            outcomes.append(x)
            if x.is_a_fault:
                print(f"{x.name}: {x.ours}, and {x.stock} in ONNX Runtime: {x.message[:300]}", flush=True)
    if arguments.table:
        write_whole(arguments.table, table(outcomes, arguments.device).encode())
    alone = sum(x.ours == PASSED and not x.fallback_nodes for x in outcomes)
    faults, verdicts = sum(x.is_a_fault for x in outcomes), dict(Counter(x.ours for x in outcomes))
    print(f"{len(outcomes)} cases: {verdicts}; {alone} with no fallback; {faults} faults")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
