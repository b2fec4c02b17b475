"""The command group, and the entry point that turns every outcome into an exit status."""

import os
import sys
from collections.abc import Sequence

import click
from click.shell_completion import shell_complete

from onnxfuse._cli import terminal
from onnxfuse._cli.commands.bench import bench
from onnxfuse._cli.commands.build import build
from onnxfuse._cli.commands.completion import VARIABLE, completion
from onnxfuse._cli.commands.doctor import doctor
from onnxfuse._cli.commands.generate import generate
from onnxfuse._cli.commands.optimize import optimize
from onnxfuse._cli.commands.report import report
from onnxfuse._cli.commands.run import run
from onnxfuse._cli.commands.shard import shard
from onnxfuse._cli.commands.tune import tune
from onnxfuse._cli.commands.verify import verify
from onnxfuse._cli.parameters import QUIET
from onnxfuse._cli.signals import Terminated, terminating_cleanly
from onnxfuse._cli.status import Status, report_failure
from onnxfuse._support.background import BACKGROUND


@click.group(
    commands=[optimize, build, report, verify, run, generate, bench, tune, shard, doctor, completion],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="onnxfuse", message="%(prog)s %(version)s")
@QUIET
def onnxfuse() -> None:
    """Fuse an ONNX model's ops into generated CUDA kernels, and check the result.

    \b
    Example:
      onnxfuse optimize model.onnx --verify
      onnxfuse report

    Exit status: 0 fine; 1 a comparison failed; 2 bad usage or unusable input; 3 a fault of
    onnxfuse or of the machine.
    """


def main(arguments: Sequence[str] | None = None) -> int:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    BACKGROUND.stop()  # a command has no later requests to prepare for, and may be timing something
    if instruction := os.environ.get(VARIABLE):
        return shell_complete(onnxfuse, {}, "onnxfuse", VARIABLE, instruction)
    with terminal.prepared():
        try:
            # click's own main would exit with 1, which here means a failed comparison, on Ctrl-C,
            # on a closed pipe and on some errors.
            words = list(sys.argv[1:] if arguments is None else arguments)
            with terminating_cleanly(), onnxfuse.make_context("onnxfuse", words) as context:
                return int(onnxfuse.invoke(context) or Status.FINE)
        except click.exceptions.Exit as finished:
            return finished.exit_code
        except click.exceptions.NoArgsIsHelpError as error:
            terminal.alert(*error.format_message().splitlines())
            return int(Status.UNUSABLE)
        except Terminated as ending:
            terminal.complain("error", f"ended by {ending.signal.name}")
            return 128 + ending.signal
        except KeyboardInterrupt:
            terminal.complain("error", "interrupted")
            return int(Status.INTERRUPTED)
        except BrokenPipeError:
            # Only click's --help and --version write past `terminal`; this drops their unsent text.
            terminal.show()
            return int(Status.FINE)
        except Exception as error:
            return int(report_failure(error))
