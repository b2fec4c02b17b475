"""Warps with different jobs: named barriers, pipelines of mbarriers, and setmaxnreg."""

import numpy as np
import pytest

from onnxfuse._emulator import Machine, SanitizerError
from onnxfuse._emulator.targets import entry_registers
from onnxfuse._toolchain import compile_cuda
from tests.emulator.devices import tensor_map
from tests.emulator.hopper import PREAMBLE, run_with, with_each_bug


def hand_over_by_named_barriers(bug):
    """Warps 0 and 1 produce, warp 2 consumes, and warp 3 has left."""
    body = """
        if (t >= 96) return;
        for (int i = 0; i < 3; ++i)
            if (t < 64) {
                if (i > 0 && !BUG(no_wait_for_the_consumer)) sync(2, 96);
                if (!BUG(write_after_arriving)) s[t] = 100 * i + t;
                pass(1, BUG(another_count) && t < 32 ? 64 : 96);
                if (BUG(write_after_arriving)) s[t] = 100 * i + t;
            } else {
                sync(BUG(no_such_barrier) ? 16 : 1, 96);
                y[t - 64] += s[t - 64] + s[t - 32];
                if (i < 2) pass(2, 96);
            }
        sync(BUG(a_barrier_for_two_jobs) ? 3 : 3 + t / 32, 32);
        sync(6, BUG(counting_a_warp_that_left) ? 128 : 96);"""
    y = np.zeros(32, np.int32)
    run_with(bug, "int* y", body, y)
    np.testing.assert_array_equal(y, 600 + 3 * (2 * np.arange(32) + 32))


test_named_barriers = with_each_bug(
    hand_over_by_named_barriers,
    no_wait_for_the_consumer="barrier-phase",
    write_after_arriving="shared-race",
    another_count="barrier-phase.*another thread count",
    no_such_barrier="arguments",
    a_barrier_for_two_jobs="barrier-phase.*before its previous use",
    counting_a_warp_that_left="deadlock",
)


def pipeline_of_plain_stores(bug):
    """Two stages, whose full mbarriers are 0 and 1, and whose empty ones are 2 and 3."""
    body = """
        if (t < 2) init(t, 1), init(2 + t, BUG(too_few_arrivals) ? 2 : 3);
        __syncthreads();
        for (int i = 0; i < 6; ++i) {
            const int stage = i % 2, parity = i / 2 % 2;
            if (t < 32) {
                if (!BUG(no_acquire)) wait(2 + stage, parity ^ 1);
                s[32 * stage + t] = i * t;
                if (!BUG(one_lane_for_its_warp)) __syncwarp();
                if (t == 0) arrive(stage);
            } else {
                wait(stage, BUG(parity_never_flips) ? 0 : parity);
                if (BUG(early_release) && t % 32 == 0) arrive(2 + stage);
                y[t] += s[32 * stage + 31 - t % 32];
                __syncwarp();
                if (!BUG(early_release) && t % 32 == 0) arrive(2 + stage);
            }
        }"""
    y = np.zeros((4, 32), np.int32)
    run_with(bug, "int* y", body, y)
    np.testing.assert_array_equal(y[1:], [15 * np.arange(32)[::-1]] * 3)


test_mbarriers_order_plain_accesses = with_each_bug(
    pipeline_of_plain_stores,
    too_few_arrivals="barrier-phase",
    no_acquire="barrier-phase",
    one_lane_for_its_warp="shared-race",
    parity_never_flips="barrier-phase",
    early_release="shared-race",
)


def pipeline_into_tensor_cores(bug):
    """One stage, whose A comes by TMA and whose B by plain stores."""
    body = """
        if (t == 0) init(0, 65), init(1, BUG(one_warp_for_its_group) ? 1 : 4);
        __syncthreads();
        float total = 0, d[4];
        for (int i = 0; i < 3; ++i)
            if (t < 128) {
                wait(0, i % 2);
                if (t >= 32 || !BUG(a_warp_that_skips_a_product)) begin(), multiply(d, 0, 512), commit();
                const bool releases = BUG(one_warp_for_its_group) ? t == 96 : t % 32 == 0;
                if (releases && BUG(release_before_the_wait)) arrive(1);
                finish<0>();
                if (releases && !BUG(release_before_the_wait)) arrive(1);
                y[t] = total += d[0];
            } else {
                wait(1, i % 2 ^ 1);
                if (t == 128) {
                    s[0] = 0;
                    if (!BUG(a_copy_over_an_unfenced_store)) publish();
                    expect(0, 2048), copy(0, map, 0, 64 * i);
                }
                s[512 + t - 128] = __float_as_int(i + 1);
                if (!BUG(no_proxy_fence)) publish();
                arrive(0);
            }"""
    x, y = np.repeat(np.float32([1, 10, 100]), 512).reshape(192, 8), np.zeros(128, np.float32)
    parameters = "const __grid_constant__ Map map, float* y"
    run_with(bug, parameters, body, tensor_map(x, (64, 8)), y, block=(192, 1, 1))
    np.testing.assert_array_equal(y, 8 * 321)


test_mbarriers_order_tensor_cores = with_each_bug(
    pipeline_into_tensor_cores,
    one_warp_for_its_group="shared-race",
    release_before_the_wait="shared-race",
    a_copy_over_an_unfenced_store="shared-race.*cp.async.bulk.*no fence.proxy.async",
    a_warp_that_skips_a_product="divergence.*only some warps",
    no_proxy_fence="shared-race.*no fence.proxy.async",
)


def pipeline_through_registers(bug):
    """A goes from its stage to registers. The wgmma that takes it shows that the loads have finished."""
    body = """
        if (t == 0) init(0, 1), init(1, 128);
        if (t < 64) s[512 + t] = __float_as_int(1);
        publish();
        __syncthreads();
        float d[4] = {};
        for (int i = 0; i < 2; ++i)
            if (t < 128) {
                wait(0, i);
                const unsigned a = s[t];
                if (BUG(release_before_the_product)) arrive(1);
                begin();
                ASM("wgmma.mma_async.sync.aligned.m64n8k8.f32.tf32.tf32 {%0, %1, %2, %3}, {%4, %4, %4, %4},"
                    " %5, 1, 1, 1;" : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
                    : "r"(a), "l"(describe(512)));
                commit(), finish<0>();
                if (!BUG(release_before_the_product)) arrive(1);
                y[t] = d[0];
            } else if (t == 128) {
                wait(1, i ^ 1), expect(0, 512), copy(0, map, 0, 16 * i);
            }"""
    x, y = np.repeat(np.float32([1, 10]), 128).reshape(32, 8), np.zeros(128, np.float32)
    parameters = "const __grid_constant__ Map map, float* y"
    run_with(bug, parameters, body, tensor_map(x, (16, 8)), y, block=(160, 1, 1))
    np.testing.assert_array_equal(y, 88)


test_tma_may_not_overtake_a_load = with_each_bug(
    pipeline_through_registers, release_before_the_product="shared-race.*read, with no fence.proxy.async"
)


def phases_with_no_data(bug):
    """In the order that the emulator runs the warps, each of these bugs meets the phase that was meant."""
    body = """
        if (t == 0) init(0, 1), init(1, 1);
        __syncthreads();
        if (t % 32) return;
        if (t == 0) {
            arrive(0), wait(0, 0), pass(1, 64);
            wait(1, 0), arrive(0);
        } else if (t == 32) {
            wait(0, 0), arrive(1);
        } else if (t == 64) {
            if (BUG(a_waiter_that_may_lag)) wait(0, 0);
        } else {
            if (!BUG(a_waiter_that_may_lead)) sync(1, 64);
            wait(0, 1);
            y[0] = 1;
        }"""
    y = np.zeros(1, np.int32)
    run_with(bug, "int* y", body, y)
    assert y == 1


test_phases_hold_in_every_order = with_each_bug(
    phases_with_no_data,
    a_waiter_that_may_lead="barrier-phase.*pass at once",
    a_waiter_that_may_lag="barrier-phase.*before warp 2's wait",
)


def bounded_waits(bug):
    """The first warp outwaits many rounds of the others. A try_wait that nobody satisfies may be given up."""
    body = """
        if (t == 0) init(0, BUG(by_a_count) || BUG(by_a_timer) ? 2 : 1);
        __syncthreads();
        if (t >= 32) {
            y[t] = try_wait(0, 0);
            for (int i = 0; i < 1000; ++i) sync(1, 96);
            if (t == 32) arrive(0);
            return;
        }
        const long long start = clock64();
        for (int tries = 0; !try_wait(0, 0); ++tries)
            if (BUG(by_a_timer) ? clock64() - start > 1000000000 : tries > 10) __trap();
        y[t] = 1;"""
    y = np.full(128, -1, np.int32)
    run_with(bug, "int* y", body, y)
    np.testing.assert_array_equal(y, np.arange(128) < 32)


test_bounded_waits = with_each_bug(
    bounded_waits, by_a_count="trap.*phase that never ends", by_a_timer="trap.*phase that never ends"
)


def copies_that_arrive(bug):
    body = """
        if (t == 0) init(0, 32);
        __syncthreads();
        if (t < 32) {
            ASM("cp.async.ca.shared.global [%0], [%1], 4;" :: "r"(at(t)), "l"(x + t));
            if (BUG(a_plain_arrival)) arrive(0);
            else ASM("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" :: "r"(mbarrier(0)));
        }
        wait(0, 0);
        y[t] = s[t / 4];"""
    x, y = np.arange(32, dtype=np.int32), np.zeros(128, np.int32)
    run_with(bug, "int* x, int* y", body, x, y)
    np.testing.assert_array_equal(y, x.repeat(4))


test_an_mbarrier_can_wait_for_cp_async = with_each_bug(copies_that_arrive, a_plain_arrival="unfinished-copy")


def trade_registers(bug, attributes="__launch_bounds__(384, 1)"):
    """Each thread starts with 168."""
    body = """
        if (t < 256) {
            if (BUG(overdrawn)) grow<240>();
            else if (BUG(a_decrease_that_grows)) shrink<232>();
            else if (!BUG(part_of_a_group) || t >= 32) grow<232>();
        } else {
            shrink<40>();
            if (BUG(twice_with_no_barrier)) shrink<32>();
        }
        y[t] = 1;"""
    y = np.zeros(384, np.int32)
    run_with(bug, "int* y", body, y, attributes=attributes, block=(384, 1, 1))
    assert y.all()


test_setmaxnreg = with_each_bug(
    trade_registers,
    overdrawn="registers.*more registers than",
    a_decrease_that_grows="registers.*cannot decrease 168",
    part_of_a_group="registers.*only some warps",
    twice_with_no_barrier="registers.*has not synchronized",
)


def test_setmaxnreg_needs_a_count_at_entry():
    with pytest.raises(SanitizerError, match="count at entry"):
        trade_registers(None, attributes="")


@pytest.mark.parametrize(("threads", "blocks"), [(384, 1), (288, 1), (512, 1), (256, 2), (160, 2)])
def test_the_count_at_entry_is_the_one_that_ptxas_gives(threads, blocks):
    entry = f'extern "C" __global__ void __launch_bounds__({threads}, {blocks}) k() {{ shrink<24>(); }}'
    compiled = compile_cuda(PREAMBLE + entry, "sm_90a")
    assert entry_registers(Machine("sm_90").load(compiled.ptx).program) == compiled.registers
