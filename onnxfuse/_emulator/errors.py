"""The emulator's errors."""

from onnxfuse._support.errors import OnnxfuseError


class SanitizerError(OnnxfuseError):
    """A fault in a kernel or in how it was launched. docs/emulator.md lists the values of `kind`."""

    def __init__(self, kind: str, detail: str) -> None:
        super().__init__(kind, detail)
        self.kind = kind
        self.detail = detail

    def __str__(self) -> str:
        return f"{self.kind}: {self.detail}"


class UnsupportedPtxError(Exception):
    """PTX that cannot be decoded. The decoder adds where it was, and raises a SanitizerError."""


def quoted(statement: str) -> str:
    """A PTX statement, fit for a one-line message."""
    text = " ".join(statement.split())
    return f"`{text if len(text) <= 200 else text[:200] + '...'}`"
