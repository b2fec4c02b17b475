"""onnxfuse shard"""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from onnxfuse._cli import outputs, terminal
from onnxfuse._cli.folders import require_file
from onnxfuse._cli.parameters import PATH, QUIET
from onnxfuse._cli.rank_files import require_rank_field
from onnxfuse._cli.status import Status
from onnxfuse._report.render.wording import counted, quantity
from onnxfuse._support.errors import InputError
from onnxfuse._support.files import RANK_FIELD

if TYPE_CHECKING:
    import onnx_ir as ir


@click.command(short_help="Split a transformer into one file for each rank.")
@click.argument("model", type=PATH)
@click.option(
    "--ranks", type=click.IntRange(2, 1024), required=True, metavar="N", help="How many ranks will run it."
)
@click.option(
    "-o",
    "--output",
    type=PATH,
    metavar="OUT",
    help="The ranks' files, with {rank} for each one's number. [default: MODEL's name, .rank{rank}.onnx]",
)
@click.option(
    "--sequence",
    is_flag=True,
    help="Also split the norms along the sequence, with a ReduceScatter and an AllGather for each AllReduce.",
)
@QUIET
def shard(model: Path, ranks: int, output: Path | None, sequence: bool) -> Status:
    """Split MODEL for tensor parallelism, and write every rank's file or none.

    The QKV and up projections become column-parallel, and the output and down projections row-parallel.
    Every file has the inputs and outputs of the whole model. Needs no GPU, no compiler and no MPI.

    \b
    Example:
      onnxfuse shard model.onnx --ranks 2
      onnxfuse optimize 'model.rank{rank}.onnx'
    """
    from onnxfuse._graph.io.load import external_files, load_model
    from onnxfuse._graph.io.save import save_models
    from onnxfuse._graph.ranks import SET_KEY
    from onnxfuse._sharding.sharder import Sharder

    require_file(model)
    pattern = output or outputs.beside(model, f".rank{RANK_FIELD}.onnx")
    require_rank_field(pattern, "--output")
    destinations = [Path(str(pattern).replace(RANK_FIELD, str(rank))) for rank in range(ranks)]
    with terminal.progress(f"Splitting {model}") as on_step:
        original, protected = load_model(model), list(outputs.protected([model]))
        for destination in destinations:
            outputs.check_output(destination, protected)
        sources, whole = [model, *sorted(external_files(original))], _weights(original)
        try:
            sharder = Sharder(original, ranks, sequence)
        except InputError as error:
            raise InputError(f"cannot split {model}: {error}") from error
        set_name, written = _set_name(sources, ranks, sequence), []

        def rank_models() -> Iterator[tuple["ir.Model", Path]]:
            for rank, destination in enumerate(destinations):
                on_step(f"rank {rank}")
                own = sharder.model_of(rank)
                own.metadata_props[SET_KEY] = set_name
                written.append(f"Wrote {destination}, with {_weights(own)} of the {whole} of weights")
                yield own, destination

        save_models(rank_models(), protected=protected)
    attentions = sum(x.heads > 0 for x in sharder.blocks)
    others = counted(len(sharder.blocks) - attentions, "feed-forward block")
    terminal.tell(f"{model}: split {counted(attentions, 'attention')} and {others}", *written)
    return Status.FINE


def _weights(model: "ir.Model") -> str:
    from onnxfuse._graph.tensors import all_tensors, size_of

    return quantity(sum(map(size_of, all_tensors(model))), "B")


def _set_name(sources: list[Path], *options: object) -> str:
    """Differs for other weights, so that a run refuses a file left over from another model."""
    digest = hashlib.sha256(repr(options).encode())
    for source in sources:
        with source.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]
