"""What CuPy lacks, from the CUDA driver itself: a context for a while, and graphs without capture."""

import contextlib
import ctypes
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from onnxfuse._support.errors import BusyError, ExhaustedError, OnnxfuseError

# CuPy's function, the grid, the block, the arguments as NumPy values, and the shared bytes.
KernelLaunch = tuple[Any, tuple[int, ...], tuple[int], tuple[Any, ...], int]
OUT_OF_MEMORY = 2  # the status, in the driver's API and in the runtime's
PROGRAMMATIC_EDGES_SINCE = 12030  # the driver's CUDA version


def checked(returned: tuple[Any, ...]) -> Any:
    """The first result of a call of cuda-bindings, which follows its status."""
    if returned[0]:
        raise _failure(returned[0].name, returned[0])
    return returned[1] if len(returned) > 1 else None


def _failure(reason: object, status: int | None) -> OnnxfuseError:
    return (ExhaustedError if status == OUT_OF_MEMORY else OnnxfuseError)(f"the GPU failed: {reason}")


class Context:
    """Makes a GPU's primary context the thread's current one, and turns CuPy's errors into ours.

    It is pushed and popped. To go back with `cudaSetDevice` would open a context on a GPU that is not in use.
    """

    def __init__(self, cuda: Any, number: int) -> None:
        from cuda.bindings import driver

        self.driver = driver
        try:
            checked(driver.cuInit(0))
            self._handle = checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(number))))
        except OnnxfuseError as error:
            raise BusyError(f"GPU {number} cannot be opened ({error})") from error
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
            raise _failure(error, getattr(error, "status", OUT_OF_MEMORY)) from error  # the pool's has none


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


class Kernel(Owned):
    """CuPy's function. One that `is_dependent` waits for its predecessor itself, and so may start early."""

    def __init__(self, context: Context, function: Any, is_dependent: bool) -> None:
        super().__init__(context, function)
        self.is_dependent = is_dependent


class Graph(Owned):
    """Launches that follow each other. It is built node by node, since a capture is broken by any thread
    that synchronizes the device meanwhile, and makes that thread's call fail too.
    """

    def __init__(self, context: Context, launches: Iterable[KernelLaunch], dependent: Sequence[bool]) -> None:
        """`dependent` says of each launch whether a programmatic edge leads to it."""
        driver = context.driver
        # The template is kept, since an update names its nodes.
        super().__init__(context, checked(driver.cuGraphCreate(0)))
        self._executable, self._nodes = None, list[Any]()
        for launch, is_dependent in zip(launches, dependent, strict=True):
            earlier = [] if is_dependent else self._nodes[-1:]
            with _node_parameters(driver, launch) as node:
                self._nodes.append(
                    checked(driver.cuGraphAddKernelNode(self.resource, earlier, len(earlier), node))
                )
        if edges := list(itertools.compress(itertools.pairwise(self._nodes), dependent[1:])):
            self._add_programmatic_edges(edges)
        self._executable = checked(driver.cuGraphInstantiate(self.resource, 0))

    def _add_programmatic_edges(self, edges: Sequence[tuple[Any, Any]]) -> None:
        driver = self._context.driver
        data = driver.CUgraphEdgeData()
        data.from_port = driver.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
        data.type = driver.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC
        # In cuda-bindings 12 the plain name is the form without edge data.
        add = getattr(driver, "cuGraphAddDependencies_v2", driver.cuGraphAddDependencies)
        checked(add(self.resource, *zip(*edges, strict=True), [data] * len(edges), len(edges)))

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
