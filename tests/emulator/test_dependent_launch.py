"""A dependent launch may touch only constant memory before griddepcontrol.wait."""

import numpy as np

from tests.emulator.devices import constant, tensor_map
from tests.emulator.hopper import run_with, with_each_bug


def prefetch_weights_then_wait(bug, dependent=True):
    """Warp 0 alone waits. Warp 1 learns of it by an mbarrier, and the others by a barrier."""
    body = """
        if (t == 0) init(0, 1);
        __syncthreads();
        if (BUG(no_wait_at_all)) return;
        const int weight = __ldg(w + t);
        ASM("prefetch.global.L2 [%0];" :: "l"(x + t));
        if (BUG(early_load)) s[256 + t] = x[t];
        if (BUG(early_store)) y[128 * b + t] = 0;
        if (BUG(early_cp_async)) ASM("cp.async.ca.shared.global [%0], [%1], 4;" :: "r"(at(256 + t)), "l"(x));
        if (t == 0) {
            if (BUG(early_tma)) copy(256, map, 0, 0);
            wait_for_grid();
            expect(0, 512), copy(0, map, 0, 0);
        }
        if (t >= 32 && t < 64) {
            if (!BUG(another_warp_waited)) wait(0, 0);
            y[128 * b + t] = x[t];
        }
        __syncthreads();
        wait(0, 0);
        if (BUG(read_only_cache)) s[256 + t] = __ldg(x + 127 - t);
        y[128 * b + t] = weight * x[t] + s[t];"""
    x, y = np.arange(128, dtype=np.int32), np.zeros((2, 128), np.int32)
    arguments = tensor_map(x.reshape(8, 16), (8, 16)), constant(x + 1), x, y
    parameters = "const __grid_constant__ Map map, int* w, int* x, int* y"
    run_with(bug, parameters, body, *arguments, grid=(2, 1, 1), dependent=dependent)
    np.testing.assert_array_equal(y, [(x + 1) * x + x] * 2)


test_dependent_launch = with_each_bug(
    prefetch_weights_then_wait,
    no_wait_at_all="launch-race.*no thread has run griddepcontrol.wait",
    early_load="launch-race.*reads offset 0 of argument 2",
    early_store="launch-race.*writes",
    early_cp_async="launch-race.*reads offset 0 of argument 2",
    early_tma="launch-race.*reads offset 0 of argument 0",
    read_only_cache="launch-race.*read-only cache",
    another_warp_waited="launch-race.*thread 32",
)


def test_an_ordinary_launch_need_not_wait():
    prefetch_weights_then_wait("early_load", dependent=False)
