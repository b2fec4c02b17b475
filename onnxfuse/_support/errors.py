"""The errors a user can meet. Each message is one line that names the cause."""


class OnnxfuseError(Exception):
    """A fault of onnxfuse or of the machine (exit status 3), and the base of every error below."""


class InputError(OnnxfuseError, ValueError):
    """A model, file, option or fed value that cannot be used (exit status 2)."""


class UnavailableError(OnnxfuseError):
    """This machine lacks an extra, a compiler or a device. The message says what mends it."""


class BusyError(UnavailableError):
    """Another process holds the device, or all of its memory."""


class ExhaustedError(UnavailableError):
    """The machine has run out of disk space or the like. The same call may work later."""
