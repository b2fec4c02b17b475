"""What `verify` prints."""

import math
from collections import Counter
from collections.abc import Iterator

from onnxfuse._cli.status import Status
from onnxfuse._report.baseline import regression_lines
from onnxfuse._report.render.lines import Line, Prose, indented
from onnxfuse._report.render.wording import counted, printable
from onnxfuse._runtime.debug.headroom import Headroom
from onnxfuse._verify.comparison import Comparison
from onnxfuse._verify.results import Diagnosis, Run, Verification

# A decoder has dozens of inputs and outputs. The JSON has them all.
_MOST_INPUTS, _MOST_OUTPUTS = 5, 6


def verification_lines(verification: Verification) -> Iterator[Line]:
    verdict = ("PASS ", "bold green") if verification.agrees else ("FAIL ", "bold red")
    how = ", judged op by op"
    if library := verification.library:
        how = ", within the original's own rounding"
        verdict = verdict if verification.comparisons else ("NOT COMPARED ", "bold yellow")
    how *= any(run.is_excused for run in verification.runs)
    yield Prose([verdict], f"{verification.model} on {verification.device} at {verification.precision}{how}")
    if library:
        yield indented(2, f"in ONNX Runtime {library.onnxruntime}, which loaded {library.path}")
    yield indented(2, f"compared with {verification.reference}")
    for run in verification.runs:
        yield from _run_lines(run)
    if emptiness := verification.emptiness:
        yield indented(2, f"Nothing was compared: {emptiness}.", "red")
    if verification.headroom and verification.headroom.name is not None:
        yield _headroom_line(verification.headroom)
    if tuned := verification.tuned:
        ran = f"{tuned[0]:,} of {counted(tuned[1], 'tuned schedule')} ran."
        yield indented(2, ran, "yellow" * (tuned[0] < tuned[1]))
    if verification.not_exercised:
        yield indented(2, "Not exercised:", "yellow")
        yield from (indented(4, x, "yellow") for x in verification.not_exercised)
    yield from (f"  Recorded {folder}" for folder in verification.recorded)
    if verification.diagnosis:
        yield from ["", *diagnosis_lines(verification.diagnosis)]
    if verification.regression:
        yield from regression_lines(verification.regression)


def tally_line(statuses: Counter[Status]) -> str:
    parts = [f"{statuses[Status.FINE]} passed", f"{statuses[Status.MISMATCH]} failed"]
    if errors := statuses[Status.UNUSABLE] + statuses[Status.FAULT]:
        parts.append(f"{errors} could not be run")
    return f"{counted(statuses.total(), 'model')}: {', '.join(parts)}"


def diagnosis_lines(diagnosis: Diagnosis) -> Iterator[Line]:
    yield indented(2, diagnosis.finding, "bold red")
    yield from (indented(4, x) for x in diagnosis.details)
    if diagnosis.nodes:
        yield f"    Source nodes{f' of {diagnosis.fused_op}' if diagnosis.fused_op else ''}:"
    width = max((len(printable(x["op_type"])) for x in diagnosis.nodes), default=0)
    yield from (f"      {printable(x['op_type']):<{width}}  {x['name']}" for x in diagnosis.nodes)
    # Commands are not wrapped, so that they can be copied.
    if diagnosis.reproducer:
        yield f"  To reproduce: {diagnosis.reproducer}"
    if diagnosis.remedy:
        yield f"  To avoid it:  {diagnosis.remedy}"


def _headroom_line(headroom: Headroom) -> Line:
    if headroom.factor < 1:
        return indented(
            2, f"No headroom: {headroom.name} overflows float16. Use --precision bf16 or fp32.", "red"
        )
    largest = f"the largest value held in float16 is {headroom.largest:.4g}, in {headroom.name}"
    return indented(
        2, f"Headroom {headroom.factor:,.1f}x: {largest}", "yellow" if headroom.factor < 4 else ""
    )


def _run_lines(run: Run) -> Iterator[Line]:
    work = work_text(run.launches, run.library_calls)
    yield f"  {run.name}: {work}, {counted(run.fallback_nodes, 'fallback node')}"
    inputs = list(run.inputs.items())
    yield from (indented(4, f"{name}: {words}", "dim") for name, words in inputs[:_MOST_INPUTS])
    if len(inputs) > _MOST_INPUTS:
        yield indented(4, f"and {counted(len(inputs) - _MOST_INPUTS, 'more input')}", "dim")
    worst = sorted(
        run.comparisons, key=lambda x: (not x.mismatch, x is not run.comparisons[0], -x.relative_error)
    )
    shown = [x for x in run.comparisons if any(x is y for y in worst[:_MOST_OUTPUTS])]
    for x in shown:
        yield Prose([(f"    {x.name}  ", "bold")], _figures(x), is_list=True)
        if x.mismatch and not run.is_excused:
            yield indented(6, f"WRONG: {x.mismatch}", "red")
    if rest := worst[_MOST_OUTPUTS:]:
        wrong = sum(bool(x.mismatch) for x in rest)
        yield indented(
            4,
            f"and {counted(len(rest), 'more output')}, {f'{wrong:,} of them off' if wrong else 'all nearer'}",
        )
    yield from (
        indented(4, f"{name}  not compared: there is no expected value", "yellow") for name in run.unchecked
    )
    yield from (indented(4, x, "yellow") for x in run.op_by_op)
    if run.stock_fault:
        yield indented(4, stock_fault_text(run.stock_fault), "red")


def work_text(launches: int | None, library_calls: int | None) -> str:
    return counted(library_calls or 0, "library call") if launches is None else counted(launches, "launch")


def stock_fault_text(fault: str) -> str:
    return f"In stock ONNX Runtime the original works, and the fused file does not: {fault}"


def _figures(x: Comparison) -> str:
    if x.largest_error is None or not x.elements:
        return "differs" if x.mismatch else f"{x.blank}, as expected" if x.blank else "identical"
    parts = [
        f"largest error {x.largest_error:.1e}"
        + (f" ({x.relative_error:.1e} of scale {x.scale:.3g})" if x.scale else "")
    ]
    parts += [f"cosine {x.cosine:.6f}"] if x.cosine is not None and x.elements > 1 else []
    parts += (f"top-{k} {math.floor(1000 * share) / 10:g}%" for k, share in x.top_k.items())
    parts += [f"{x.non_finite:,} NaN or infinity mismatches"] * bool(x.non_finite)
    return ", ".join(parts + [x.blank or ""] * bool(x.blank))
