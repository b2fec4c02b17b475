"""A built library in a C program: here, on other processors, and under the sanitizers."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from onnxfuse._targets.cpu.arch import FAMILIES, arch_with
from onnxfuse._targets.cpu.codegen.microkernels import microkernel_source
from onnxfuse._toolchain.c_compiler import zig_compiler
from tests.build.support import built, linear
from tests.kernels.test_cpu_int8_blocks import model_of, product, rounding_reference
from tests.ops.codes import codes
from tests.support import random, reference_outputs

ARM_ROOT = "/usr/aarch64-linux-gnu"
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 machine")


def qemu(machine):
    if not (program := shutil.which(f"qemu-{machine}")) and not os.environ.get("CI"):
        pytest.skip("needs qemu-user")
    return program


def host(folder, compiler=("cc",)):
    source, link = Path(__file__).with_name("host.c"), ["-L.", "-lmodel", "-pthread", "-Wl,-rpath,$ORIGIN"]
    subprocess.run([*compiler, source, "-I.", *link, "-o", "host"], cwd=folder, check=True)
    return folder / "host"


def output_of(*command, weights="model.onnx.data"):
    finished = subprocess.run([*command, command[-1].with_name(weights)], capture_output=True, text=True)
    assert "Sanitizer" not in finished.stderr, finished.stderr
    return finished.stdout


def assert_right(output, model=None):
    x = (np.arange(300 * 40, dtype="f") % 7 - 3).reshape(300, 40)
    (y,) = rounding_reference(model)(x=x) if model else reference_outputs(linear(), {"x": x})
    assert output.split()[:2] == ["x", "y"], output
    assert list(map(float, output.split()[2:])) == pytest.approx([y.sum(dtype=float)] * 2, rel=1e-6)


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    built(linear(), folder := tmp_path_factory.mktemp("api"), platform=None)
    return host(folder)


def test_a_c_program_needs_only_the_library_and_the_weights(program):
    assert_right(output_of(program))


@pytest.mark.parametrize(
    ("content", "words"),
    [(None, "No such file"), (b"short", "cut short"), (bytes(2**16), "damaged")],
    ids=["missing", "short", "damaged"],
)
def test_other_weights_are_refused(program, content, words):
    if content is not None:
        program.with_name(words).write_bytes(content)
    assert words in output_of(program, weights=words if content else "missing")


@on_x86
def test_a_processor_with_only_avx2_runs_it_and_an_older_one_is_refused(program):
    assert_right(output_of(qemu("x86_64"), "-cpu", "Haswell", program))
    assert "too old for this library, which needs AVX2" in output_of(
        qemu("x86_64"), "-cpu", "Nehalem", program
    )


@on_x86
def test_a_cross_build_runs_on_aarch64(tmp_path):
    emulator = qemu("aarch64")
    products = product("a", "wide", 80, 24, 4, 16), product("b", "sines", 80, 24, 8, 16)
    first = "wide = Concat<axis = 1>(x, x) sines = Sin(wide)", {"w": random(40, 24)}
    in_bytes = (
        "q = QuantizeLinear(x, step, zero) n = MatMulInteger(q, v, zero) "
        "f = Cast<to = 1>(n) d = Mul(f, step)",
        {"step": np.float32(2**-5), "zero": np.uint8(120), "v": codes(np.int8, 40, 24) // 64},
    )
    last = "c = MatMul(x, w) sum = Sum(a, b, c, d) y = Relu(sum)"
    model = model_of(40, first, in_bytes, *products, last=last)
    built(model, tmp_path, platform="aarch64")
    program = host(tmp_path, (*zig_compiler(), "-target", "aarch64-linux-gnu.2.17"))
    for processor in ("cortex-a53", "cortex-a76", "max"):  # plain, with dot products, and with i8mm
        assert_right(output_of(emulator, "-cpu", processor, "-L", ARM_ROOT, program), model)


@on_x86
@pytest.mark.parametrize(
    ("processor", "flag", "instruction"),
    [
        ("cortex-a53", "-O2", "mla"),
        ("cortex-a76", "-mcpu=cortex_a76", "udot"),
        ("max", "-mcpu=neoverse_v1", "usmmla"),
    ],
)
def test_arms_byte_products_are_exact_at_every_height(tmp_path, processor, flag, instruction):
    emulator, arch = qemu("aarch64"), arch_with(FAMILIES["NEON"], 2**20, 1)
    main = Path(__file__).with_name("byte_products.c").read_text()
    (tmp_path / "main.c").write_text(f"{microkernel_source(arch, 0, 'table', ['GEMM_U8S8'])}\n{main}")
    compiler = [*zig_compiler(), "-target", "aarch64-linux-gnu.2.17", "-O2", *arch.flags, flag, "main.c"]
    for output in (["-o", "main"], ["-S", "-o", "main.s"]):
        subprocess.run([*compiler, *output], cwd=tmp_path, check=True)
    assert instruction in (tmp_path / "main.s").read_text()
    assert output_of(emulator, "-cpu", processor, "-L", ARM_ROOT, tmp_path / "main") == "0 wrong\n"


@pytest.mark.parametrize("sanitizer", ["address,undefined", "thread"])
def test_it_is_clean_under_the_sanitizers(sanitizer, tmp_path, monkeypatch):
    compiler = ["cc", f"-fsanitize={sanitizer}"]
    monkeypatch.setenv("CC", " ".join(compiler))
    built(linear(), tmp_path)
    # ThreadSanitizer cannot start under some kernels' address randomization.
    assert_right(output_of("setarch", "-R", host(tmp_path, compiler)))
