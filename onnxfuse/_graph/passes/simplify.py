"""The rewrites that run before fusion. Each takes a model as `load_model` returns it, and keeps it so."""

from collections.abc import Callable

import onnx_ir as ir

from onnxfuse._graph.control_flow import driven_graphs
from onnxfuse._graph.edges import nested_graphs
from onnxfuse._graph.io.check_types import check_types
from onnxfuse._graph.passes.fold_batch_norms import fold_batch_norms
from onnxfuse._graph.passes.fold_constants import fold_constants
from onnxfuse._graph.passes.fold_pads import fold_pads
from onnxfuse._graph.passes.inline_functions import inline_functions
from onnxfuse._graph.passes.join_log_softmax import join_log_softmax
from onnxfuse._graph.passes.lift_constants import lift_constants
from onnxfuse._graph.passes.merge_duplicates import merge_duplicates
from onnxfuse._graph.passes.merge_gathers import merge_gathers
from onnxfuse._graph.passes.remove_dead_code import remove_dead_nodes, remove_unused_initializers
from onnxfuse._graph.passes.remove_dropouts import remove_dropouts
from onnxfuse._graph.passes.remove_identities import remove_identities
from onnxfuse._graph.passes.split_dynamic_quantization import split_dynamic_quantization
from onnxfuse._graph.passes.split_wide_nodes import split_wide_nodes

# Told of each step that changed the model, and of the nodes that it removed.
Observer = Callable[[str, list[str]], None]

_NORMALIZATIONS: list[tuple[str, Callable[[ir.Model], None]]] = [
    ("local functions inlined", inline_functions),
    ("Constant nodes made initializers", lift_constants),
]

_SIMPLIFICATIONS: list[tuple[str, Callable[[ir.Model, ir.Graph], int]]] = [
    ("dead nodes removed", remove_dead_nodes),
    ("Identity removed", remove_identities),
    ("Dropout removed", remove_dropouts),
    ("constants folded", fold_constants),
    ("dynamic quantization split from its range", split_dynamic_quantization),
    ("duplicate nodes merged", merge_duplicates),
    ("second AllGather of a tensor removed", merge_gathers),
    ("spelled-out LogSoftmax joined", join_log_softmax),
    ("BatchNormalization folded into a convolution", fold_batch_norms),
    ("Pad folded into a convolution", fold_pads),
    ("node with very many inputs split", split_wide_nodes),
    ("unused initializers removed", remove_unused_initializers),
]

# A step can enable an earlier one. Real models settle in two rounds; the bound keeps
# the time linear for the others.
_MOST_ROUNDS = 8


def normalize(model: ir.Model, observe: Observer = lambda *_: None) -> None:
    """Leave the model without local functions, and with initializers in the place of Constant nodes.

    Only then can its types be followed, so this is where a model whose types disagree is refused.
    """
    nodes = _nodes(model)
    for name, step in _NORMALIZATIONS:
        step(model)
        if removed := _removed(nodes, nodes := _nodes(model)):
            observe(name, removed)
    check_types(model)


def simplify(model: ir.Model, observe: Observer = lambda *_: None) -> dict[str, int]:
    """Simplify the graphs of a normalized model that a session runs, and count how often each step fired."""
    totals, nodes = {name: 0 for name, _ in _SIMPLIFICATIONS}, _nodes(model)
    graphs = driven_graphs(model)
    for _ in range(_MOST_ROUNDS):
        before = dict(totals)
        for name, step in _SIMPLIFICATIONS:
            # Inner graphs first, so that no step works on a body that it has already removed.
            if fired := sum(step(model, graph) for graph in reversed(graphs)):
                totals[name] += fired
                observe(name, _removed(nodes, nodes := _nodes(model)))
                graphs = driven_graphs(model)
        if totals == before:
            break
    return {name: count for name, count in totals.items() if count}


def _nodes(model: ir.Model) -> list[str]:
    return [node.name or "" for graph in nested_graphs(model.graph) for node in graph]


def _removed(before: list[str], after: list[str]) -> list[str]:
    remaining = set(after)
    return [name for name in before if name not in remaining]
