import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from onnxfuse._toolchain import CompileError, compile_cuda, nvrtc

pytest.importorskip("cuda.bindings.nvrtc")

SCALE = 'extern "C" __global__ void scale(float* x) { x[threadIdx.x] = x[threadIdx.x] * x[99] + 1.f; }'


def python(program):
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout


def test_one_compilation_gives_ptx_a_cubin_and_register_counts(cache):
    kernel = compile_cuda(SCALE, "sm_80")
    assert ".entry scale(" in kernel.ptx and ".target sm_80" in kernel.ptx
    assert kernel.cubin_path.is_relative_to(cache)
    assert kernel.cubin_path.read_bytes().startswith(b"\x7fELF")
    assert 0 < kernel.registers < 32
    assert (kernel.spill_bytes, kernel.stack_bytes) == (0, 0)


def test_products_are_neither_contracted_nor_flushed():
    ptx = compile_cuda(SCALE, "sm_80").ptx
    assert "mul.rn.f32" in ptx and "fma" not in ptx and "ftz" not in ptx


def test_spills_and_stack_are_reported():
    source = """
    extern "C" __global__ void __launch_bounds__(1024, 2) crowded(volatile float* x) {
        float held[64];
        #pragma unroll
        for (int i = 0; i < 64; ++i) held[i] = x[i];
        #pragma unroll
        for (int i = 0; i < 64; ++i) x[i] = held[63 - i];
    }"""
    kernel = compile_cuda(source, "sm_80")
    assert kernel.registers <= 32 and kernel.spill_bytes > 0 and kernel.stack_bytes > 0


def test_a_second_compilation_comes_from_the_cache(monkeypatch):
    first = compile_cuda(SCALE, "sm_80")
    assert compile_cuda(SCALE, "sm_90") != first
    monkeypatch.setattr(nvrtc, "_run_nvrtc", None)
    assert compile_cuda(SCALE, "sm_80") == first


@pytest.mark.parametrize("pattern", ["*.cubin", "*.json"])
@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda _: b"[]", lambda old: old[:-9], lambda old: old.replace(b"scale", b"scalp")],
    ids=["emptied", "replaced", "truncated", "altered"],
)
def test_a_damaged_entry_is_rebuilt(cache, pattern, damage):
    first = compile_cuda(SCALE, "sm_80")
    cubin = first.cubin_path.read_bytes()
    (path,) = cache.rglob(pattern)
    path.write_bytes(damage(path.read_bytes()))
    assert compile_cuda(SCALE, "sm_80") == first
    assert first.cubin_path.read_bytes() == cubin


def test_an_unwritable_cache_falls_back_to_a_temporary_folder(cache, monkeypatch):
    cache.write_text("a file where the folder should be")
    source = SCALE + "// uncached"
    kernel = compile_cuda(source, "sm_80")
    assert kernel.cubin_path.is_file() and not kernel.cubin_path.is_relative_to(cache)
    monkeypatch.setattr(nvrtc, "_run_nvrtc", None)
    assert compile_cuda(source, "sm_80") == kernel


def test_threads_may_compile_the_same_and_different_sources():
    sources = [SCALE.replace("99", str(number % 3)) for number in range(9)]
    with ThreadPoolExecutor(4) as pool:
        kernels = list(pool.map(lambda source: compile_cuda(source, "sm_80"), sources))
    assert kernels == kernels[:3] * 3 and len(set(kernels)) == 3


def test_a_release_without_the_no_cache_option_still_compiles(monkeypatch):
    monkeypatch.setattr(nvrtc, "_NO_CACHE", "--option-of-a-later-release")
    assert compile_cuda(SCALE, "sm_80").registers > 0


def test_a_failed_compilation_says_why_in_one_line():
    with pytest.raises(CompileError, match='"missing" is undefined') as caught:
        compile_cuda('extern "C" __global__ void k(int* x) { x[0] = missing; x[1] = absent; }', "sm_80")
    assert "\n" not in str(caught.value)
    assert "absent" in caught.value.log


@pytest.mark.parametrize(("source", "arch"), [(SCALE, "sm_11"), (SCALE, "compute_80"), ("", "sm_80")])
def test_an_unknown_architecture_or_a_source_without_a_kernel_is_refused(source, arch):
    with pytest.raises(CompileError):
        compile_cuda(source, arch)


def test_importing_the_toolchain_does_not_import_the_bindings():
    assert python("import sys, onnxfuse._toolchain; print('cuda.bindings' in sys.modules)") == "False\n"


def test_missing_nvrtc_names_the_extras():
    message = python(
        "import sys; sys.modules['cuda.bindings'] = None\n"
        "from onnxfuse._support.errors import UnavailableError\n"
        "from onnxfuse._toolchain import compile_cuda\n"
        "try: compile_cuda('', 'sm_80')\n"
        "except UnavailableError as error: print(error)"
    )
    assert "cuda13" in message and "cuda12" in message
