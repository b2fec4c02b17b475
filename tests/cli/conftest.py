from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from onnxfuse._cli import main


@dataclass
class Outcome:
    status: int
    stdout: str
    stderr: str

    def is_refusal(self, words):
        """Status 2, no result, and one line that holds `words`."""
        return (self.status, self.stdout, self.stderr.count("\n")) == (2, "", 1) and words in self.stderr


@pytest.fixture
def cli(capfd, tmp_path, monkeypatch):
    """Run the command line in an empty folder."""
    monkeypatch.chdir(tmp_path)
    for variable in ("ONNXFUSE_TRACEBACK", "FORCE_COLOR", "TTY_COMPATIBLE", "COLUMNS", "NO_COLOR"):
        monkeypatch.delenv(variable, raising=False)

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        return Outcome(status, *capfd.readouterr())

    return run


@pytest.fixture
def write_model(cli):
    """Write `y = Relu(x + x)`, or another body, with a data set beside it if `x` is given."""

    def write(path="model.onnx", body="t = Add(x, x) y = Relu(t)", x=None, y=None):
        path = Path(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        header = '<ir_version: 9, opset_import: ["" : 18]>'
        onnx.save(onnx.parser.parse_model(f"{header} g (float[N] x) => (float[N] y) {{ {body} }}"), path)
        for file, name, values in (("input_0.pb", "x", x), ("output_0.pb", "y", y)):
            if values is not None:
                folder = path.with_name("test_data_set_0")
                folder.mkdir(exist_ok=True)
                onnx.save_tensor(numpy_helper.from_array(np.array(values, np.float32), name), folder / file)
        return path

    return write
