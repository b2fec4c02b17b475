"""onnxfuse shard"""

import hashlib
from pathlib import Path
from typing import TYPE_CHECKING

import click

from onnxfuse._cli import outputs, terminal
from onnxfuse._cli.parameters import PATH
from onnxfuse._cli.rank_files import require_rank_field
from onnxfuse._report.render.wording import counted
from onnxfuse._support.files import for_rank

if TYPE_CHECKING:
    import onnx_ir as ir


@click.command(short_help="Split a transformer into one file for each rank.")
@click.argument("path", metavar="MODEL", type=PATH)
@click.option("--ranks", type=int, required=True, metavar="N")
@click.option("-o", "--output", type=PATH, metavar="OUT", help="[default: MODEL's name, .rank{rank}.onnx]")
@click.option("--sequence", is_flag=True, help="Keep the norms split along the sequence.")
def shard(path: Path, ranks: int, output: Path | None, sequence: bool) -> None:
    """Split a transformer into one file for each rank of a tensor-parallel run."""
    from onnxfuse._graph.io.load import external_files, load_model
    from onnxfuse._graph.io.save import save_model
    from onnxfuse._graph.ranks import SET_KEY
    from onnxfuse._sharding.sharding import Sharding

    pattern = output or outputs.beside(path, ".rank{rank}.onnx")
    require_rank_field(pattern, "--output")
    model = load_model(path)
    sources, whole = [path, *sorted(external_files(model))], _megabytes(model)
    sharding = Sharding(model, ranks, sequence)
    destinations = [for_rank(pattern, rank) for rank in range(ranks)]
    for destination in destinations:
        outputs.check_output(destination, sources)
    name = _set_name(sources, ranks, sequence)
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


def _megabytes(model: "ir.Model") -> float:
    from onnxfuse._graph.tensors import all_tensors, size_of

    return sum(map(size_of, all_tensors(model))) / 1e6


def _set_name(sources: list[Path], *options: object) -> str:
    """Differs for other weights, so that a run refuses a file left over from another model."""
    digest = hashlib.sha256(repr(options).encode())
    for source in sources:
        with source.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]
