"""Control flow, address spaces, and what the threads of a warp or a block do together."""

import numpy as np
import pytest

from tests.emulator.devices import kernel

LANES = np.arange(32)


def result_of(run, body, threads=32, preamble="", **options):
    """`x[t]` starts as t."""
    x = np.arange(threads, dtype=np.int32)
    run(kernel("int* x", body, preamble), x, block=(threads, 1, 1), **options)
    return x.tolist()


def test_indices_in_three_dimensions(run):
    body = """
        int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + b;
        int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + t, lane;
        asm("mov.u32 %0, %%laneid;" : "=r"(lane));
        x[block * 45 + thread] = block * 10000 + thread * 100 + lane;"""
    x = np.zeros((24, 45), np.int32)
    run(kernel("int* x", body), x, grid=(2, 3, 4), block=(5, 3, 3))
    assert (x == np.arange(24)[:, None] * 10000 + np.arange(45) * 100 + np.arange(45) % 32).all()


def test_lanes_loop_for_different_times_and_meet_again(run):
    def steps(value):
        return 0 if value == 1 else 1 + steps(3 * value + 1 if value % 2 else value // 2)

    body = """
        int steps = 0;
        for (int value = x[t] + 1; value != 1; ++steps) value = value % 2 ? 3 * value + 1 : value / 2;
        x[t] = __shfl_xor_sync(~0u, steps, 1);"""
    assert result_of(run, body, 64) == [steps((thread ^ 1) + 1) for thread in range(64)]


def test_an_indexed_branch(run):
    body = """
        asm("{ table: .branchtargets zero, one, two; brx.idx %1, table;"
            "zero: mov.u32 %0, 10; bra done; one: mov.u32 %0, 20; bra done; two: mov.u32 %0, 40; done: }"
            : "=r"(x[t]) : "r"(x[t] % 3));"""
    assert result_of(run, body) == [10 << lane % 3 for lane in range(32)]


def test_nested_calls_with_structures_from_divergent_code(run):
    preamble = """
        struct Pair { int low; double high; };
        __device__ __noinline__ Pair split(int value) { return {value % 4, value / 4 * 1.0}; }
        __device__ __noinline__ int join(int value, int* extra) {
            if (value > 20) return -1;
            Pair pair = split(value);
            return pair.low * 100 + int(pair.high) + *extra;
        }"""
    body = "int local = 1000; x[t] = t % 2 ? join(x[t], &local) : join(x[t] + 1, x + t);"

    def join(value, extra):
        return -1 if value > 20 else value % 4 * 100 + value // 4 + extra

    assert result_of(run, body, preamble=preamble) == [
        join(t, 1000) if t % 2 else join(t + 1, t) for t in range(32)
    ]


def test_one_generic_access_may_reach_every_space(run):
    preamble = """
        __constant__ int constants[2] = {7, -8};
        __device__ int variables[2] = {70, 80};
        __device__ __noinline__ int read(const int* pointer) { return *pointer; }"""
    body = """
        __shared__ int shared[32];
        int local[2] = {t + 200, 0};
        shared[t] = t + 100;
        const int* places[] = {x + t, shared + t, local, constants + 1, variables + 1};
        x[t] = read(places[x[t] % 5]) + constants[t & 1];"""
    expected = [[t, t + 100, t + 200, -8, 80][t % 5] + [7, -8][t % 2] for t in range(32)]
    assert result_of(run, body, preamble=preamble) == expected


def test_static_and_dynamic_shared_memory_do_not_overlap(run):
    body = """
        __shared__ int fixed[64];
        extern __shared__ int dynamic[];
        fixed[t] = t;
        dynamic[t * 255] = 100 * t;
        __syncthreads();
        x[t] = fixed[63 - t] + dynamic[(t ^ 32) * 255];"""
    assert result_of(run, body, 64, shared_bytes=64512) == [63 - t + 100 * (t ^ 32) for t in range(64)]


@pytest.mark.parametrize(
    ("vector", "dtype"), [("uchar4", "u1"), ("short4", "i2"), ("float4", "f4"), ("double2", "f8")]
)
def test_vector_accesses_with_cache_hints(run, vector, dtype):
    x = np.arange(-32, 32 * (int(vector[-1]) - 1)).astype(dtype).reshape(32, -1)
    y = np.zeros_like(x)
    body = """
        auto value = t % 3 == 0 ? __ldg(x + t) : t % 3 == 1 ? __ldcg(x + t) : __ldcs(x + t);
        value.x += value.y;
        __stcs(y + 31 - t, value);"""
    run(kernel(f"const {vector}* x, {vector}* y", body), x, y)
    x[:, 0] += x[:, 1]
    assert (y[::-1] == x).all()


@pytest.mark.parametrize("width", [32, 8])
def test_shuffles(run, width):
    start, place = LANES // width * width, LANES % width
    for call, sources in {
        "__shfl_sync(~0u, x[t], 3 * t + 1": start + (3 * LANES + 1) % width,
        "__shfl_up_sync(~0u, x[t], 3": np.where(place >= 3, LANES - 3, LANES),
        "__shfl_down_sync(~0u, x[t], 3": np.where(place + 3 < width, LANES + 3, LANES),
        "__shfl_xor_sync(~0u, x[t], 5": LANES ^ 5,
        "__shfl_xor_sync(~0u, x[t], 8": np.where(start + width > LANES ^ 8, LANES ^ 8, LANES),
    }.items():
        assert result_of(run, f"x[t] = {call}, {width});") == sources.tolist(), call


def test_a_shuffle_says_whether_its_source_was_in_range(run):
    body = """
        asm("{ .reg .pred p; .reg .b32 r; shfl.sync.down.b32 r|p, %0, 4, 31, -1; selp.b32 %0, r, -1, p; }"
            : "+r"(x[t]));"""
    assert result_of(run, body) == [*range(4, 32), -1, -1, -1, -1]


def test_halves_of_a_warp_shuffle_apart(run):
    body = """
        if (t < 16) x[t] = __shfl_sync(0xffff, x[t], 2);
        else x[t] = __shfl_xor_sync(0xffff0000, x[t], 1) + 100;"""
    assert result_of(run, body) == [2] * 16 + [(t ^ 1) + 100 for t in range(16, 32)]


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("__ballot_sync(~0u, x[t] % 4 == 0)", [0x11111111] * 32),
        ("__any_sync(~0u, x[t] == 9) + 2 * __any_sync(~0u, x[t] < 0)", [1] * 32),
        ("__all_sync(~0u, x[t] != 9) + 2 * __all_sync(~0u, x[t] >= 0)", [2] * 32),
        ("__uni_sync(~0u, x[t] < 0) + 2 * __uni_sync(~0u, x[t] < 5)", [1] * 32),
        ("__reduce_add_sync(~0u, x[t])", [496] * 32),
        ("__reduce_min_sync(~0u, x[t] - 5)", [-5] * 32),
    ],
)
def test_votes_and_reductions(run, expression, expected):
    assert result_of(run, f"x[t] = {expression};") == expected


def test_barriers_that_reduce(run):
    body = """
        int count = __syncthreads_count(x[t] % 3 == 0);
        int some = __syncthreads_or(x[t] == 70) != 0, none = __syncthreads_or(x[t] < 0) != 0;
        int all = __syncthreads_and(x[t] >= 0) != 0, not_all = __syncthreads_and(x[t] != 70) != 0;
        x[t] = count * 10000 + some * 1000 + none * 100 + all * 10 + not_all;"""
    assert result_of(run, body, 96) == [321010] * 96


def test_a_barrier_does_not_wait_for_warps_that_have_exited(run):
    body = "__shared__ int s[64]; if (t >= 64) return; s[t] = x[t]; __syncthreads(); x[t] = s[63 - t];"
    assert result_of(run, body, 96) == [*range(63, -1, -1), *range(64, 96)]


def test_warp_barriers_in_different_branches_meet(run):
    # The comments keep the compiler from merging the two.
    body = """
        __shared__ int s[32];
        #define SYNCWARP(name) asm volatile("bar.warp.sync -1; // " name ::: "memory")
        if (x[t] % 2) { s[t] = 5 * t; SYNCWARP("odd"); x[t] = s[t - 1]; }
        else { s[t] = t * t; SYNCWARP("even"); x[t] = s[t + 1] + 1; }"""
    assert result_of(run, body) == [(t - 1) ** 2 if t % 2 else 5 * (t + 1) + 1 for t in range(32)]


def test_atomics_across_blocks(run):
    body = """
        int i = b * 64 + t;
        tickets[atomicAdd(x, 1)] = 1;
        atomicInc((unsigned*)x + 1, 9);
        atomicDec((unsigned*)x + 2, 9);
        atomicMax(x + 3, i - 100);
        atomicMin(x + 4, i - 100);
        atomicOr(x + 5, 1 << i % 20);
        atomicXor(x + 6, i * i);
        if (atomicCAS(x + 7, 0, 5) == 0) atomicAdd(x + 8, 1);
        atomicAdd(x + 10, atomicExch(x + 9, 3));
        atomicAdd(wide, 1ull << 31);"""
    x, tickets, wide = np.zeros(11, np.int32), np.zeros(192, np.int32), np.zeros(1, np.uint64)
    run(
        kernel("int* x, int* tickets, unsigned long long* wide", body),
        x,
        tickets,
        wide,
        grid=(3, 1, 1),
        block=(64, 1, 1),
    )
    squares = np.bitwise_xor.reduce(np.arange(192) ** 2)
    assert x.tolist() == [192, 2, 8, 91, -100, 2**20 - 1, squares, 5, 1, 3, 3 * 191]
    assert tickets.all() and wide == 192 << 31


def test_atomics_in_shared_memory(run):
    body = """
        __shared__ int bins[4];
        if (t < 4) bins[t] = 0;
        __syncthreads();
        atomicAdd(bins + t % 4, x[t]);
        __syncthreads();
        x[t] = bins[t % 4];"""
    assert result_of(run, body, 64) == [sum(range(t % 4, 64, 4)) for t in range(64)]


def test_dependent_launch_controls_change_nothing(run):
    body = (
        'asm volatile("griddepcontrol.wait;"); x[t] += 1; asm volatile("griddepcontrol.launch_dependents;");'
    )
    assert result_of(run, body, arch="sm_90") == list(range(1, 33))
