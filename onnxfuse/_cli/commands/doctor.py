"""onnxfuse doctor"""

import click

from onnxfuse._cli import terminal
from onnxfuse._cli.parameters import QUIET
from onnxfuse._report.render.lines import Prose, indented


@click.command(short_help="Show what is installed, and what each device lacks.")
@QUIET
def doctor() -> None:
    """Show what is installed, what each device lacks, and the command that mends it.

    \b
    Example:
      onnxfuse doctor --quiet
    """
    from onnxfuse._cli.environment import findings, installed

    with terminal.progress("Looking"):
        versions, found = installed(), findings()
    width = max(map(len, [*versions, *(x.subject for x in found)])) + 2
    terminal.tell(
        [("Installed", "bold")],
        *(Prose([(f"  {name:<{width}}", "")], x) for name, x in versions.items()),
        "",
        [("Devices", "bold")],
    )
    for x in found:
        state = ("not ready  ", "yellow") if x.lacks else ("ready      ", "green")
        (terminal.show if x.lacks else terminal.tell)(
            Prose([(f"  {x.subject:<{width}}", ""), state], x.words)
        )
        for lack in x.lacks:
            terminal.show(
                indented(6, lack.what), *([[(f"        {lack.command}", "bold")]] if lack.command else [])
            )
