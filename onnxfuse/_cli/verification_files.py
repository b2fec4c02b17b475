"""What `verify` writes for machines: JUnit XML and JSON."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from onnxfuse._cli.status import Status
from onnxfuse._cli.verification_text import stock_fault_text, verification_lines
from onnxfuse._report.baseline import regression_lines
from onnxfuse._report.render.lines import plain_text
from onnxfuse._report.render.wording import printable
from onnxfuse._support.json_files import json_bytes
from onnxfuse._verify.results import Verification

FORMAT_VERSION = 1


class Verdict(NamedTuple):
    model: Path
    status: Status
    seconds: float
    found: Verification | str  # or the error that stopped it


def verdicts_json(verdicts: Sequence[Verdict]) -> bytes:
    passed = all(x.status == Status.FINE for x in verdicts)
    return json_bytes(
        _plain({"format_version": FORMAT_VERSION, "passed": passed, "models": list(map(_entry, verdicts))})
    )


def _entry(verdict: Verdict) -> dict[str, Any]:
    found = verdict.found
    entry = {"model": verdict.model, "passed": verdict.status == Status.FINE, "status": int(verdict.status)}
    if isinstance(found, str):
        return entry | {"error": found}
    return entry | {"emptiness": found.emptiness} | dataclasses.asdict(found)


def _plain(value: Any) -> Any:
    """JSON has no infinity."""
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    is_text = isinstance(value, Path) or (isinstance(value, float) and not math.isfinite(value))
    return str(value) if is_text else value


def verdicts_junit(verdicts: Sequence[Verdict]) -> bytes:
    """A suite for each model, and a case for each data set. XML cannot hold most control characters."""
    root = ElementTree.Element("testsuites", name="onnxfuse verify")
    for verdict in verdicts:
        model = printable(str(verdict.model))
        suite = ElementTree.SubElement(root, "testsuite", name=model, time=f"{verdict.seconds:.3f}")
        for name, tag, message, text in _cases(verdict.found):
            case = ElementTree.SubElement(suite, "testcase", classname=model, name=printable(name))
            attributes = {} if tag == "system-out" else {"message": printable(message)}
            ElementTree.SubElement(case, tag, attributes).text = text
    for element in (root, *root):
        for key, tag in (
            ("tests", "testcase"),
            ("failures", "failure"),
            ("errors", "error"),
            ("skipped", "skipped"),
        ):
            element.set(key, str(len(element.findall(f".//{tag}"))))
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, "utf-8", xml_declaration=True)) + b"\n"


def _cases(found: Verification | str) -> Iterator[tuple[str, str, str, str]]:
    if isinstance(found, str):
        yield "verify", "error", found, printable(found)
        return
    if not found.runs:
        message = f"Nothing was compared: {found.emptiness}."
        yield "verify", "failure", message, plain_text(verification_lines(found))
    first_wrong = next((run for run in found.runs if run.differs and not run.is_excused), None)
    for run in found.runs:
        diagnosis = found.diagnosis if run is first_wrong else None
        alone = dataclasses.replace(found, runs=[run], regression=None, diagnosis=diagnosis, not_exercised=[])
        problems = [
            *(f"{x.name}: {x.mismatch}" for x in run.comparisons if x.mismatch and not run.is_excused),
            *([stock_fault_text(run.stock_fault)] if run.stock_fault else []),
            *([f"Nothing was compared: {found.emptiness}."] if found.emptiness else []),
        ]
        message = " ".join([diagnosis.finding, *problems[:1]] if diagnosis else problems[:1])
        yield (
            run.name,
            "failure" if problems else "system-out",
            message,
            plain_text(verification_lines(alone)),
        )
    for gap in found.not_exercised:
        yield f"not exercised: {gap}", "skipped", gap, ""
    if regression := found.regression:
        tag = "system-out" if regression.passed else "failure"
        yield "baseline", tag, f"Worse than {regression.baseline}.", plain_text(regression_lines(regression))
