"""The host's side: memory, loading, arguments and limits."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

from onnxfuse._emulator import Machine, Pointer, SanitizerError
from onnxfuse._support.errors import InputError
from onnxfuse._toolchain import compile_cuda
from tests.emulator.devices import download, emulate, kernel, upload

ONE = (1, 1, 1)


def ptx(body="", parameters="", attributes="", target="sm_80", name="k"):
    return f"""
        .version 8.0
        .target {target}
        .address_size 64
        .visible .entry {name}({parameters}) {attributes} {{
            .reg .pred %p<2>; .reg .b32 %r<4>; .reg .b64 %rd<2>;
            {body}
            ret;
        }}"""


def finding(kind, match=""):
    return pytest.raises(SanitizerError, match=f"^{kind}: .*{match}")


def test_any_array_can_be_written_inside_an_allocation():
    machine = Machine()
    machine.allocate(3)
    address = machine.allocate(100)
    assert address % 256 == 0
    for array in (np.ones((2, 3), ml_dtypes.bfloat16), np.array(True), np.array(2.5), np.zeros((0, 4))):
        machine.write(address + 7, array)
        assert machine.read(address + 7, array.nbytes).tobytes() == array.tobytes()


def test_a_read_is_a_copy():
    machine = Machine()
    pointer = upload(machine, np.ones(4, np.uint8))
    download(machine, pointer, np.uint8)[:] = 0
    assert download(machine, pointer, np.uint8).all()


def test_written_bytes_are_tracked_one_by_one():
    machine, generator, written = Machine(), np.random.default_rng(0), np.zeros(40, bool)
    address = machine.allocate(written.size)
    for _ in range(400):
        (start, end), (first, last) = np.sort(generator.integers(0, written.size + 1, (2, 2))).tolist()
        written[start:end] = filling = generator.random() < 0.7
        if filling:
            machine.fill(address + start, end - start, 7)
        else:
            machine.forget(address + start, end - start)
        if written[first:last].all():
            assert machine.read(address + first, last - first).tolist() == [7] * (last - first)
        else:
            with finding("uninitialized", f"byte {written[first:last].argmin()}$"):
                machine.read(address + first, last - first)


def test_without_checks_unwritten_memory_may_be_read():
    machine = Machine(checks=False)
    assert machine.read(machine.allocate(8), 8).shape == (8,)


def test_the_host_cannot_reach_past_an_allocation_or_into_a_freed_one():
    machine = Machine()
    address = machine.allocate(256)
    machine.allocate(256)
    with finding("out-of-bounds"):
        machine.fill(address + 1, 256, 0)
    with finding("arguments"):
        machine.free(address + 8)
    machine.free(address)
    machine.allocate(256)
    with finding("out-of-bounds"):
        machine.free(address)
    with finding("out-of-bounds", "kernel k, argument 0"):
        machine.launch(machine.load(ptx(parameters=".param .u64 x")), ONE, ONE, [Pointer(address, 4)])


def test_scalars_of_every_size_arrive():
    source = kernel(
        "bool a, double* y, short c, long long d, float e, double f, unsigned g",
        "y[0] = a; y[1] = c; y[2] = d; y[3] = e; y[4] = f; y[5] = g;",
    )
    y = np.zeros(6)
    scalars = np.int16(-3), np.int64(-(2**40)), np.float32(0.5), np.float64(0.1), np.uint32(2**31)
    emulate(source, np.True_, y, *scalars)
    assert y.tolist() == [1, -3, -(2**40), 0.5, 0.1, 2**31]


def test_pointers_may_be_null_or_empty_and_keep_their_alignment():
    machine = Machine()
    y = upload(machine, np.zeros(4, np.int32))
    source = kernel("int* a, int* c, int* y", "y[0] = !a; y[1] = !c; y[2] = (size_t)y % 256;")
    arguments = [Pointer(0, 0), Pointer(y.address + 16, 0), Pointer(y.address + 4, 12)]
    machine.launch(machine.load(compile_cuda(source, "sm_80").ptx), ONE, ONE, arguments)
    assert download(machine, y, np.int32).tolist() == [0, 1, 0, 4]


@pytest.mark.parametrize("arguments", [[], [np.int32(1)] * 2, [np.int64(1)], [1], [Pointer(0, 0)]])
def test_arguments_are_checked_in_count_and_size(arguments):
    machine = Machine()
    loaded = machine.load(ptx(parameters=".param .u32 n"))
    machine.launch(loaded, ONE, ONE, [np.int32(1)])
    with finding("arguments", "kernel k"):
        machine.launch(loaded, ONE, ONE, arguments)


@pytest.mark.parametrize(
    ("attributes", "good", "bad"),
    [
        ("", {"block": (32, 32, 1)}, {"block": (32, 33, 1)}),
        ("", {"block": (1, 1, 64)}, {"block": (1, 1, 65)}),
        ("", {"grid": (1, 65535, 1)}, {"grid": (1, 65536, 1)}),
        ("", {"grid": (65536, 1, 1)}, {"grid": (0, 1, 1)}),
        (".maxntid 64, 1, 1", {"block": (8, 8, 1)}, {"block": (65, 1, 1)}),
        (".reqntid 64", {"block": (64, 1, 1)}, {"block": (32, 1, 1)}),
    ],
)
def test_launch_shapes_have_limits(attributes, good, bad):
    machine = Machine()
    loaded, defaults = machine.load(ptx(attributes=attributes)), {"grid": ONE, "block": ONE, "arguments": []}
    machine.launch(loaded, **defaults | good)
    with finding("launch-limit", "kernel k"):
        machine.launch(loaded, **defaults | bad)


@pytest.mark.parametrize(
    ("arch", "kib"),
    {"sm_80": 163, "sm_86": 99, "sm_89": 99, "sm_90": 227, "sm_100": 227, "sm_120": 99}.items(),
)
def test_static_and_dynamic_shared_memory_share_the_targets_limit(arch, kib):
    machine = Machine(arch)
    loaded = machine.load(ptx(".shared .align 4 .b8 s[1024]; st.shared.u32 [s], 0;"))
    machine.launch(loaded, ONE, ONE, [], shared_bytes=1024 * (kib - 1))
    with finding("launch-limit", arch):
        machine.launch(loaded, ONE, ONE, [], shared_bytes=1024 * (kib - 1) + 1)


def test_a_kernel_must_suit_its_target():
    with finding("launch-limit", "sm_90"):
        Machine("sm_80").load(ptx(target="sm_90"))
    with finding("launch-limit", "static"):
        Machine().load(ptx(".shared .align 4 .b8 s[49156]; st.shared.u32 [s], 0;"))
    with pytest.raises(InputError, match="sm_52"):
        Machine("sm_52")


@pytest.mark.parametrize(
    ("known", "unknown"),
    [
        ("add.s32 %r0, %r1, %r2;", "frobnicate.s32 %r0, %r1, %r2;"),
        ("add.sat.s32 %r0, %r1, %r2;", "add.sat.u32 %r0, %r1, %r2;"),
        ("add.rn.f32 %r0, %r1, %r2;", "add.rn.rz.f32 %r0, %r1, %r2;"),
        ("max.f32 %r0, %r1, %r2;", "max.xorsign.abs.f32 %r0, %r1, %r2;"),
        ("cvt.rn.f16.f32 %r0, %r1;", "cvt.rn.relu.f16.f32 %r0, %r1;"),
        ("prmt.b32 %r0, %r1, %r2, %r3;", "prmt.b32.f4e %r0, %r1, %r2, %r3;"),
        ("ld.shared::cta.u32 %r0, [%r1];", "ld.mmio.relaxed.sys.u32 %r0, [%rd1];"),
        ("bar.sync 0;", "barrier.cluster.sync;"),
        ("mov.u32 %r0, %tid.x;", "mov.u32 %r0, %pm0;"),
        ("mov.u32 %r3, 1;", "mov.u32 %r4, 1;"),
        ("neg.s32 %r0, %r1;", "neg.s32 %r0, %r1, %r2;"),
        ("neg.s64 %rd0, %rd1;", "neg.s64 %rd0, %r1;"),
        ("ld.param.u32 %r0, [n];", "ld.param.u32 %r0, [n+4];"),
        ("bra end; end:", "bra elsewhere;"),
    ],
)
def test_what_is_not_understood_is_refused_even_if_it_would_never_run(known, unknown):
    Machine().load(ptx(f"ret; {known}", ".param .u32 n"))
    with finding("unsupported", "kernel k") as caught:
        Machine().load(ptx(f"ret; {unknown}", ".param .u32 n"))
    assert unknown in str(caught.value)


@pytest.mark.parametrize("text", ["hello", ptx()[:-1], ptx(attributes=".blocksareclusters")])
def test_text_that_is_not_whole_known_ptx_is_refused(text):
    with finding("unsupported"):
        Machine().load(text)


def test_recursion_is_refused():
    preamble = "__device__ __noinline__ int f(int n) { return n < 2 ? n : f(n - 1) * f(n - 2) + 1; }"
    with finding("unsupported", "recursion"):
        emulate(kernel("int* x", "x[t] = f(x[t]);", preamble), np.zeros(32, np.int32))


def test_one_of_several_kernels_is_chosen_by_name():
    both = ptx(name="first") + ptx(name="second")
    assert Machine().load(both, name="second").name == "second"
    with finding("arguments", "first, second"):
        Machine().load(both)


def test_module_variables_last_from_launch_to_launch():
    machine = Machine()
    y = upload(machine, np.zeros(1, np.int32))
    loaded = machine.load(
        compile_cuda(kernel("int* y", "*y = ++calls;", "__device__ int calls = 5;"), "sm_80").ptx
    )
    for _ in range(2):
        machine.launch(loaded, ONE, ONE, [y])
    assert download(machine, y, np.int32) == 7


def block_order(seed):
    order, source = np.zeros(65, np.int32), kernel("int* order", "order[1 + atomicAdd(order, 1)] = b;")
    emulate(source, order, grid=(64, 1, 1), block=ONE, seed=seed)
    return order[1:].tolist()


def test_the_order_of_blocks_is_shuffled_by_the_seed_alone():
    with ThreadPoolExecutor(3) as pool:
        first, again, other = pool.map(block_order, [0, 0, 1])
    assert first == again != other
    assert first != sorted(first) == list(range(64))


def test_a_finding_survives_the_trip_from_a_worker_process():
    copy = pickle.loads(pickle.dumps(SanitizerError("trap", "kernel k")))
    assert (copy.kind, str(copy)) == ("trap", "trap: kernel k")
