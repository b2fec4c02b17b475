import functools

import pytest

from tests.emulator.devices import emulate, run_on_gpu


@functools.cache
def has_gpu():
    try:
        import cupy

        return cupy.cuda.is_available()
    except (ImportError, RuntimeError):
        return False


@pytest.fixture(params=["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def run(request):
    """Runs a kernel. Whatever a test expects through this of the emulator, it expects of hardware too."""
    if request.param == "emulator":
        return emulate
    if not has_gpu():
        pytest.skip("no CUDA GPU")
    return run_on_gpu
