import pytest

from onnxfuse._targets.registry import cuda_available
from tests.emulator.devices import emulate, run_on_gpu


@pytest.fixture(params=["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def run(request):
    """Runs a kernel. Whatever a test expects through this of the emulator, it expects of hardware too."""
    if request.param == "emulator":
        return emulate
    if not cuda_available():
        pytest.skip("no CUDA GPU")
    return run_on_gpu
