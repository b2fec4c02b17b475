"""Split a transformer into one file for each rank of a tensor-parallel run.

    python scripts/shard.py model.onnx --ranks 2 -o 'model.rank{rank}.onnx' [--sequence]

QKV and up products are split by columns, output and down products by rows. Every file has the inputs and
outputs of the whole model. The status is 2 if the model cannot be split.
"""

import argparse
import hashlib
import os
import sys
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnx_ir as ir
from sharding.blocks import find_blocks, require_divisible
from sharding.rank_model import rank_model
from sharding.respell import respell

from onnxfuse._cli import outputs, terminal
from onnxfuse._cli.rank_files import require_rank_field
from onnxfuse._cli.status import report_failure
from onnxfuse._fusion.format.file_format import is_fused
from onnxfuse._graph.io.load import external_files, load_model
from onnxfuse._graph.io.save import save_model
from onnxfuse._graph.names import make_names_unique
from onnxfuse._graph.passes.simplify import normalize, simplify
from onnxfuse._graph.ranks import COUNT_KEY, MOST_RANKS, RANK_KEY, SET_KEY, collectives_in
from onnxfuse._graph.tensors import all_tensors, size_of
from onnxfuse._graph.tracing.example_shapes import assumed_trace, default_context
from onnxfuse._graph.tracing.trace import Trace
from onnxfuse._ops.registry import Ranks
from onnxfuse._report.render.wording import counted
from onnxfuse._support.errors import InputError
from onnxfuse._support.files import for_rank

_OLDEST_OPSET = 11  # whose Pad and Slice take their sizes as inputs


class Sharding:
    """Simplifies `model` in place, and finds how to split it."""

    def __init__(self, model: ir.Model, ranks: int, splits_sequence: bool = False) -> None:
        if not 2 <= ranks <= MOST_RANKS:
            raise InputError(f"--ranks must be from 2 to {MOST_RANKS:,}")
        if is_fused(model) or collectives_in(model):
            raise InputError(f"it is already {'fused' if is_fused(model) else 'split'}: name the original")
        if model.opset_imports.get("", 0) < _OLDEST_OPSET:
            raise InputError(f"it needs opset {_OLDEST_OPSET} or later")
        self._model, self._ranks, self._splits_sequence = model, ranks, splits_sequence
        # A weight that a caller could replace would have to stay whole.
        for value in [x for x in model.graph.inputs if x.is_initializer()]:
            model.graph.inputs.remove(value)
        normalize(model)
        simplify(model)
        respell(self._traced())
        model.graph.sort()
        self._trace = self._traced()
        self.blocks = find_blocks(self._trace)
        require_divisible(self.blocks, ranks)

    def model_of(self, own: int) -> ir.Model:
        ranks = Ranks(own, self._ranks)
        model = rank_model(self._model, self._trace, self.blocks, ranks, self._splits_sequence)
        model.metadata_props.update({RANK_KEY: str(own), COUNT_KEY: str(self._ranks)})
        make_names_unique(model.graph)
        simplify(model)
        return model

    def _traced(self) -> Trace:
        return assumed_trace(self._model, default_context(self._model), {}).trace


def shard(path: Path, ranks: int, pattern: Path, splits_sequence: bool) -> None:
    require_rank_field(pattern, "--output")
    model = load_model(path)
    sources, whole = [path, *sorted(external_files(model))], _megabytes(model)
    sharding = Sharding(model, ranks, splits_sequence)
    destinations = [for_rank(pattern, rank) for rank in range(ranks)]
    for destination in destinations:
        outputs.check_output(destination, sources)
    name = _set_name(sources, ranks, splits_sequence)
    attentions = sum(x.heads > 0 for x in sharding.blocks)
    others = len(sharding.blocks) - attentions
    terminal.show(
        f"{path}: split {counted(attentions, 'attention')} and {counted(others, 'feed-forward block')}"
    )
    for rank, destination in enumerate(destinations):
        own = sharding.model_of(rank)
        own.metadata_props[SET_KEY] = name
        save_model(own, destination, protected=sources)
        terminal.show(f"Wrote {destination}, with {_megabytes(own):,.1f} of {whole:,.1f} MB of weights")


def _megabytes(model: ir.Model) -> float:
    return sum(map(size_of, all_tensors(model))) / 1e6


def _set_name(sources: list[Path], *options: object) -> str:
    """Differs for other weights, so that a run refuses a file left over from another model."""
    digest = hashlib.sha256(repr(options).encode())
    for source in sources:
        with source.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("--ranks", type=int, required=True, metavar="N")
    parser.add_argument("-o", "--output", type=Path, help="default: MODEL's name, .rank{rank}.onnx")
    parser.add_argument(
        "--sequence",
        action="store_true",
        help="keep the norms split along the sequence, with ReduceScatter and AllGather for each AllReduce",
    )
    options = parser.parse_args(arguments)
    with terminal.prepared():
        try:
            pattern = options.output or outputs.beside(options.model, ".rank{rank}.onnx")
            shard(options.model, options.ranks, pattern, options.sequence)
        except Exception as error:
            return int(report_failure(error, about=options.model))
    return 0


if __name__ == "__main__":
    sys.exit(main())
