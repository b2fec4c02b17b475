"""From the options of a build to the back end that it needs."""

from collections.abc import Callable, Sequence

from onnxfuse._support.errors import InputError
from onnxfuse._target_api.library import LibraryBackend
from onnxfuse._targets.cpu.library import CpuLibrary
from onnxfuse._targets.cuda.library import CudaLibrary, gpus_to_build_for
from onnxfuse._toolchain import Platform


def library_backend(
    device: str,
    platform: Platform,
    archs: Sequence[str],
    checker: str,
    progress: Callable[[str], None],
) -> LibraryBackend:
    """`checker` is as for `open_device`."""
    if device == "cuda":
        return CudaLibrary(gpus_to_build_for(archs, checker), progress)
    if archs:
        raise InputError("--arch names a GPU architecture, so it needs --device cuda")
    return CpuLibrary(platform)
