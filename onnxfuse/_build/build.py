"""The steps of a build, in order."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from onnxfuse._build.built_model import rewrite
from onnxfuse._build.c_library import c_api, headers, is_header_of, is_reserved, library_source
from onnxfuse._build.partitions import BuiltPartition, cut
from onnxfuse._build.preparation import examples_of, freeze_defaults
from onnxfuse._build.weights_file import WeightsFile
from onnxfuse._fusion.format.file_format import default_precision, expand_fused_ops, is_fused, read_record
from onnxfuse._graph.edges import root_graphs
from onnxfuse._graph.io.save import save_model
from onnxfuse._graph.passes.constants import constant_values
from onnxfuse._graph.tracing.example_shapes import Shapes
from onnxfuse._graph.tracing.trace import context_of
from onnxfuse._ops.contrib.collectives import is_collective
from onnxfuse._optimize.pipeline import fuse
from onnxfuse._plan.options import CompileOptions
from onnxfuse._plan.program import Program
from onnxfuse._runtime import checker
from onnxfuse._support.errors import InputError
from onnxfuse._support.gc import collector_paused
from onnxfuse._support.precision import checked_precision
from onnxfuse._support.scratch import scratch_folder
from onnxfuse._target_api.target import precision_on
from onnxfuse._targets.libraries import library_backend
from onnxfuse._toolchain import link_library, platform_named

Progress = Callable[[str], None]


@dataclass(frozen=True)
class Options:
    device: str
    name: str = "model"
    platform: str | None = None  # None for this machine's
    archs: Sequence[str] = ()
    precision: str | None = None
    shapes: Shapes | None = None


@dataclass(frozen=True)
class Built:
    files: list[Path]
    targets: list[str]
    kernels: int
    partitions: list[BuiltPartition]
    fallbacks: dict[ir.Node, str]
    frozen_inputs: list[str]
    has_c_api: bool


def files_of(folder: Path, name: str) -> list[Path]:
    """The model, its weights, the library and the header."""
    return [folder / x for x in (f"{name}.onnx", f"{name}.onnx.data", f"lib{name}.so", f"{name}.h")]


@collector_paused()
def build(
    model: ir.Model,
    folder: Path,
    options: Options,
    protected: Iterable[Path] = (),
    progress: Progress = lambda _: None,
) -> Built:
    """Writes all its files into `folder`, or none. `model` becomes the built model."""
    _check(model, options)
    platform = platform_named(options.platform)
    backend = library_backend(options.device, platform, options.archs, checker.__name__, progress)
    if not is_fused(model):
        progress("Fusing")
        fuse(model, None, options.shapes or {})
    precision = precision_on(
        backend.targets[0], checked_precision(options.precision or default_precision(model))
    )
    shapes, fused_ops = options.shapes or read_record(model).shapes, expand_fused_ops(model)

    progress("Planning")
    frozen = freeze_defaults(model)
    context = context_of(model, constant_values(model))
    guessed, examples = examples_of(model, context, shapes)
    programs = [
        Program(model, fused_ops, context, CompileOptions(x, precision), lambda: guessed, reads_sizes=False)
        for x in backend.targets
    ]
    found = cut(programs, examples, backend.branches_freely)
    if not found.partitions:
        unranked = [
            x.name for x in model.graph.inputs if isinstance(x.type, ir.TensorType) and x.shape is None
        ]
        advice = f", unless --shape gives the rank of {unranked[0]!r}" if unranked else ""
        raise InputError(f"there is nothing to build: no node of this model has a kernel{advice}")
    first = found.partitions[0]
    has_c_api = len(first.nodes) == len(context.nodes) and set(first.outputs) == set(model.graph.outputs)
    model_file, data_file, library_file, header_file = files_of(folder, options.name)
    targets = [x.machine.arch for x in backend.targets]

    with scratch_folder(folder) as scratch:
        progress("Packing the weights")
        with (scratch / "weights").open("wb") as file:
            source = library_source(found.partitions, backend, weights := WeightsFile(file))
        header, api = c_api(options.name, first) if has_c_api else (None, [])
        library = link_library([*source.units, *api], headers(), platform, progress)
        progress(f"Writing {folder}")
        shape = ir.Shape([weights.nbytes])
        packed = ir.ExternalTensor(
            "weights", 0, weights.nbytes, ir.DataType.UINT8, shape=shape, name="", base_dir=scratch
        )
        description = {
            "library": library_file.name,
            "device": options.device,
            "platform": platform.name,
            "targets": targets,
            "precision": precision,
        }
        rewrite(model, found.partitions, source.domain, packed, description)
        beside = {library_file: library} | ({header_file: header.encode()} if header else {})
        save_model(model, model_file, protected=protected, beside=beside)
    if not header and is_header_of(options.name, header_file):
        header_file.unlink()  # an earlier build's, whose functions are gone
    files = [model_file, data_file, *beside]
    return Built(files, targets, source.kernel_count, found.partitions, found.fallbacks, frozen, has_c_api)


def _check(model: ir.Model, options: Options) -> None:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,99}", options.name):
        raise InputError(
            f"the name {options.name!r} must be a letter and then letters, digits or _, "
            "since C functions take it"
        )
    if is_reserved(options.name):
        raise InputError(
            f"the name {options.name!r} clashes with the library's own functions: choose another"
        )
    if any(is_collective(x) for graph in root_graphs(model) for x in graph.all_nodes()):
        raise InputError("a model with collectives cannot be built: its ranks need onnxfuse.InferenceSession")
