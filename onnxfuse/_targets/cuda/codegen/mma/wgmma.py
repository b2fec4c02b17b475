"""Emits wgmma's inline PTX, which lists every accumulator register and so cannot be a C++ template."""

from onnx_ir import DataType

from onnxfuse._codegen.text import braced
from onnxfuse._ir.dtypes import BYTES, HALVES, byte_size

_PTX_TYPES = {
    DataType.FLOAT: "tf32",
    DataType.FLOAT16: "f16",
    DataType.BFLOAT16: "bf16",
    DataType.INT8: "s8",
    DataType.UINT8: "u8",
    DataType.FLOAT8E4M3FN: "e4m3",
    DataType.FLOAT8E5M2: "e5m2",
}


def wgmma_instruction(
    name: str, n: int, a: DataType, b: DataType, in_registers: bool, b_k_major: bool
) -> list[str]:
    """Defines the type `name`, an Instruction of wgmma.cuh."""
    acc_type, element, constraint = ("s32", "i32", "+r") if a in BYTES else ("f32", "float", "+f")
    count, a_operands = n // 2, [f'"r"(a[{i}])' for i in range(4)] if in_registers else ['"l"(a)']
    numbers = [f"%{number}" for number in range(count + len(a_operands) + 2)]
    a_text = f"{{{', '.join(numbers[count:-2])}}}" if in_registers else numbers[count]
    settings = [] if a in BYTES else [1, 1]  # neither operand is negated
    if a in HALVES:
        settings += [0] * (not in_registers) + [int(not b_k_major)]
    shape = f"m64n{n}k{32 // byte_size(a)}.{acc_type}.{_PTX_TYPES[a]}.{_PTX_TYPES[b]}"
    acc = [f'"{constraint}"(acc[{i // 4}][{i % 4}])' for i in range(count)]
    body = [
        f'asm volatile("{{ .reg .pred scale_d; setp.ne.b32 scale_d, {numbers[-1]}, 0;"',
        f'    "wgmma.mma_async.sync.aligned.{shape} {{"',
        *(f'    "{line}"' for line in _wrapped(numbers[:count], 16)),
        f'    "}}, {", ".join(map(str, [a_text, numbers[-2], "scale_d", *settings]))}; }}" :',
        *(f"    {line}" for line in _wrapped(acc, 4)),
        f'    : {", ".join(a_operands)}, "l"(b), "r"(int(scale_d)));',
    ]
    a_parameter = "const u32 (&a)[4]" if in_registers else "u64 a"
    parameters = f"Pack<{element}, 4> (&acc)[{n // 8}], {a_parameter}, u64 b, bool scale_d"
    return [*braced(f"struct {name}", braced(f"static DEVICE void run({parameters})", body), "};"), ""]


def _wrapped(items: list[str], per_line: int) -> list[str]:
    starts = range(0, len(items), per_line)
    return [", ".join(items[x : x + per_line]) + "," * (x != starts[-1]) for x in starts]
