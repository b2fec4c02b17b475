"""onnxfuse build"""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from onnxfuse._cli import outputs, terminal
from onnxfuse._cli.parameters import PATH, QUIET, STORED_PRECISION, shape_option
from onnxfuse._cli.rank_files import load_unsplit
from onnxfuse._report.render.wording import counted, quantity, shapes_text
from onnxfuse._support.errors import InputError, OnnxfuseError
from onnxfuse._support.platforms import MACHINES

if TYPE_CHECKING:
    from onnxfuse._build.build import Built

_MOST_SECONDS_FOR_A_RUN = 15
_MOST_LISTED, _SECONDS_TIMED = 5, 2


@click.command(short_help="Compile a model into a library for stock ONNX Runtime.")
@click.argument("model", type=PATH)
@click.option("-o", "--output", type=PATH, metavar="DIR", required=True, help="The folder to write into.")
@click.option("--device", type=click.Choice(["cpu", "cuda"]), default="cpu", show_default=True)
@click.option(
    "--target",
    type=click.Choice(list(MACHINES)),
    help="The processor. x86-64 holds both v3 (AVX2) and v4 (AVX-512). [default: this machine's kind]",
)
@click.option(
    "--arch",
    "archs",
    multiple=True,
    metavar="ARCH",
    help="A GPU architecture, such as sm_80. Repeat for more. "
    "[default: this machine's GPU, else sm_80, sm_86 and sm_90]",
)
@click.option(
    "--name", default="model", show_default=True, help="Of the files, and of the C API's functions."
)
@shape_option("An input's usual shape. Repeat for more inputs. [default: those that MODEL was optimized for]")
@STORED_PRECISION
@click.option(
    "--time/--no-time",
    "is_timed",
    default=True,
    help="Time the result beside MODEL in ONNX Runtime. [default: do]",
)
@QUIET
def build(
    model: Path,
    output: Path,
    device: str,
    target: str | None,
    archs: tuple[str, ...],
    name: str,
    shapes: dict[str, tuple[int, ...]],
    precision: str | None,
    is_timed: bool,
) -> None:
    """Write DIR/model.onnx, its packed weights and DIR/libmodel.so.

    Stock ONNX Runtime loads the library with register_custom_ops_library, and then runs DIR/model.onnx on
    onnxfuse's kernels, with no Python and no compiler. MODEL is a fused model or a plain one.

    \b
    Example:
      onnxfuse build model.fused.onnx -o deploy && onnxfuse verify deploy --against model.onnx
    """
    from onnxfuse._build import build as building

    options = building.Options(
        device=device, name=name, platform=target, archs=archs, precision=precision, shapes=shapes
    )
    with terminal.progress(f"Building {model}") as on_step:
        loaded, protected = load_unsplit(model, "build"), list(outputs.protected([model]))
        with _folder(output):
            for file in building.files_of(output, name):
                outputs.check_output(file, protected)
            built = building.build(loaded, output, options, protected, on_step)
    if built.frozen_inputs:
        terminal.complain(
            "warning",
            f"{counted(len(built.frozen_inputs), 'input')} with a default can no longer be fed, "
            f"since kernels are built for that value: {_listed(list(map(repr, built.frozen_inputs)))}",
        )
    terminal.tell(*_summary(built))
    if is_timed:
        _say_speed(built.files[0], model, shapes)


def _say_speed(built: Path, original: Path, shapes: dict[str, tuple[int, ...]]) -> None:
    from onnxfuse._bench.bench import Options, benchmark_built
    from onnxfuse._bench.inputs import feeds_to_time
    from onnxfuse._verify.built.files import load_built
    from onnxfuse._verify.built.session import BuiltSession

    try:
        with terminal.progress(f"Timing {built}"):
            session = BuiltSession(load_built(built, None, None))
            try:
                with session.limited_to(_MOST_SECONDS_FOR_A_RUN):
                    (feeds,) = feeds_to_time(original, session, shapes, None)
            except InputError as error:
                raise InputError(
                    "it does not take made-up inputs: give real ones to onnxfuse bench"
                ) from error
            result = benchmark_built(session, original, feeds, Options(_SECONDS_TIMED, None))
    # The files are whole, and may be for another machine.
    except OnnxfuseError as error:
        terminal.complain("warning", f"its speed is unknown, since it could not be timed here: {error}")
        return
    if difference := result.latencies[1].disagreement:
        terminal.tell(
            f"On made-up inputs its outputs differ, as quantization or random ops can make them. "
            f"onnxfuse verify can judge that: {difference}"
        )
    ratio = result.latencies[1].over_ours.median
    words = f"{ratio:.2f} times as fast as {original} in ONNX Runtime, at {shapes_text(result.shapes)}"
    if ratio < 1:
        terminal.complain("warning", f"it is slower here: {words}")
    else:
        terminal.tell(f"Here it is {words}.")


@contextlib.contextmanager
def _folder(path: Path) -> Iterator[None]:
    """Makes it if it is missing, and then takes it away again if the build fails."""
    with outputs.writing(path):
        if (existed := path.exists()) and not path.is_dir():
            raise InputError(f"cannot write into {path}: it is not a folder")
        path.mkdir(parents=True, exist_ok=True)
        try:
            yield
        except BaseException:
            if not existed:
                with contextlib.suppress(OSError):
                    path.rmdir()
            raise


def _summary(built: "Built") -> Iterator[str]:
    kernels, partitions = counted(built.kernels, "kernel"), counted(len(built.partitions), "partition")
    yield f"Built {kernels} in {partitions}, for {', '.join(built.targets)}."
    if built.fallbacks:
        kinds = sorted({x.op_type for x in built.fallbacks})
        yield f"ONNX Runtime runs {counted(len(built.fallbacks), 'node')} without a kernel: {_listed(kinds)}."
    if kept := sum(x.keeps_nodes for x in built.partitions):
        yield f"Sizes that no kernel covers run on the original nodes, in {counted(kept, 'partition')}."
    if not built.has_c_api:
        yield "There is no C API, since the model needs ONNX Runtime."
    yield from (f"Wrote {x} ({quantity(x.stat().st_size, 'B')})" for x in built.files)


def _listed(names: list[str]) -> str:
    return ", ".join(names[:_MOST_LISTED] + ["..."] * (len(names) > _MOST_LISTED))
