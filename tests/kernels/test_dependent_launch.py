"""A kernel that starts early must not touch what its predecessors use until it has waited for them."""

import re
from unittest import mock

import onnx
import pytest

from benchmarks import sass
from onnxfuse import InferenceSession, OnnxfuseError
from onnxfuse._targets.cuda.codegen.builder import KernelBuilder
from onnxfuse._toolchain import compile_cuda
from tests.kernels.inspection import calls_of, planned, planted
from tests.kernels.test_source import every_template
from tests.support import parse, random, random_feeds

_GLOBAL_SASS = re.compile(r"(LDG|STG|LD|ST|LDGSTS|ATOMG?|REDG?|UTMALDG|UTMASTG|UBLKCP)\b")
_GLOBAL_PTX = re.compile(r"^(@\S+\s+)?(cp\.\S*global|(ld|st|atom|red)\.(?!\S*(shared|param|local|const)))")


def without_weights(model):
    """Its float weights become inputs, so that no access may precede the wait."""
    for weight in [x for x in model.graph.initializer if x.data_type != onnx.TensorProto.INT64]:
        model.graph.input.append(
            onnx.helper.make_tensor_value_info(weight.name, weight.data_type, weight.dims)
        )
        model.graph.initializer.remove(weight)
    return model


def reachable(successors):
    seen, stack = set(), [0]
    while stack:
        if (place := stack.pop()) not in seen and place < len(successors):
            seen.add(place)
            stack += successors[place]
    return seen


def early_in_ptx(ptx):
    """The global accesses and the triggers on some path that has had no wait."""
    text = re.sub(r"//.*", "", ptx[ptx.index(".entry") :])
    statements = [
        x.strip() for x in re.findall(r"[\w$]+:(?!:)|[^;{}]+?(?=;)", re.sub(r"\{[^{};]*\}", "", text))
    ]
    statements = [x for line in statements for x in re.split(r"(?<=\w:)\s+", line)]
    labels = {x[:-1]: place for place, x in enumerate(statements) if x.endswith(":")}
    successors = []
    for place, statement in enumerate(statements):
        guard, opcode, operands = re.match(r"(@\S+\s+)?(\S*)\s*(.*)", statement, re.S).groups()
        ends = not guard and opcode.startswith(("bra", "ret", "exit", "trap", "griddepcontrol.wait"))
        successors.append([place + 1] * (not ends) + ([labels[operands]] if opcode.startswith("bra") else []))
    early = (statements[x] for x in reachable(successors))
    return [x for x in early if _GLOBAL_PTX.search(x) or "launch_dependents" in x]


def early_in_sass(code):
    places = {str(x.address): place for place, x in enumerate(code)}
    successors = []
    for place, x in enumerate(code):
        *conditions, target = x.operands.split(", ")
        ends = not x.guard and not conditions and x.opcode.startswith(("BRA", "EXIT", "BPT", "ACQBULK"))
        jumps = x.opcode.startswith("BRA") and target in places
        successors.append([place + 1] * (not ends) + ([places[target]] if jumps else []))
    return [code[x] for x in reachable(successors) if _GLOBAL_SASS.match(code[x].opcode)]


def sources_of(model, precision, arch, **sizes):
    partition, sizes = planned(model, random_feeds(model, **sizes), arch=arch, precision=precision)
    return {x.source for x in calls_of(partition, sizes)}


def hazards(source, arch):
    compiled = compile_cuda(source, arch)
    code = sass.disassemble(compiled.cubin_path)
    assert {"ACQBULK", "PREEXIT"} <= {x.opcode for x in code}
    # ptxas moves these across the wait, and the memory model says nothing of them.
    non_coherent = [x for x in code if x.opcode.startswith("LDG") and "CONSTANT" in x.opcode]
    return [*early_in_ptx(compiled.ptx), *early_in_sass(code), *non_coherent]


NEGATION = parse("g (float[N] x) => (float[N] y) { y = Neg(x) }")


def test_no_template_touches_an_activation_before_its_wait():
    pytest.importorskip("triton")
    sources = sources_of(without_weights(every_template()), "fp16", "sm_90a", N=2, H=5, S=11)
    assert len(sources) >= 5 and not any(hazards(x, "sm_90a") for x in sources)


@pytest.mark.parametrize(
    "graph",
    [
        "g (float16[2048, 512] a, float16[512, 2048] b) => (float16[2048, 2048] y) { y = MatMul(a, b) }",
        """g (float16[2, 16, 2048, 64] q, float16[2, 16, 2048, 64] k, float16[2, 16, 2048, 64] v)
            => (float16[2, 16, 2048, 64] y) { y = Attention(q, k, v) }""",
    ],
    ids=["gemm", "attention"],
)
def test_each_role_of_a_warp_specialized_kernel_waits(graph):
    pytest.importorskip("triton")
    (source,) = sources_of(parse(graph, opset=23), "fp16", "sm_90a")
    assert "setmaxnreg" in compile_cuda(source, "sm_90a").ptx and not hazards(source, "sm_90a")


def test_the_inspection_finds_a_restricted_pointer_and_a_late_wait():
    pytest.importorskip("triton")
    with mock.patch.object(KernelBuilder, "is_constant", return_value=True):
        (restricted,) = sources_of(NEGATION, "fp32", "sm_90", N=8)
    assert any("CONSTANT" in str(x) for x in hazards(restricted, "sm_90"))
    (source,) = sources_of(NEGATION, "fp32", "sm_90", N=8)
    assert not hazards(source, "sm_90")
    late = source.replace("  grid_dependency_wait();\n", "").removesuffix("}\n") + "grid_dependency_wait(); }"
    found = str(hazards(late, "sm_90"))
    assert all(x in found for x in ("ld.global", "st.global", "launch_dependents", "LDG", "STG"))


def test_the_emulator_runs_launches_as_dependent_ones(monkeypatch):
    with planted("grid_dependency_wait();", ""), pytest.raises(OnnxfuseError, match="launch-race"):
        InferenceSession(NEGATION, "emulator", arch="sm_90").run(None, {"x": random(8)})
    monkeypatch.setenv("ONNXFUSE_DISTRUST", "dependent_launch")
    assert "grid_dependency_wait" not in str(sources_of(NEGATION, "fp32", "sm_90", N=8))


def test_an_epilogue_loads_a_batch_of_residuals_before_it_stores_any():
    pytest.importorskip("triton")
    model = parse(
        "g (float[M, 64] x, float[M, 256] r) => (float[M, 256] y) { p = MatMul(x, w) y = Add(p, r) }",
        w=random(64, 256),
    )
    (source,) = sources_of(model, "tf32", "sm_90", M=4096)
    code = sass.disassemble(compile_cuda(source, "sm_90").cubin_path)
    accesses = " ".join(x.opcode for x in code if x.opcode in ("LDG.E.128", "STG.E.128"))
    assert "LDG.E.128 " * 4 + "STG.E.128" in accesses


def test_steps_share_a_kernel_only_if_the_same_operands_are_weights():
    model = parse(
        "g (float[8] a, float[8] b, float[8] c) => (float[8] y, float[8] z) { y = Pow(a, w) z = Pow(b, c) }",
        w=random(8),
    )
    partition, sizes = planned(model, random_feeds(model), arch="sm_90")
    restricted = sum(
        x.source.partition('extern "C"')[2].count("__restrict__") for x in calls_of(partition, sizes)
    )
    assert restricted == 1


def test_older_architectures_have_no_wait():
    assert "grid_dependency_wait" not in str(sources_of(NEGATION, "fp32", "sm_89", N=8))
