"""onnxfuse completion"""

import click
from click.shell_completion import get_completion_class

from onnxfuse._cli import terminal

VARIABLE = "_ONNXFUSE_COMPLETE"


@click.command(short_help="Print the script that completes commands in a shell.")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script that makes SHELL complete commands, options and file names.

    Put the example in ~/.bashrc, or with zsh in ~/.zshrc. For fish, save the script as
    ~/.config/fish/completions/onnxfuse.fish.

    \b
    Example:
      onnxfuse completion bash > ~/.onnxfuse.bash && . ~/.onnxfuse.bash
    """
    kind = get_completion_class(shell)
    assert kind is not None
    terminal.show(*kind(context.find_root().command, {}, "onnxfuse", VARIABLE).source().splitlines())
