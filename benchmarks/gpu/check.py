"""python -m benchmarks gpu"""

import functools
import importlib.util
import sys
import time
from pathlib import Path

import click

from benchmarks import options
from benchmarks.gpu.cases import all_cases
from benchmarks.gpu.correctness import check
from benchmarks.gpu.isolation import check_each
from benchmarks.gpu.results import Result, table
from benchmarks.workloads.case import Case


@click.command(short_help="Check every kernel family on a GPU, and time it beside PyTorch.")
@click.option("--device", type=click.Choice(["cuda", "emulator"]), default="cuda", show_default=True)
@click.option("--arch", help="sm_90a for Hopper's own kernels, or the architecture to emulate.")
@options.ONLY
@options.JSON
def gpu(device: str, arch: str | None, only: tuple[str, ...], json_file: Path | None) -> None:
    """Check every kernel family on a GPU, and time it beside PyTorch.

    It builds its own models and needs no network. A case passes if it matches a full-precision reference,
    leaves no node to ONNX Runtime, and gives the same bits when launched directly and when replayed. Both
    sides are timed as one replay of a CUDA graph. PyTorch runs a "plain" GEMM in cuBLAS, a "plain"
    convolution in cuDNN and attention in its own fused kernels. Whole models are also timed under
    torch.compile.

    On the emulator the same cases run at small sizes, without PyTorch and without timings.
    """
    on_gpu = device == "cuda"
    cases = options.selected(all_cases(small=not on_gpu), only)
    if on_gpu and importlib.util.find_spec("torch") is None:
        raise click.UsageError("Timing on a GPU needs PyTorch.")

    start = time.monotonic()
    hardware = device
    results: dict[Case, list[Result]] = {case: [] for case in cases}

    def record(step: str, case: Case) -> None:
        verdict = "FAIL" if any(result.problems for result in results[case]) else "ok"
        print(
            f"{time.monotonic() - start:5.0f} s  {step} {case.name}: {verdict}", file=sys.stderr, flush=True
        )
        # After every step, so that a run cut short still leaves its figures.
        rows = [result for found in results.values() for result in found]
        options.write_json(json_file, {"hardware": hardware, "results": rows})

    for case, found in check_each(cases, functools.partial(check, device=device, arch=arch)):
        results[case] = found
        record("checked", case)
    right = [case for case in cases if not any(result.problems for result in results[case])]
    if on_gpu and right:
        import torch

        from benchmarks.gpu.timing import add_timings

        hardware = f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}"
        for case in right:
            add_timings(case, results[case], arch)
            record("timed", case)

    everything = [result for found in results.values() for result in found]
    print(f"\n{hardware}, {time.monotonic() - start:.0f} s\n{table(everything, timed=on_gpu)}")
    sys.exit(int(any(result.problems for result in everything)))
