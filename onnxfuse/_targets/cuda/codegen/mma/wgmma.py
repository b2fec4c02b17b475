"""Spells wgmma, whose text names every register of its sums and so cannot be a C++ template."""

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


def instruction_lines(
    name: str, columns: int, left: DataType, right: DataType, in_registers: bool, right_along_depth: bool
) -> list[str]:
    """Defines the type `name`, an Instruction of wgmma.cuh."""
    total, element, constraint = ("s32", "i32", "+r") if left in BYTES else ("f32", "float", "+f")
    count, lefts = columns // 2, [f'"r"(left[{i}])' for i in range(4)] if in_registers else ['"l"(left)']
    numbers = [f"%{number}" for number in range(count + len(lefts) + 2)]
    left_text = f"{{{', '.join(numbers[count:-2])}}}" if in_registers else numbers[count]
    settings = [] if left in BYTES else [1, 1]  # neither operand is negated
    if left in HALVES:
        settings += [0] * (not in_registers) + [int(not right_along_depth)]
    shape = f"m64n{columns}k{32 // byte_size(left)}.{total}.{_PTX_TYPES[left]}.{_PTX_TYPES[right]}"
    sums = [f'"{constraint}"(sums[{i // 4}][{i % 4}])' for i in range(count)]
    body = [
        f'asm volatile("{{ .reg .pred adds; setp.ne.b32 adds, {numbers[-1]}, 0;"',
        f'    "wgmma.mma_async.sync.aligned.{shape} {{"',
        *(f'    "{line}"' for line in _wrapped(numbers[:count], 16)),
        f'    "}}, {", ".join(map(str, [left_text, numbers[-2], "adds", *settings]))}; }}" :',
        *(f"    {line}" for line in _wrapped(sums, 4)),
        f'    : {", ".join(lefts)}, "l"(right), "r"(int(adds)));',
    ]
    left_parameter = "const u32 (&left)[4]" if in_registers else "u64 left"
    parameters = f"Pack<{element}, 4> (&sums)[{columns // 8}], {left_parameter}, u64 right, bool adds"
    return [*braced(f"struct {name}", braced(f"static DEVICE void run({parameters})", body), "};"), ""]


def _wrapped(items: list[str], per_line: int) -> list[str]:
    starts = range(0, len(items), per_line)
    return [", ".join(items[x : x + per_line]) + "," * (x != starts[-1]) for x in starts]
