"""The counters, against counts made by hand."""

import numpy as np
import pytest

from onnxfuse._emulator import Counters, Machine
from onnxfuse._toolchain import compile_cuda
from tests.emulator.devices import download, emulate, emulate_ptx, kernel, upload


def instructions(body, **options):
    ptx = f"""
        .version 8.0
        .target sm_80
        .address_size 64
        .visible .entry k() {{ .reg .pred %p<2>; .reg .b32 %r<4>; mov.u32 %r0, %tid.x; {body} }}"""
    return emulate_ptx(ptx, **options).warp_instructions


def test_every_warp_counts_every_instruction_once():
    body = "mad.hi.u32 %r1, %r0, 3, 1; setp.gt.u32 %p0|%p1, %r0, 99; @%p0 add.u32 %r1, %r1, 1; ret;"
    assert instructions(body, grid=(3, 1, 1), block=(40, 1, 1)) == 3 * 2 * 5


def test_lanes_meet_again_after_a_branch_that_is_laid_out_past_the_return():
    body = """
              setp.lt.u32 %p0, %r0, 5;
              @%p0 bra cold;
              add.u32 %r1, %r0, 1;
        join: add.u32 %r1, %r1, 2;
              ret;
        cold: add.u32 %r1, %r0, 3;
              bra join;"""
    assert instructions(body) == 8


def test_lanes_meet_again_in_a_loop_with_two_ways_back():
    body = """
              mov.u32 %r1, 0;
              setp.lt.u32 %p0, %r0, 5;
        top:  add.u32 %r1, %r1, 1;
              setp.gt.u32 %p1, %r1, 10;
              @%p1 bra done;
              @%p0 bra top;
              add.u32 %r2, %r1, 1;
              bra top;
        done: ret;"""
    assert instructions(body) == 3 + 10 * 6 + 3 + 1


@pytest.mark.parametrize(
    ("c_type", "index", "sectors"),
    [
        ("int", "t", 4),
        ("int", "t + 1", 5),
        ("int", "31 - t", 4),
        ("int", "t % 2 * 64 + t / 2", 4),
        ("int", "t * 8", 32),
        ("int", "t / 32", 1),
        ("char", "t", 1),
        ("int4", "t", 16),
    ],
)
def test_global_sectors(c_type, index, sectors):
    source = kernel(f"const {c_type}* x, {c_type}* y", f"y[t * 32] = x[{index}];")
    counters = emulate(source, np.zeros(256, np.int32), np.zeros(4096, np.int32))
    assert (counters.load_sectors, counters.store_sectors, counters.global_sectors) == (
        sectors,
        32,
        sectors + 32,
    )


@pytest.mark.parametrize(
    ("c_type", "index", "conflicts"),
    [
        ("int", "t", 0),
        ("int", "t / 4", 0),
        ("int", "t * 2", 1),
        ("int", "t * 32", 31),
        ("int", "t * 33", 0),
        ("int", "t % 4 * 32", 3),
        ("short", "t", 0),
        ("long long", "t", 0),
        ("long long", "t * 2", 2),
        ("int4", "t", 0),
        ("int4", "t * 8", 28),
        ("int4", "t * 8 + t % 8", 0),
    ],
)
def test_bank_conflicts(c_type, index, conflicts):
    body = f"extern __shared__ {c_type} s[]; s[{index}] = x[0]; __syncwarp(); x[1 + t] = s[{index}];"
    counters = emulate(kernel(f"{c_type}* x", body), np.zeros(256, np.int32), shared_bytes=8192)
    assert counters.bank_conflicts == 2 * conflicts


@pytest.mark.parametrize(("row_bytes", "conflicts"), [(16, 0), (64, 3), (128, 7), (144, 0)])
def test_bank_conflicts_of_ldmatrix(row_bytes, conflicts):
    body = f"""
        extern __shared__ int4 s[];
        unsigned address = __cvta_generic_to_shared(s) + t * {row_bytes};
        asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {{%0, %1}}, [%2];"
                     : "=r"(x[t].x), "=r"(x[t].y) : "r"(address));"""
    counters = emulate(kernel("int2* x", body), np.zeros(64, np.int32), shared_bytes=8192, checks=False)
    assert counters.bank_conflicts == 2 * conflicts


def test_counters_add_up():
    assert sum([Counters(1, 2, 3, 4, 5), Counters(10, 20, 30, 40, 50)], Counters()) == Counters(
        11, 22, 33, 44, 55
    )


def test_a_profile_tells_loops_and_arguments_apart_and_can_take_some_blocks():
    body = """
        __shared__ int s[1024];
        s[t * 32] = x[b * 32 + t];
        int total = 0;
        #pragma unroll 1
        for (int i = 0; i < n; ++i) total += ((volatile int*)s)[(t & 1) * 32 + i / n], __syncwarp();
        y[b * 64 + t * 2] = total;"""
    machine = Machine(checks=False)
    code = machine.load(compile_cuda(kernel("int n, const int* x, int* y", body), "sm_80").ptx)
    x, y = (upload(machine, np.ones(640, np.int32)) for _ in range(2))
    profile = machine.profile(code, (10,), (32,), [np.int32(5), x, y], blocks=[2, 7])
    assert profile.sectors == {1: 2 * 4, 2: 2 * 8}
    (loop,) = profile.loops
    assert (loop.bank_conflicts, profile.total.bank_conflicts, loop.global_sectors) == (
        2 * 5,
        2 * (5 + 31),
        0,
    )
    assert np.flatnonzero(download(machine, y, np.int32)[::64] == 5).tolist() == [2, 7]
