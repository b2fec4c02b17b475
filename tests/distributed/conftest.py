import importlib.util
import os

import pytest

from tests.distributed.ranks import MPIEXEC, Ranks


@pytest.fixture(scope="session")
def mpi():
    if not (MPIEXEC and importlib.util.find_spec("mpi4py")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs the distributed extra")


@pytest.fixture(scope="package")
def ranks(mpi, tmp_path_factory):
    """Gives that many running ranks."""
    running = {}

    def of_size(size):
        if size in running and not running[size].is_usable:
            running.pop(size).close()
        if size not in running:
            running[size] = Ranks(size, tmp_path_factory.mktemp("jobs"))
        return running[size]

    yield of_size
    for one in running.values():
        one.close()


@pytest.fixture(params=["emulator", "cpu"])
def host_device(request):
    return request.param
