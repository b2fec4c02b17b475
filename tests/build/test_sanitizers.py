"""A built library under the sanitizers, inside ONNX Runtime. test_c_api.py has them for its own threads."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.build.support import built
from tests.support import parse, random

SERVER = Path(__file__).parents[2] / "benchmarks/built/stock.py"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sanitizer", "runtime", "threads"),
    # ThreadSanitizer cannot see how ONNX Runtime's own threads hand over work.
    [("address", "libasan.so", 2), ("thread", "libtsan.so", 1)],
)
def test_callers_of_one_session_are_clean(sanitizer, runtime, threads, tmp_path, monkeypatch):
    model = parse(
        """g (float[M, 40] x) => (float[2, ?] y) {
            p = MatMul(x, w) r = Relu(p) places = NonZero(r) f = Cast<to = 1>(places) y = Neg(f) }""",
        w=random(40, 24),
    )
    monkeypatch.setenv("CC", f"cc -fsanitize={sanitizer}")
    built(model, tmp_path)
    for rows in (sizes := (1, 700, 33)):
        np.savez(tmp_path / f"{rows}.npz", x=random(rows, 40))
    preloaded = [subprocess.getoutput(f"cc -print-file-name={x}") for x in (runtime, "libstdc++.so")]
    settings = {
        "LD_PRELOAD": " ".join(preloaded),
        "ASAN_OPTIONS": "detect_leaks=0",
        "TSAN_OPTIONS": "ignore_noninstrumented_modules=1",
    }
    command = ["env", *map("=".join, settings.items()), sys.executable, SERVER]
    finished = subprocess.run(
        ["setarch", "-R", *command, "model.onnx", str(threads), "./libmodel.so"],
        input=json.dumps(["soak", [f"{x}.npz" for x in sizes], 8, 1]),
        cwd=tmp_path,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert "Sanitizer" not in finished.stderr and not finished.returncode, finished.stderr
    assert json.loads(finished.stdout)["wrong"] == 0
