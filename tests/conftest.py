import pytest

from benchmarks.host.fake_cupy import standing_in
from onnxfuse._runtime import engine
from onnxfuse._support.background import BACKGROUND
from onnxfuse._targets.cpu.runtime.device import CpuDevice
from onnxfuse._targets.cuda.runtime.device import require_gpu
from onnxfuse._targets.registry import cuda_available
from tests.kernels import sanitizing

BACKGROUND.stop()  # or every test would compile kernels that it never runs


@pytest.fixture(autouse=True)
def kernels_must_compile(request, monkeypatch):
    """A session's fallback to ONNX Runtime would hide a kernel that does not."""
    if not request.node.get_closest_marker("uncompilable"):
        monkeypatch.setattr(engine, "_nodes_to_leave", lambda partitions, error: pytest.fail(str(error)))


@pytest.fixture(autouse=sanitizing.IS_ON)
def guarded_buffers(monkeypatch):
    monkeypatch.setattr(CpuDevice, "command_list", lambda *arguments: sanitizing.GuardedCommands(*arguments))


def _usable(name):
    if name == "cuda" and not cuda_available():
        pytest.skip("no CUDA GPU")
    return name


@pytest.fixture(params=["emulator", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Whatever a test expects through this of one device, it expects of all."""
    return _usable(request.param)


@pytest.fixture(params=["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def ptx_device(request):
    """For a test of what only the CUDA kernels have: their schedules and their precisions."""
    return _usable(request.param)


@pytest.fixture
def hopper(ptx_device):
    """The device, if it can run sm_90a."""
    if ptx_device == "cuda" and require_gpu().cuda.Device().compute_capability != "90":
        pytest.skip("needs sm_90")
    return ptx_device


@pytest.fixture
def driver():
    """The cuda device runs on the emulator, through a stand-in for CuPy that counts the driver's calls."""
    with standing_in(emulates=True) as standing:
        yield standing
