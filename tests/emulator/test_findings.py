"""Each seeded bug is reported, and its corrected twin is not.

A kernel here has one or more `[[wrong|right]]` choices, which give the bug and its twin.
"""

import re

import numpy as np
import pytest

from onnxfuse._emulator import Machine, Pointer, SanitizerError
from onnxfuse._toolchain import compile_cuda
from tests.emulator.devices import download, kernel, upload

PREAMBLE = """
    __shared__ __align__(16) int s[256];
    #define ASM(...) asm volatile(__VA_ARGS__ : "memory")
    __device__ unsigned at(const void* pointer) { return __cvta_generic_to_shared(pointer); }
    __device__ void copy(int* to, const int* from, int bytes = 4) {
        ASM("cp.async.ca.shared.global [%0], [%1], 4, %2;" :: "r"(at(to)), "l"(from), "r"(bytes));
    }
    __device__ void commit() { ASM("cp.async.commit_group;" ::); }
    template <int pending> __device__ void wait() { ASM("cp.async.wait_group %0;" :: "n"(pending)); }
    __device__ int matrix(const int* row) {
        int value;
        ASM("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%0}, [%1];" : "=r"(value) : "r"(at(row)));
        return value;
    }"""


def launch(body, blocks=1, threads=64, launches=1, **options):
    """`x` is read-only, with x[i] = i + 1. `y` is unwritten. `count` is zeros. They are neighbours."""
    machine = Machine(**options)
    arena = machine.allocate(2048 + 16)
    x, y, count = Pointer(arena, 1024, False), Pointer(arena + 1024, 1024), Pointer(arena + 2048, 16)
    machine.write(x.address, np.arange(1, 257, dtype=np.int32))
    machine.fill(count.address, count.nbytes, 0)
    loaded = machine.load(compile_cuda(kernel("int* x, int* y, int* count", body, PREAMBLE), "sm_80").ptx)
    for _ in range(launches):
        machine.forget(y.address, y.nbytes)
        machine.launch(loaded, (blocks, 1, 1), (threads, 1, 1), [x, y, count], shared_bytes=256)
    return download(machine, count, np.int32).tolist()


def twins(body):
    return [re.sub(r"\[\[(.*?)\|(.*?)\]\]", rf"\{side}", body) for side in (1, 2)]


def check(kind, body, **options):
    wrong, right = twins(body)
    launch(right, **options)
    with pytest.raises(SanitizerError) as caught:
        launch(wrong, **options)
    assert caught.value.kind == kind, caught.value
    return str(caught.value)


ADDRESSES = {
    "a read that lands in the next argument": ("out-of-bounds", "y[t] = 1; y[t] += x[t + [[193|192]] ];"),
    "a write that lands in the previous argument": ("out-of-bounds", "y[t - [[1|0]] ] = 1;"),
    "a vector that ends past its tensor": ("out-of-bounds", "((int4*)count)[ [[t|0]] ] = {};"),
    "a null pointer": ("out-of-bounds", "y[t] = ((int*)((size_t)x * count[0] + [[0|(size_t)x]]))[t];"),
    "a read into the next shared array": (
        "out-of-bounds",
        "__shared__ int a[64]; a[t] = s[t] = t; __syncthreads(); y[t] = a[t + x[0] - [[0|1]] ] + s[63 - t];",
    ),
    "more dynamic shared memory than was given": (
        "out-of-bounds",
        "extern __shared__ int d[]; d[t * [[2|1]] ] = t;",
    ),
    "past a local array": (
        "out-of-bounds",
        "int a[8]; for (int i = 0; i < x[7]; ++i) a[i] = x[i]; y[t] = a[x[t] % [[99|8]] ];",
    ),
    "a copy from past the end": (
        "out-of-bounds",
        "copy(s + t, x + 200 + t, [[4|t < 56 ? 4 : 0]]); commit(); wait<0>(); y[t] = s[t];",
    ),
    "a misaligned global vector": ("misaligned", "((int2*)y)[t] = ((int2*)(x + [[1|2]]))[t];"),
    "a misaligned shared vector": (
        "misaligned",
        "((int2*)(s + x[ [[0|1]] ]))[t] = {t, t}; y[t] = s[2 * t + x[1]];",
    ),
    "a misaligned matrix row": (
        "misaligned",
        "s[t] = t; __syncthreads(); y[t] = matrix(s + t % 8 * 4 + [[2|4]]);",
    ),
    "a store to an input": ("read-only", "[[x|y]][t] = 0;"),
    "an atomic on an input": ("read-only", "atomicAdd([[x|count]], 1);"),
    "a read of unwritten global memory": (
        "uninitialized",
        "y[t] = t; __syncthreads(); y[t + 128] = y[t + [[1|0]] ];",
    ),
    "a word with one byte unwritten": (
        "uninitialized",
        "for (int i = 0; i < [[3|4]]; ++i) ((char*)y)[4 * t + i] = x[i]; __syncthreads(); y[64 + t] = y[t];",
    ),
    "a counter that nothing zeroed": ("uninitialized", "atomicAdd([[y|count]], 1);"),
    "a read of unwritten shared memory": (
        "uninitialized",
        "if (t < [[63|64]]) s[t] = x[t]; __syncthreads(); y[t] = s[63 - t];",
    ),
    "a trap": ("trap", "if (x[t] == [[7|0]]) __trap();"),
}

WITHIN_A_BLOCK = {
    "read after write across warps": (
        "shared-race",
        "s[t] = x[t]; [[__syncwarp|__syncthreads]](); y[t] = s[t % 32];",
    ),
    "write after read across warps": (
        "shared-race",
        "s[t] = x[t]; __syncthreads(); y[t] = s[t ^ 32]; [[|__syncthreads();]] s[t] = 0;",
    ),
    "write after another warp's read and one's own": (
        "shared-race",
        "s[t] = x[t]; __syncthreads(); y[t] = s[0]; [[__syncwarp|__syncthreads]](); if (t == 63) s[0] = 0;",
    ),
    "read after write in a warp": ("shared-race", "s[t] = x[t]; [[|__syncwarp();]] y[t] = s[t ^ 1];"),
    "write after read in a warp": (
        "shared-race",
        "s[t] = x[t]; __syncwarp(); y[t] = s[t ^ 1]; [[|__syncwarp();]] s[t] = 0;",
    ),
    "write after a second round of reads in a warp": (
        "shared-race",
        """s[t] = x[t]; __syncwarp(); if (t == 0) y[0] = s[0]; __syncwarp();
           if (t == 1 || t == 2) y[t] = s[0]; [[|__syncwarp();]] if (t == 2) s[0] = 0;""",
    ),
    "a warp barrier for the wrong lanes": (
        "shared-race",
        "s[t] = x[t]; __syncwarp(0xffffu << (t & 16)); y[t] = s[t ^ [[16|8]] ];",
    ),
    "a fence in place of a barrier": (
        "shared-race",
        "s[t] = x[t]; [[__threadfence|__syncthreads]](); y[t] = s[t % 32];",
    ),
    "different values stored to one word": (
        "shared-race",
        "s[x[0]] = [[t|5]]; __syncthreads(); y[t] = s[1];",
    ),
    "neighbouring bytes, and then the same one": (
        "shared-race",
        "((char*)s)[t / [[2|1]] ] = t; __syncthreads(); y[t] = s[t % 8];",
    ),
    "a plain read beside atomics": (
        "shared-race",
        "s[t] = 0; __syncthreads(); atomicAdd(s, 1); [[|__syncthreads();]] y[t] = s[0];",
    ),
    "ldmatrix of rows that each lane wrote itself": (
        "shared-race",
        "((int4*)s)[t] = {t, t, t, t}; [[|__syncwarp();]] y[t] = matrix(s + 4 * t);",
    ),
    "a global exchange between warps": (
        "global-race",
        "y[t] = x[t]; [[|__syncthreads();]] y[64 + t] = y[t % 32];",
    ),
    "the read-only cache after a write": (
        "global-race",
        "y[t] = x[t]; __syncthreads(); y[64 + t] = [[__ldg|__ldcg]](y + 63 - t);",
    ),
}

COPIES = {
    "no wait": (
        "unfinished-copy",
        "copy(s + t, x + t); commit(); [[|wait<0>();]] __syncthreads(); y[t] = s[t];",
    ),
    "no commit": ("unfinished-copy", "copy(s + t, x + t); [[|commit();]] wait<0>(); y[t] = s[t];"),
    "a wait finishes no more than it must": (
        "unfinished-copy",
        """for (int i = 0; i < 3; ++i) { copy(s + 64 * i + t, x + t); commit(); }
           wait<1>(); y[t] = s[t + [[128|64]] ];""",
    ),
    "an empty group counts": (
        "unfinished-copy",
        "copy(s + t, x + t); commit(); [[|commit();]] wait<1>(); y[t] = s[t];",
    ),
    "each thread waits for its own": (
        "unfinished-copy",
        "copy(s + t, x + t); commit(); if (x[t] != [[5|0]]) wait<0>(); __syncthreads(); y[t] = s[t];",
    ),
    "a store over a copy": ("unfinished-copy", "copy(s + t, x + t); commit(); [[|wait<0>();]] s[t] = 0;"),
    "the wait after the barrier": (
        "shared-race",
        "copy(s + t, x + t); commit(); [[|wait<0>();]] __syncthreads(); [[wait<0>();|]] y[t] = s[t % 32];",
    ),
    "a copy over what others still read": (
        "shared-race",
        "s[t] = t; __syncthreads(); y[t] = matrix(s + t % 8 * 4); [[|__syncthreads();]] copy(s + t, x + t);",
    ),
}

PROGRESS = {
    "a shuffle that waits for lanes at a barrier": (
        "deadlock",
        "if (t % 32 < 16) y[t] = __shfl_xor_sync([[~0u|0xffff]], x[t], 1); __syncthreads();",
    ),
    "warps at different barriers": (
        "deadlock",
        'if (t < 32) ASM("bar.sync 1;" ::); else ASM("bar.sync [[2|1]];" ::);',
    ),
    "spinning on a flag that no warp sets": (
        "deadlock",
        "if (t == 63) atomicExch(count + [[1|0]], 1); if (t == 0) while (!atomicAdd(count, 0));",
    ),
    "a loop that steps over its end": (
        "deadlock",
        "for (int i = 0; i != [[x[6]|x[7] ]]; i += x[1]) y[t] = i;",
    ),
    "lanes of one warp at two barriers": (
        "divergence",
        'if (t & [[1|32]]) { y[t] = 1; ASM("bar.sync 0; // one" ::); } else ASM("bar.sync 0; // two" ::);',
    ),
    "a lane outside its own mask": ("divergence", "y[t] = __shfl_sync([[0xffff|~0u]], x[t], 0);"),
    "ldmatrix after some lanes left": (
        "divergence",
        "s[t] = t; __syncthreads(); if (t >= [[48|32]]) return; y[t] = matrix(s + t % 8 * 4);",
    ),
}

ONE_BLOCK = ADDRESSES | WITHIN_A_BLOCK | COPIES | PROGRESS


@pytest.mark.parametrize(("kind", "body"), ONE_BLOCK.values(), ids=ONE_BLOCK)
def test_in_one_block(kind, body):
    check(kind, body, instruction_limit=2**21)


ACROSS_BLOCKS = {
    "overlapping tiles": ("global-race", "y[b * [[63|64]] + t] = b;"),
    "different values in one place": ("global-race", "y[t] = [[b|t]];"),
    "reading what another block updates": ("global-race", "if (t == 0) count[b] += count[ [[0|b]] ] + 1;"),
    "an update that is not atomic": ("global-race", "if (t == 0) [[count[0] += 1|atomicAdd(count, 1)]];"),
    "an atomic of block scope": ("global-race", "[[atomicAdd_block|atomicAdd]](count, 1);"),
    "shared memory left by another block": (
        "uninitialized",
        "if ([[b != 2|true]]) s[t] = x[t]; __syncthreads(); y[64 * b + t] = s[63 - t];",
    ),
    "spinning until every block arrives": (
        "deadlock",
        "if (t == 0) { atomicAdd(count, 1); while (*(volatile int*)count < [[gridDim.x|1]]); }",
    ),
    "spinning around a barrier": (
        "deadlock",
        "if (t == 0) atomicAdd(count, 1); while (__syncthreads_or(t == 0 && atomicAdd(count, 0) < [[4|1]]));",
    ),
}


@pytest.mark.parametrize(("kind", "body"), ACROSS_BLOCKS.values(), ids=ACROSS_BLOCKS)
@pytest.mark.parametrize("seed", range(2))
def test_across_blocks(kind, body, seed):
    check(kind, body, blocks=4, seed=seed)


LAST_BLOCK = """
    y[64 * b + t] = x[64 * b + t];
    {publish}
    if (t == 0) {{ {before} s[0] = {ticket} == gridDim.x - 1; }}
    {acquire}
    if (!last) return;
    int total = 0;
    for (int i = 0; i < gridDim.x; ++i) total += {read}(y + 64 * i + t);
    atomicAdd(count + 1, total);
    {reset}"""
USUAL = {
    "publish": "[[|__threadfence();]] __syncthreads();",
    "before": "",
    "ticket": "atomicAdd(count, 1)",
    "acquire": "__syncthreads(); bool last = s[0];",
    "read": "*",
    "reset": "if (t == 0) count[0] = 0;",
}
RELEASING_ADD = """[&] {
    int old;
    ASM("atom.[[relaxed|acq_rel]].gpu.add.s32 %0, [%1], 1;" : "=r"(old) : "l"(count));
    return old;
}()"""
SPELLINGS = {
    "every thread fences": {},
    "one thread fences after the barrier": {"publish": "__syncthreads();", "before": "[[|__threadfence();]]"},
    "a second fence and loads past the cache": {
        "acquire": "__syncthreads(); bool last = s[0]; __threadfence();",
        "read": "__ldcg",
    },
    "volatile partials": {"read": "*(volatile int*)"},
    "a counter that wraps": {"ticket": "atomicInc((unsigned*)count, gridDim.x - 1)", "reset": ""},
    "each warp fences for its lanes": {
        "publish": "[[|__syncwarp();]] if (t % 32 == 0) __threadfence(); __syncthreads();"
    },
    "a releasing atomic": {"publish": "__syncthreads();", "ticket": RELEASING_ADD},
    "reset by another thread": {"reset": "if (t == 40) count[0] = 0;"},
    "reset by an exchange": {"reset": "if (t == 0) atomicExch(count, 0);"},
    "partials overwritten by the last block": {"reset": "y[t] = total; if (t == 0) count[0] = 0;"},
    "a fence of block scope": {"publish": "__threadfence[[_block|]](); __syncthreads();"},
    "only the signalling thread fences, too early": {
        "publish": "[[if (t == 0)|]] __threadfence(); __syncthreads();"
    },
    "no barrier before the atomic": {"publish": "__threadfence(); [[|__syncthreads();]]"},
    "a write after the fence": {
        "publish": "__threadfence(); y[64 * b + t] *= x[0]; [[|__threadfence();]] __syncthreads();"
    },
}


@pytest.mark.parametrize("spelling", SPELLINGS.values(), ids=SPELLINGS)
def test_the_last_block_may_read_what_the_others_fenced(spelling):
    body = LAST_BLOCK.format(**USUAL | spelling)
    assert "no fence and atomic" in check("global-race", body, blocks=4)
    assert launch(twins(body)[1], blocks=4, launches=2, seed=1) == [0, 2 * sum(range(257)), 0, 0]


@pytest.mark.parametrize(
    "publish", ["__threadfence(); [[|__syncwarp();]]", "[[|__syncwarp();]] if (t == 0) __threadfence();"]
)
def test_a_warp_may_publish_without_a_block_barrier(publish):
    body = f"""
        y[32 * b + t] = t;
        {publish}
        int ticket = __shfl_sync(~0u, t == 0 ? atomicAdd(count, 1) : 0, 0);
        __syncwarp();
        if (ticket == 1) y[64 + t] = y[t] + y[32 + t];"""
    check("global-race", body, blocks=2, threads=32)


def test_a_fence_publishes_only_through_the_counter_that_the_reader_saw():
    body = """
        if (t) return;
        bool second = atomicAdd(count, 1);
        if (!second) { y[0] = 1; __threadfence(); atomicExch(count + 1, 1); }
        else if (atomicAdd(count + [[2|1]], 0) >= 0) y[1] = y[0];"""
    check("global-race", body, blocks=2)


def test_arguments_that_alias_race_with_each_other():
    def shift(distance):
        machine = Machine()
        whole = upload(machine, np.arange(129, dtype=np.int32))
        source = kernel("const int* from, int* to", "to[64 * b + t] = from[64 * b + t] + 1;")
        arguments = [Pointer(whole.address + 4 * distance, 512, False), Pointer(whole.address, 512)]
        machine.launch(machine.load(compile_cuda(source, "sm_80").ptx), (2, 1, 1), (64, 1, 1), arguments)
        return download(machine, whole, np.int32)[:128].tolist()

    assert shift(0) == list(range(1, 129))
    with pytest.raises(SanitizerError, match="global-race"):
        shift(1)


def test_a_finding_names_the_kernel_block_thread_and_instruction():
    message = check("out-of-bounds", "y[64 * b + t] = x[b == 2 && t == 37 ? [[256|255]] : t];", blocks=4)
    assert re.fullmatch(
        r"out-of-bounds: kernel k, block \(2, 0, 0\), thread 37, at `ld\.global\.\w+ %r\d+, \[%rd\d+\];`: "
        r"reads 4 bytes at offset 1024 of argument 0, which has 1024 bytes",
        message,
    )


def test_without_checks_races_pass_but_bounds_still_hold():
    assert (
        launch("s[t] = x[t]; count[0] = s[0] + 0 * y[t]; count[1] = s[200] != 12345;", checks=False)[1] == 1
    )
    check("out-of-bounds", "y[t + [[256|0]] ] = 1;", checks=False)
