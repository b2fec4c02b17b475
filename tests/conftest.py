import pytest

from onnxfuse._runtime.devices import cuda_available


@pytest.fixture(params=["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Whatever a test expects through this of the emulator, it expects of a GPU too."""
    if request.param == "cuda" and not cuda_available():
        pytest.skip("no CUDA GPU")
    return request.param
