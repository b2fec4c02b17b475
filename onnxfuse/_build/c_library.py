"""All the C of a library: its compiled plans, the runtime, the back end's part, and the C API."""

import functools
import hashlib
import re
import string as templates
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

import onnx_ir as ir

from onnxfuse._build.built_model import DOMAIN_PREFIX, op_type_of, test_op_type_of
from onnxfuse._build.c_plan import Capacity, Linkage, compile_plan, used_weights
from onnxfuse._build.c_source import Source, string, struct
from onnxfuse._build.coverage import complete_plan
from onnxfuse._build.partitions import BuiltPartition
from onnxfuse._build.weights_file import StoredWeight, WeightsFile
from onnxfuse._ir.problems import Problem, explain_status
from onnxfuse._plan.partition import Partition
from onnxfuse._plan_ir.launches import KernelSource
from onnxfuse._runtime.workspace import COUNTER_BYTES
from onnxfuse._target_api.library import LibraryBackend
from onnxfuse._toolchain import Unit

_RUNTIME = ("session.c", "match.c", "bind.c", "run.c", "custom_ops.c")
_HEADERS = ("library.h", "run.h", "arithmetic.h", "onnxruntime/onnxruntime_c_api.h")
_LEAST_WEIGHT_BYTES = 1024  # a smaller tensor would not be saved as external data
_PLAN_FLAGS = ("-O1", "-fwrapv")


@dataclass(frozen=True)
class LibrarySource:
    domain: str  # of its ops. It ends in a hash of the source, which has the weights' checksums.
    units: list[Unit]
    kernel_count: int


def headers() -> dict[str, str]:
    return {name.rpartition("/")[2]: _runtime_file(name) for name in _HEADERS}


def library_source(
    partitions: Sequence[BuiltPartition], backend: LibraryBackend, weights: WeightsFile
) -> LibrarySource:
    """Also fills `weights`, target by target, so that a machine reads only one run of them."""
    source = Source("library.h", "arithmetic.h")
    kernels: list[dict[KernelSource, int]] = [{} for _ in backend.targets]
    compiled = [
        [_target_plans(x, x.plans[target], numbers, weights, source) for x in partitions]
        for target, numbers in enumerate(kernels)
    ]
    weights.pad_to(_LEAST_WEIGHT_BYTES)
    rows = [
        _partition(number, x, [own[number] for own in compiled], source)
        for number, x in enumerate(partitions)
    ]
    model = struct(
        domain="DOMAIN",
        weight_bytes=weights.nbytes,
        partition_count=len(rows),
        partitions=source.array("Partition", rows),
        problem_count=len(Problem),
        problems=source.array("const char*", (string(explain_status(x)) for x in Problem)),
        counter_bytes=COUNTER_BYTES,
    )
    source.lines.append(f"const Model built_model = {model};")
    units = [*backend.units(list(map(list, kernels))), *(Unit(_runtime_file(x)) for x in _RUNTIME)]
    domain = DOMAIN_PREFIX + hashlib.sha256(repr([source.text, units]).encode()).hexdigest()[:16]
    plans = Unit(f"#define DOMAIN {string(domain)}\n{source.text}", _PLAN_FLAGS)
    return LibrarySource(domain, [plans, *units], sum(map(len, kernels)))


def c_api(name: str, partition: BuiltPartition) -> tuple[str, list[Unit]]:
    """The header and the source of the C API, for a model that is `partition` alone."""
    inputs, outputs = list(partition.graph.inputs), list(partition.graph.outputs)
    inputs = [x for x in inputs if x.const_value is None or x in partition.inputs]

    def table(declaration: str, items: Sequence[object]) -> str:
        return f"{declaration}[] = {{{', '.join(map(str, [*items, 0]))}}};"

    def names(values: Sequence[ir.Value]) -> list[str]:
        return [string(x.name or "") for x in values]

    tables = [
        table("const char* const api_input_names", names(inputs)),
        table("const char* const api_output_names", names(outputs)),
        table("const int api_inputs", [inputs.index(x) for x in partition.inputs]),
        table("const int api_outputs", [partition.outputs.index(x) for x in outputs]),
        f"const int api_input_count = {len(inputs)}, api_output_count = {len(outputs)};",
    ]
    header = templates.Template(_runtime_file("api.h")).substitute(
        name=name, NAME=name.upper(), input_count=len(inputs), output_count=len(outputs)
    )
    return header, [Unit("\n".join(tables)), Unit(f"#define API(x) {name}_##x\n{_runtime_file('api.c')}")]


def is_reserved(name: str) -> bool:
    return bool(
        re.search(rf"\b{name}_(open|run|close)\(", _runtime_file("library.h") + _runtime_file("run.h"))
    )


def is_header_of(name: str, path: Path) -> bool:
    """Whether a build wrote this file."""
    first_line = templates.Template(_runtime_file("api.h").partition("\n")[0]).substitute(name=name)
    return path.is_file() and path.read_bytes().startswith(first_line.encode())


def _target_plans(
    partition: BuiltPartition,
    plans: Sequence[Partition],
    kernels: dict[KernelSource, int],
    weights: WeightsFile,
    source: Source,
) -> tuple[str, list[Capacity]]:
    rows, capacities, stored = [], [], set[StoredWeight]()
    for planned in plans:
        plan, results = complete_plan(planned), list(planned.graph.results)
        own = {x: weights.store(planned.weights[x]) for x in used_weights(plan)}
        stored.update(own.values())
        linkage = Linkage(
            inputs=list(map(partition.inputs.index, planned.inputs)),
            outputs=list(map(results.index, partition.outputs)),
            weight_offsets={buffer: x.offset for buffer, x in own.items()},
            kernel_number=lambda x: kernels.setdefault(x, len(kernels)),
        )
        row, capacity = compile_plan(plan, linkage, source)
        rows.append(row)
        capacities.append(capacity)
    checks = (
        struct(offset=x.offset, nbytes=x.nbytes, checksum="{{{:#x}, {:#x}}}".format(*x.checksum))
        for x in sorted(stored)
    )
    row = struct(
        plan_count=len(rows),
        plans=source.array("ExecutionPlan", rows),
        weight_count=len(stored),
        weights=source.array("Weight", checks),
    )
    return row, capacities


def _partition(
    number: int, partition: BuiltPartition, targets: Sequence[tuple[str, list[Capacity]]], source: Source
) -> str:
    most = Capacity(*map(max, zip(*(x for _, capacities in targets for x in capacities), strict=True)))
    types = {
        value: x.dtype for plans in partition.plans for one in plans for value, x in one.inputs.items() if x
    }
    return struct(
        op_type=string(op_type_of(number)),
        test_op_type=string(test_op_type_of(number)) if partition.keeps_nodes else 0,
        input_count=len(partition.inputs),
        output_count=len(partition.outputs),
        list_count=partition.list_count,
        input_types=source.array("int", (int(types[x]) for x in partition.inputs)),
        input_names=source.array("const char*", (string(x.name or "") for x in partition.inputs)),
        targets=source.array("TargetPlans", (row for row, _ in targets)),
        capacity=struct(**most._asdict()),
    )


@functools.cache
def _runtime_file(name: str) -> str:
    return resources.files(__package__).joinpath(f"runtime/{name}").read_text(encoding="utf-8")
