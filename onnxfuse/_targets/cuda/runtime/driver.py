"""What CuPy lacks, from the CUDA driver itself: a context for a while, and graphs without capture."""

import contextlib
import ctypes
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from onnxfuse._support.errors import OnnxfuseError

# CuPy's function, the grid, the block, the arguments as NumPy values, and the shared bytes.
KernelLaunch = tuple[Any, tuple[int, ...], tuple[int], tuple[Any, ...], int]


def checked(returned: tuple[Any, ...]) -> Any:
    """The first result of a call of cuda-bindings, which follows its status."""
    if returned[0]:
        raise OnnxfuseError(f"the GPU failed: {returned[0].name}")
    return returned[1] if len(returned) > 1 else None


class Context:
    """Makes a GPU's primary context the thread's current one, and turns CuPy's errors into ours.

    It is pushed and popped. To go back with `cudaSetDevice` would open a context on a GPU that is not in use.
    """

    def __init__(self, cuda: Any, number: int) -> None:
        from cuda.bindings import driver

        self.driver = driver
        checked(driver.cuInit(0))
        self._handle = checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(number))))
        self._errors = (
            cuda.runtime.CUDARuntimeError,
            cuda.driver.CUDADriverError,
            cuda.memory.OutOfMemoryError,
        )

    def __enter__(self) -> None:
        checked(self.driver.cuCtxPushCurrent(self._handle))

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.driver.cuCtxPopCurrent()
        if isinstance(error, self._errors):
            raise OnnxfuseError(f"the GPU failed: {error}") from error


class Owned:
    """Something of a GPU's that is released in its own context, whichever thread drops it."""

    _quietly = contextlib.suppress(Exception)  # here, since the module may be gone at exit

    def __init__(self, context: Context, resource: Any) -> None:
        self._context, self.resource = context, resource

    def _release(self) -> None:
        del self.resource

    def __del__(self) -> None:
        # After a fault, after a fork or at exit there may be no context left, and nothing to release.
        with self._quietly, self._context:
            self._release()


class Graph(Owned):
    """Launches that follow each other. It is built node by node, since a capture is broken by any thread
    that synchronizes the device meanwhile, and makes that thread's call fail too.
    """

    def __init__(self, context: Context, launches: Iterable[KernelLaunch]) -> None:
        driver = context.driver
        # The template is kept, since an update names its nodes.
        super().__init__(context, checked(driver.cuGraphCreate(0)))
        self._executable, self._nodes = None, list[Any]()
        for launch in launches:
            earlier = self._nodes[-1:]
            with _node_parameters(driver, launch) as node:
                self._nodes.append(
                    checked(driver.cuGraphAddKernelNode(self.resource, earlier, len(earlier), node))
                )
        self._executable = checked(driver.cuGraphInstantiate(self.resource, 0))

    def update(self, number: int, launch: KernelLaunch) -> None:
        """Later launches of the graph run `launch` in that place. Those already queued are not affected."""
        driver = self._context.driver
        with _node_parameters(driver, launch) as node:
            checked(driver.cuGraphExecKernelNodeSetParams(self._executable, self._nodes[number], node))

    def launch(self, stream: Any) -> None:
        checked(self._context.driver.cuGraphLaunch(self._executable, stream.ptr))

    def _release(self) -> None:
        if self._executable is not None:
            self._context.driver.cuGraphExecDestroy(self._executable)
        self._context.driver.cuGraphDestroy(self.resource)


@contextlib.contextmanager
def _node_parameters(driver: Any, launch: KernelLaunch) -> Iterator[Any]:
    """They point into buffers that last as long as the block. The driver copies each argument."""
    function, grid, (threads,), arguments, shared_bytes = launch
    values = [x.tobytes() for x in arguments]
    packed = ctypes.create_string_buffer(b"".join(values))
    starts = itertools.accumulate(map(len, values), initial=ctypes.addressof(packed))
    pointers = (ctypes.c_void_p * len(values))(*itertools.islice(starts, len(values)))
    node = driver.CUDA_KERNEL_NODE_PARAMS()
    node.func, node.kernelParams = function.ptr, ctypes.addressof(pointers)
    node.gridDimX, node.gridDimY, node.gridDimZ = (max(x, 1) for x in grid)  # as CuPy launches it
    node.blockDimX, node.blockDimY, node.blockDimZ = threads, 1, 1
    node.sharedMemBytes = shared_bytes
    yield node
