"""The steps of optimizing, in order."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from onnxfuse._fusion.form_ops import form_fused_ops
from onnxfuse._fusion.format.file_format import (
    FusedOp,
    Record,
    always_windows,
    default_precision,
    expand_fused_ops,
    inline_fused_ops,
    is_fused,
    mark,
    read_record,
    set_always_windows,
)
from onnxfuse._fusion.format.write_functions import FunctionCall, write_functions
from onnxfuse._fusion.planner import Refusal
from onnxfuse._fusion.selection import Selection
from onnxfuse._fusion.user_patterns import find_matches
from onnxfuse._graph.names import make_names_unique
from onnxfuse._graph.passes.simplify import normalize, simplify
from onnxfuse._graph.tracing.example_bodies import ExampleTrace
from onnxfuse._graph.tracing.example_shapes import Shapes, default_context, example_trace
from onnxfuse._graph.tracing.trace import context_of
from onnxfuse._optimize.regions import choose_regions
from onnxfuse._optimize.unfused_work import UnfusedWork, unfused_work
from onnxfuse._support.errors import InputError
from onnxfuse._support.gc import collector_paused
from onnxfuse._support.precision import DEFAULT_PRECISION


@dataclass(frozen=True)
class Options:
    selection: Selection = field(default_factory=Selection)
    patterns: Mapping[str, Any] = field(default_factory=dict)
    inline: bool = False
    windows: str | None = None
    is_reported: bool = True  # if not, the original's launches and traffic are not counted
    leaves_windows_open: bool = False  # form every possible windowed op, for a session to use if it pays


@dataclass(frozen=True)
class Fusion:
    """A model whose fused ops are formed, but not yet written as functions."""

    model: ir.Model
    calls: Sequence[FunctionCall]
    example: ExampleTrace  # the trace that the regions were planned on
    inline: bool

    @property
    def fused_ops(self) -> list[FusedOp]:
        """In the model's order."""
        by_first_node = {x.fused_op.nodes[0]: x.fused_op for x in self.calls}
        return [by_first_node[x] for x in self.model.graph.all_nodes() if x in by_first_node]

    def write(self) -> None:
        """Make `model` the fused model. The fused ops and the trace are then no longer its own."""
        write_functions(self.model, self.calls)
        if self.inline:
            inline_fused_ops(self.model)


@collector_paused()
def fuse(model: ir.Model, precision: str | None, shapes: Shapes, options: Options | None = None) -> None:
    """Turn a loaded model into a fused one, in place."""
    plan_fusion(model, precision, shapes, options).write()


def plan_fusion(
    model: ir.Model, precision: str | None, shapes: Shapes, options: Options | None = None
) -> Fusion:
    """Simplify a loaded model and form its fused ops, in place.

    A model that is already fused is fused afresh. It keeps its fallbacks, and its precision and shapes
    unless others are given.
    """
    earlier, options = None, options or Options()
    selection = options.selection
    if is_fused(model):
        precision = precision or default_precision(model)
        if not shapes:
            with contextlib.suppress(InputError):  # fusing afresh is what mends a damaged record
                earlier = read_record(model)
                shapes = earlier.shapes
        selection = selection.keeping(expand_fused_ops(model))
        make_names_unique(model.graph)
    removed = earlier.removed if earlier else {}
    windows = options.windows or ("always" if always_windows(model) else "auto")
    set_always_windows(model, windows == "always")

    def note(step: str, nodes: list[str]) -> None:
        if nodes and not earlier:
            removed.setdefault(step, []).extend(nodes)

    normalize(model, note)
    example, before = None, UnfusedWork(0, 0, 0)
    if earlier:
        # A fused file repeats the nodes that its ops share, so only its record has the original's figures.
        before = UnfusedWork(earlier.kernels_before, earlier.bytes_before, earlier.peak_bytes_before)
    elif options.is_reported:
        before = unfused_work(example := _trace(model, shapes))
    # Users write patterns for the graph that they know, so those are matched before it is simplified.
    matches = find_matches(model, options.patterns)
    if (simplifications := simplify(model, note)) or example is None:
        example = _trace(model, shapes)
    regions, refusals = choose_regions(
        model, example, selection, matches, "always" if options.leaves_windows_open else windows
    )
    unmatched = options.patterns.keys() - dict(matches).keys()
    refusals += [Refusal("pattern", name, "it matches no nodes") for name in sorted(unmatched)]
    calls = form_fused_ops(model, regions)
    context = context_of(model, example.trace.context.constants)
    for trace in (x.trace for x in example.nested()):
        trace.move_to(context.inside(trace.context.graph))
    record = Record(
        shapes={name: list(shape) for name, shape in sorted(shapes.items())},
        kernels_before=before.kernels,
        bytes_before=before.moved,
        simplifications=simplifications,
        refusals=[[x.kind, x.node, x.reason] for x in refusals],
        refusal_bytes=[x.nbytes for x in refusals],
        peak_bytes_before=before.peak,
        removed=removed,
    )
    mark(model, precision or DEFAULT_PRECISION, record)
    return Fusion(model, calls, example, options.inline)


def _trace(model: ir.Model, shapes: Shapes) -> ExampleTrace:
    return example_trace(model, default_context(model), shapes)
