"""The first-use check's process on a stand-in GPU, where kernels with some instruction go wrong."""

import contextlib
import os
import time
from unittest import mock

from benchmarks.host.fake_cupy import GPU_VARIABLE, Driver, DriverError, standing_in
from onnxfuse._runtime import checker
from onnxfuse._targets.cuda.first_use import comparison

FAULT_VARIABLE = "PLANTED_FAULT"
_LAUNCH_FAILED, _OUT_OF_MEMORY = 719, 2


@contextlib.contextmanager
def planted(fault, instruction):
    execute, report = Driver.execute, comparison._report

    def execute_wrongly(driver, handle, grid, *rest):
        if getattr(driver, "is_poisoned", False):
            raise DriverError(_LAUNCH_FAILED)
        if not any(instruction in x for x in driver.kernels[handle].emulated.program.statements):
            return execute(driver, handle, grid, *rest)
        if fault == "trap":
            driver.is_poisoned = True
            raise DriverError(_LAUNCH_FAILED)
        if fault == "out of memory":
            raise DriverError(_OUT_OF_MEMORY)
        if fault == "hang":
            time.sleep(3600)
        if (
            fault == "skipped when replayed"
            and driver.calls["graph"] % 2 == 0
            and driver.calls["programmatic edge"]
        ):
            return None
        return execute(driver, handle, [grid[0] - (fault == "lost block"), *grid[1:]], *rest)

    def report_and_hurry(family, outcome):
        if fault == "hang":
            comparison.LAUNCH_SECONDS = 0.1
        report(family, outcome)

    with (
        mock.patch.object(Driver, "execute", execute_wrongly),
        mock.patch.object(comparison, "_report", report_and_hurry),
    ):
        yield


if __name__ == "__main__":
    with (
        standing_in(emulates=True, gpu=os.environ[GPU_VARIABLE]),
        planted(*os.environ[FAULT_VARIABLE].split(":")),
    ):
        checker.main()
