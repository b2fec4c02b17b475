import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

ROOT = Path(__file__).parents[2]


def run_script(name, *arguments):
    command = [sys.executable, "-m", f"scripts.{name}", *arguments]
    finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


def test_the_committed_models_are_the_ones_that_the_script_makes(tmp_path):
    run_script("make_models", tmp_path)
    made = [path.relative_to(tmp_path) for path in tmp_path.rglob("*.*")]
    assert {path.parts[0] for path in made} == {"cnn", "encoder", "decoder"}
    for path in made:
        pair = tmp_path / path, ROOT / "models" / path
        if path.suffix == ".onnx":
            assert len({tuple(node.name for node in onnx.load(file).graph.node) for file in pair}) == 1
        else:
            # ONNX Runtime's last bits depend on the processor.
            values = [numpy_helper.to_array(onnx.load_tensor(file)) for file in pair]
            np.testing.assert_allclose(*values, rtol=1e-4, atol=1e-4, strict=True)
    assert (
        sum(path.stat().st_size for path in (ROOT / "models").rglob("*.*") if ".fused" not in path.name) < 5e6
    )


def test_zoo_check_fills_its_row():
    _, row = run_script("zoo_check", ROOT / "models", "encoder", "--device", "emulator").splitlines()
    name, _, _, _, reported, launches, fallbacks, attention, fp32_error, *_, checker, stock = row.split()
    assert reported == launches
    assert (name, fallbacks, attention, checker, stock) == ("encoder", "0", "2", "ok", "ok")
    assert float(fp32_error) < 2e-5


@pytest.mark.slow
def test_conformance_writes_its_page(tmp_path):
    printed = run_script("conformance", "--only", "test_softsign_example", "--table", tmp_path / "page.md")
    assert "0 faults" in printed and "| Softsign | 1 |" in (tmp_path / "page.md").read_text()


@pytest.mark.parametrize(
    ("name", "model"), [("zoo", "minilm"), ("zoo_variants", "resnet50-int8"), ("make_families", "unet")]
)
def test_an_exporter_starts_and_lists_its_models(monkeypatch, capsys, name, model):
    """Exporting needs PyTorch and downloads, so those packages are mocks here."""
    absent = "torch transformers tokenizers scipy scipy.signal skimage skimage.data skimage.transform"
    tools = "quantization quantization.matmul_nbits_quantizer transformers"
    for module in [*absent.split(), *(f"onnxruntime.{x}" for x in tools.split())]:
        monkeypatch.setitem(sys.modules, module, mock.MagicMock())
    monkeypatch.setattr(sys, "argv", [name, "--help"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(ROOT / "scripts" / f"{name}.py"), run_name="__main__")
    assert model in "".join(capsys.readouterr().out.split())
