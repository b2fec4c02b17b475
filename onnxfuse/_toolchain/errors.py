"""The error that both compilers raise."""

from onnxfuse._support.errors import OnnxfuseError


class CompileError(OnnxfuseError):
    """A compiler refused its input. The message is the first complaint; `log` has them all."""

    def __init__(self, message: str, log: str = "") -> None:
        super().__init__(message)
        self.log = log


def first_complaint(log: str) -> str:
    lines = [line.strip() for line in log.splitlines() if line.strip()]
    errors = [x for x in lines if ("error" in x.lower() or "fatal" in x.lower()) and "warning:" not in x]
    return (errors or lines or ["no message"])[0]
