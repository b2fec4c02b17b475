"""onnxfuse run"""

import contextlib
from pathlib import Path
from typing import Any

import click

from onnxfuse._cli import outputs, terminal
from onnxfuse._cli.folders import built_model_at
from onnxfuse._cli.parameters import (
    ARCH,
    PATH,
    QUIET,
    RANK_TIMEOUT,
    SESSION_DEVICE,
    STORED_PRECISION,
    TUNING,
)
from onnxfuse._cli.rank_files import joined_world
from onnxfuse._report.render.wording import counted, shape_text
from onnxfuse._support.errors import InputError
from onnxfuse._support.files import RANK_FIELD, for_rank, is_rank_pattern


@click.command(short_help="Run a model on stored inputs, and write its outputs.")
@click.argument("model", type=PATH)
@click.option(
    "--data",
    type=PATH,
    metavar="PATH",
    help="An .npz with the inputs by name, an .npy, or a data set's folder.",
)
@click.option("-o", "--output", type=PATH, metavar="FILE", help="[default: MODEL's name, .outputs.npz]")
@SESSION_DEVICE
@STORED_PRECISION
@ARCH
@TUNING
@RANK_TIMEOUT
@QUIET
def run(
    model: Path,
    data: Path | None,
    output: Path | None,
    device: str,
    precision: str | None,
    arch: str | None,
    tuning: Path | None,
    rank_timeout: float | None,
) -> None:
    """Run MODEL, plain, fused or built, once, and write its outputs by name to an .npz file.

    Under mpiexec, {rank} in a file's name stands for each rank's number. Without it in the output's name,
    rank 0 alone writes.

    \b
    Example:
      onnxfuse run model.fused.onnx --data in.npz -o out.npz
      mpiexec -n 2 onnxfuse run 'model.rank{rank}.onnx' --data in.npz -o out.npz
    """
    from onnxfuse import InferenceSession
    from onnxfuse._distributed.world import DEFAULT_TIMEOUT
    from onnxfuse._verify.data.array_files import npz_bytes

    built = built_model_at(model)
    output = output or outputs.beside(built or model, ".outputs.npz")
    if built:
        _run_built(built, data, output, device=device, precision=precision, arch=arch, tuning=tuning)
        return
    with contextlib.ExitStack() as stack:
        if is_rank_pattern(model):
            stack.enter_context(joined_world(rank_timeout).together("the end of the command"))
        else:
            outputs.check_output(output, outputs.protected([model], [data, tuning]))
            stack.enter_context(terminal.progress(f"Running {model}"))
        session = InferenceSession(
            model, device, precision, arch=arch, tuning=tuning, rank_timeout=rank_timeout or DEFAULT_TIMEOUT
        )
        writes = True
        if joined := session._world:
            stack.enter_context(joined.together("its outputs written"))
            own = joined.ranks.own
            writes, output = not own or RANK_FIELD in str(output), for_rank(output, own)
            if writes:
                outputs.check_output(output, outputs.protected([model], [data, tuning]))
            data, model = data and for_rank(data, own), for_rank(model, own)
        results = _results(model, session, data)
        if writes:
            outputs.write_output(output, npz_bytes(results))
    if writes:
        _tell(f"{model} on {session.device}: {counted(session.stats.launches, 'launch')}", results, output)


def _run_built(model: Path, data: Path | None, output: Path, **options: Any) -> None:
    from onnxfuse._verify.built.files import load_built
    from onnxfuse._verify.built.session import BuiltSession
    from onnxfuse._verify.data.array_files import npz_bytes

    outputs.check_output(output, outputs.protected([model], [data]))
    with terminal.progress(f"Running {model}"):
        built = load_built(model, **options)
        results = _results(model, BuiltSession(built), data)
        outputs.write_output(output, npz_bytes(results))
    _tell(f"{model} on {built.device}, in ONNX Runtime with {built.library}", results, output)


def _tell(title: str, results: dict[str, Any], output: Path) -> None:
    terminal.tell(
        title,
        *(
            f"  {name}  {x.dtype} {shape_text(x.shape)}" if hasattr(x, "shape") else f"  {name}"
            for name, x in results.items()
        ),
        f"Wrote {output}",
    )


def _results(model: Path, session: Any, data: Path | None) -> dict[str, Any]:
    from onnxfuse._bench.inputs import named_outputs, stored_inputs

    if data is None and (needed := session.get_inputs()):
        raise InputError(f"give the inputs with --data: {', '.join(x.name for x in needed)}")
    feeds, *others = stored_inputs(model, session, data) if data else [{}]
    if others:
        raise InputError(f"{data} holds {len(others) + 1} data sets: name one")
    return named_outputs(session, session.run(None, feeds))
