"""python -m benchmarks triton"""

import functools
import multiprocessing
import os
import sys
from pathlib import Path

import click

from benchmarks import options
from benchmarks.triton.cases import all_cases

_ARCHITECTURES = ("sm_80", "sm_90a")


@click.command(short_help="Count our kernels' instructions and traffic beside Triton's.")
@click.option(
    "--arch",
    "architectures",
    multiple=True,
    type=click.Choice(_ARCHITECTURES),
    default=_ARCHITECTURES,
    help="[default: both]",
)
@options.ONLY
@options.JSON
def triton(architectures: tuple[str, ...], only: tuple[str, ...], json_file: Path | None) -> None:
    """Count our kernels' instructions and memory traffic beside Triton's, on the emulator.

    It needs Triton but no GPU, and times nothing. A pair of figures is ours/Triton's, and a star marks a
    kernel without a loop, which is counted whole. The status is 1 if a target is missed.
    docs/performance.md has the method.
    """
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
    # These import Triton, which no other benchmark needs.
    from benchmarks.triton import tables
    from benchmarks.triton.comparison import compare

    cases, figures, missed = options.selected(all_cases(), only), {}, []
    for arch in architectures:
        with multiprocessing.get_context("spawn").Pool() as workers:
            figures[arch] = found = workers.map(functools.partial(compare, arch=arch), cases, chunksize=1)
        print(f"{arch}\n{tables.table(found)}\n", flush=True)
        missed += (f"missed on {arch}: {x}" for x in tables.misses(found))
    options.write_json(json_file, figures)
    print(*missed, sep="\n")
    sys.exit(int(bool(missed)))
