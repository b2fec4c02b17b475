"""onnxfuse run"""

from pathlib import Path

import click

from onnxfuse._cli import outputs, terminal
from onnxfuse._cli.parameters import ARCH, PATH, PRECISION, QUIET, TUNING
from onnxfuse._errors import InputError
from onnxfuse._report.wording import counted, shape_text


@click.command(short_help="Run a model on stored inputs, and write its outputs.")
@click.argument("model", type=PATH)
@click.option(
    "--data",
    type=PATH,
    metavar="PATH",
    help="An .npz with the inputs by name, an .npy, or a data set's folder.",
)
@click.option("-o", "--output", type=PATH, metavar="FILE", help="[default: MODEL's name, .outputs.npz]")
@click.option(
    "--device",
    type=click.Choice(["cuda", "emulator", "cpu", "auto"]),
    default="auto",
    help="[default: cuda with a GPU, else cpu]",
)
@click.option("--precision", type=PRECISION, help="[default: the one stored in MODEL, else tf32]")
@ARCH
@TUNING
@QUIET
def run(
    model: Path,
    data: Path | None,
    output: Path | None,
    device: str,
    precision: str | None,
    arch: str | None,
    tuning: Path | None,
) -> None:
    """Run MODEL, fused or plain, once, and write its outputs by name to an .npz file.

    \b
    Example:
      onnxfuse run model.fused.onnx --data in.npz -o out.npz
    """
    from onnxfuse import InferenceSession
    from onnxfuse._tools.inputs import named_outputs, stored_inputs
    from onnxfuse._verify.array_files import npz_bytes

    output = output or outputs.beside(model, ".outputs.npz")
    outputs.check_output(output, outputs.protected([model], [data, tuning]))
    with terminal.progress(f"Running {model}"):
        session = InferenceSession(model, device, precision, arch=arch, tuning=tuning)
        if data is None and (needed := session.get_inputs()):
            raise InputError(f"give the inputs with --data: {', '.join(x.name for x in needed)}")
        feeds, *others = stored_inputs(model, session, data) if data else [{}]
        if others:
            raise InputError(f"{data} holds {len(others) + 1} data sets: name one")
        results = named_outputs(session, session.run(None, feeds))
        outputs.write_output(output, npz_bytes(results))
    terminal.tell(
        f"{model} on {session.device}: {counted(session.stats.launches, 'launch')}",
        *(
            f"  {name}  {x.dtype} {shape_text(x.shape)}" if hasattr(x, "shape") else f"  {name}"
            for name, x in results.items()
        ),
        f"Wrote {output}",
    )
