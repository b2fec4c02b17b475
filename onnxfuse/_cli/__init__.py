"""The command line. Commands import the rest of onnxfuse only when they run, so that --help is quick."""

from onnxfuse._cli.application import main

__all__ = ["main"]
