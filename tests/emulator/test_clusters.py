"""Blocks that run together, and reach each other's shared memory."""

import numpy as np
import pytest

from onnxfuse._emulator import SanitizerError
from tests.emulator.devices import tensor_map
from tests.emulator.hopper import run_with, with_each_bug

PAIRS = {"attributes": "__cluster_dims__(2, 1, 1)", "grid": (4, 1, 1)}


def read_special_registers(grid, cluster):
    names = ["cluster_ctarank", "cluster_nctarank"]
    names += [
        f"{x}.{axis}" for x in ("cluster_ctaid", "cluster_nctaid", "clusterid", "nclusterid") for axis in "xy"
    ]
    reads = (f'asm("mov.u32 %0, %%{name};" : "=r"(y[{i}]));' for i, name in enumerate(names))
    body = "y += 10 * (blockIdx.y * gridDim.x + b);" + "".join(reads)
    y = np.zeros((*grid[1::-1], 10), np.int32)
    run_with(None, "int* y", body, y, attributes=f"__cluster_dims__{cluster}", grid=grid)
    return y


def test_a_block_knows_its_place_in_its_cluster():
    expected = [
        [[y % 3 * 2 + x % 2, 6, x % 2, y % 3, 2, 3, x // 2, y // 3, 2, 3] for x in range(4)] for y in range(9)
    ]
    np.testing.assert_array_equal(read_special_registers((4, 9, 1), (2, 3, 1)), expected)


def test_a_grid_is_of_whole_clusters():
    with pytest.raises(SanitizerError, match="not a multiple of the cluster"):
        read_special_registers((4, 8, 1), (2, 3, 1))


def exchange(bug):
    body = """
        const int peer = BUG(no_such_block) ? 2 : b % 2 ^ 1;
        unsigned* theirs = (unsigned*)__cluster_map_shared_rank(s, peer);
        if (!BUG(before_the_peer_starts)) sync_cluster();
        theirs[t] = 1000 * b + t;
        if (BUG(a_block_barrier)) __syncthreads(); else sync_cluster();
        unsigned sent;
        ASM("ld.shared::cluster.u32 %0, [%1];" : "=r"(sent) : "r"(in_block(at(127 - t), peer)));
        y[128 * b + t] = s[127 - t] + 10000 * sent;
        if (!BUG(no_barrier_before_exit)) sync_cluster();"""
    y = np.zeros((4, 128), np.int32)
    run_with(bug, "int* y", body, y, **PAIRS)
    sent = 1000 * np.arange(4)[:, None] + np.arange(128)[::-1]
    np.testing.assert_array_equal(y, sent[[1, 0, 3, 2]] + 10000 * sent)


test_distributed_shared_memory = with_each_bug(
    exchange,
    no_such_block="out-of-bounds",
    before_the_peer_starts="shared-race.*since it started",
    a_block_barrier="shared-race|uninitialized",
    no_barrier_before_exit="exited-block",
)


def multicast_pipeline(bug):
    """Each block loads half of a tile for both. mbarrier 0 is the full one, and 1 the empty one."""
    body = """
        const int rank = b % 2;
        if (t == 0) init(0, 1), init(1, BUG(release_at_home_only) ? 3 : 6);
        if (!BUG(no_init_fence)) publish_mbarriers();
        meet_cluster();
        for (int i = 0; i < 3; ++i)
            if (t == 0) {
                wait(1, i % 2 ^ 1);
                expect(0, 256);
                multicast(32 * rank, map, 0, 2 * i + rank, 0, BUG(no_such_block) ? 7 : 3);
            } else if (t >= 32) {
                wait(0, i % 2);
                y[128 * b + t] += s[t % 64];
                if (!BUG(no_fence_after_reading)) publish();
                __syncwarp();
                if (BUG(release_at_home_only) ? t % 32 == rank : t % 32 < 2) arrive(1, t % 32);
            }
        if (t == 0 && !BUG(no_producer_tail)) wait(1, 0);"""
    x, y = np.arange(192, dtype=np.int32).reshape(6, 32), np.zeros((4, 128), np.int32)
    counters = run_with(
        bug, "const __grid_constant__ Map map, int* y", body, tensor_map(x, (1, 32)), y, **PAIRS
    )
    np.testing.assert_array_equal(y[:, 64:], [x.reshape(3, 64).sum(0)] * 4)
    assert counters.load_sectors - counters.store_sectors == 2 * x.nbytes // 32  # Once for each cluster.


test_multicast = with_each_bug(
    multicast_pipeline,
    release_at_home_only="shared-race|barrier-phase|unfinished-copy",
    no_fence_after_reading="shared-race.*read, with no fence.proxy.async",
    no_init_fence="shared-race.*no fence.mbarrier_init",
    no_such_block="out-of-bounds",
    no_producer_tail="exited-block",
)


def last_block_sums(bug):
    """Only some warps take part, and the last block may or may not be in the writer's cluster."""
    body = """
        if (t >= 64) return;
        parts[64 * b + t] = b + t;
        if (!BUG(no_fence)) __threadfence();
        if (!BUG(no_barrier)) sync(1, 64);
        if (t == 0) s[0] = atomicAdd(y + 64, 1);
        sync(1, 64);
        if (s[0] == gridDim.x - 1)
            for (int i = 0; i < gridDim.x; ++i) y[t] += parts[64 * i + t];"""
    y = np.zeros(65, np.int32)
    run_with(bug, "int* parts, int* y", body, np.zeros(256, np.int32), y, **PAIRS)
    np.testing.assert_array_equal(y[:64], 6 + 4 * np.arange(64))


test_a_fence_passes_through_a_named_barrier = with_each_bug(
    last_block_sums, no_fence="global-race", no_barrier="global-race"
)
