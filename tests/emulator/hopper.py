"""Kernels for sm_90a that hold several seeded bugs, so that one compilation serves them all."""

import re
from pathlib import Path

import numpy as np
import pytest

from onnxfuse._emulator import SanitizerError
from tests.emulator.devices import emulate, kernel

PREAMBLE = Path(__file__).with_name("hopper.cuh").read_text()
LAUNCH = {"arch": "sm_90a", "block": (128, 1, 1), "shared_bytes": 17 * 1024}
_BUG = re.compile(r"BUG\((\w+)\)")


def run_with(bug, parameters, body, *arguments, attributes="", **options):
    """In `body`, `BUG(name)` is true only if `bug` is that name. With None, the kernel is right."""
    names = [None, *dict.fromkeys(_BUG.findall(body))]
    body = _BUG.sub(lambda match: f"(bug == {names.index(match[1])})", body)
    source = kernel(f"{parameters}, int bug", body, PREAMBLE).replace("void k(", f"void {attributes} k(")
    return emulate(source, *arguments, np.int32(names.index(bug)), **LAUNCH | options)


def with_each_bug(run, **findings):
    """A test that `run(None)` passes, and that each `run(bug)` gives the finding that is named for it."""

    @pytest.mark.parametrize("bug", [None, *findings])
    def test(bug):
        if bug is None:
            run(None)
            return
        with pytest.raises(SanitizerError, match=f"^{findings[bug]}"):
            run(bug)

    return test
