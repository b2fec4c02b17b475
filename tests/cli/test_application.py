import dataclasses
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from onnxfuse._cli import terminal
from onnxfuse._support.errors import UnavailableError

COMMANDS = ["optimize", "report", "verify", "run", "bench"]


def run_in_a_process(*arguments, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return subprocess.run([sys.executable, "-m", "onnxfuse", *arguments], check=False, **options)


@pytest.mark.parametrize("command", [*COMMANDS, "tune", "shard", "doctor", "completion"])
def test_help_has_an_example(cli, command):
    outcome = cli(command, "--help")
    assert outcome.status == 0
    assert f"Example:\n    onnxfuse {command} " in outcome.stdout


def test_help_and_version_import_nothing_heavy():
    program = (
        "import sys; from onnxfuse._cli import main; main(['--version']); main(['verify', '--help']);"
        "print({'numpy', 'onnx', 'onnxruntime', 'cupy'} & sys.modules.keys())"
    )
    lines = subprocess.check_output([sys.executable, "-c", program], text=True).splitlines()
    assert lines[0].startswith("onnxfuse 0.")
    assert lines[-1] == "set()"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["frobnicate"], "No such command"),
        (["optimize"], "Missing argument"),
        (["optimize", "m.onnx", "--precision", "int3"], "'fp32', 'tf32'"),
        (["optimize", "m.onnx", "--shape", "x=1,2"], "input_ids=1x128"),
        (["optimize", "m.onnx", "--shape", "x=1", "--shape", "x=2"], "twice"),
        (["report"], "no *.report.json"),
    ],
)
def test_bad_usage_gets_one_line(cli, arguments, words):
    assert cli(*arguments).is_refusal(words)


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("flaw", ["missing", "empty", "truncated", "text"])
def test_an_unusable_file_gets_one_line_and_leaves_nothing(cli, write_model, command, flaw):
    contents = {"empty": b"", "truncated": write_model().read_bytes()[:40], "text": b"<html></html>\n"}
    if flaw in contents:
        Path("bad.onnx").write_bytes(contents[flaw])
    before = set(Path().iterdir())
    assert cli(command, "bad.onnx").is_refusal("bad.onnx")
    assert set(Path().iterdir()) == before


@pytest.mark.parametrize(
    ("error", "status", "line"),
    [
        (UnavailableError("install\nthis"), 3, "error: install this\n"),
        (KeyError("[red]\x1b"), 3, "error: unexpected KeyError: '[red]"),
        (KeyboardInterrupt(), 130, "error: interrupted\n"),
    ],
)
def test_a_fault_gets_one_line(cli, monkeypatch, error, status, line):
    def fail(folder):
        raise error

    monkeypatch.setattr("onnxfuse._report.storage.newest_report", fail)
    outcome = cli("report")
    assert (outcome.status, outcome.stderr.count("\n")) == (status, 1)
    assert outcome.stderr.startswith(line)


def test_a_traceback_can_be_asked_for(cli, monkeypatch):
    monkeypatch.setenv("ONNXFUSE_TRACEBACK", "1")
    assert "Traceback" in cli("report").stderr


def test_a_name_stays_text_on_a_terminal_that_cannot_show_it(cli):
    finished = run_in_a_process("report", "[b]模\x1b.json", env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert finished.returncode == 2
    assert rb"[b]\u6a21\x1b.json" in finished.stderr


@pytest.mark.parametrize(("arguments", "status"), [(["--help"], 0), (["verify", "model.onnx"], 1)])
def test_a_closed_pipe_is_quiet_and_keeps_the_status(write_model, arguments, status):
    write_model(x=[1], y=[5])
    reader, writer = os.pipe()
    os.close(reader)
    finished = run_in_a_process(*arguments, stdout=writer)
    os.close(writer)
    assert (finished.returncode, finished.stderr) == (status, b"")


def test_quiet_leaves_only_what_went_wrong(cli, write_model):
    good, bad = write_model(x=[1, -1], y=[2, 0]), write_model("bad/model.onnx", x=[1, -1], y=[2, 5])
    for arguments in (["-q", "optimize", good, "--verify"], ["verify", good, "--quiet"]):
        assert dataclasses.astuple(cli(*arguments)) == (0, "", "")
    assert cli("report", "-q").stderr == "" != cli("report").stderr
    assert cli("verify", bad, "-q").stdout.startswith("FAIL")
    assert cli("verify", "absent.onnx", "-q").is_refusal("absent.onnx")


def test_colour_is_for_terminals_that_want_it(cli, write_model, monkeypatch):
    model = write_model()
    assert "\x1b" not in cli("report", model).stdout
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert "\x1b[" in cli("report", model).stdout
    monkeypatch.setenv("NO_COLOR", "1")
    assert "\x1b" not in cli("report", model).stdout


def test_long_work_says_so_in_a_log(cli, monkeypatch):
    said = threading.Event()
    monkeypatch.setattr(terminal, "_SECONDS_UNSAID", 0)
    monkeypatch.setattr(terminal, "alert", lambda line: line == "Working..." and said.set())
    with terminal.progress("Working"):
        assert said.wait(60)


def test_a_shell_completes_commands_and_choices(cli, monkeypatch):
    assert "_ONNXFUSE_COMPLETE=zsh_complete" in cli("completion", "zsh").stdout
    monkeypatch.setenv("_ONNXFUSE_COMPLETE", "bash_complete")
    for words, expected in (("onnxfuse ver", "plain,verify"), ("onnxfuse report --format ht", "plain,html")):
        monkeypatch.setenv("COMP_WORDS", words)
        monkeypatch.setenv("COMP_CWORD", str(words.count(" ")))
        assert cli().stdout.split() == [expected]


@pytest.mark.parametrize("command", ["optimize", "report", "verify", "run"])
def test_a_file_name_that_is_too_long_is_bad_input(cli, command):
    assert cli(command, "x" * 300 + ".onnx").is_refusal("too long")


DEAF_COMMAND = """
import contextlib, os, signal, time
from onnxfuse._cli import main, signals
from onnxfuse._report import storage
def deaf(folder):
    with contextlib.suppress(BaseException):
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(60)
    time.sleep(60)
signals._SECONDS_TO_CLEAN_UP, storage.newest_report = 0.1, deaf
main(["report"])
"""


def test_sigterm_ends_even_a_command_that_does_not_hear_it():
    assert subprocess.call([sys.executable, "-c", DEAF_COMMAND]) == 143
