"""Check every kernel family on a GPU, and time it beside PyTorch.

    python scripts/gpu_check.py [--device cuda|emulator] [--arch ARCH] [--only SUBSTRING] [--json FILE]

It builds its own models, needs no network, and runs from a checkout that is not installed.
A case passes if it matches a full-precision reference, leaves no node to ONNX Runtime, and
gives the same bits when launched directly and when replayed. Times are one replay of a CUDA
graph on both sides, so inputs that fit in the L2 cache stay there for both. PyTorch runs a
"plain" product in cuBLAS, a "plain" convolution in cuDNN and attention in its own fused kernels.
Whole models are also timed under torch.compile.

On the emulator the same cases run at small sizes, without PyTorch and without timings.
"""

import argparse
import dataclasses
import functools
import importlib.util
import json
import sys
import time
from pathlib import Path

from benchmarks.gpu.cases import Case, all_cases
from benchmarks.gpu.correctness import check
from benchmarks.gpu.isolation import check_each
from benchmarks.gpu.results import Result, table
from onnxfuse._support.files import write_whole


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cuda", "emulator"], default="cuda")
    parser.add_argument("--arch", help="sm_90a for Hopper's own kernels, or the architecture to emulate")
    parser.add_argument(
        "--only",
        action="append",
        metavar="SUBSTRING",
        help="run the cases whose names hold it; may be repeated",
    )
    parser.add_argument(
        "--json", type=Path, metavar="FILE", help="write all figures, with each launch's time"
    )
    arguments = parser.parse_args()
    on_gpu = arguments.device == "cuda"
    cases = [
        case for case in all_cases(not on_gpu) if any(part in case.name for part in arguments.only or [""])
    ]
    if not cases:
        parser.error(
            "no case has such a name. The cases: " + ", ".join(case.name for case in all_cases(True))
        )
    if on_gpu and importlib.util.find_spec("torch") is None:
        parser.error("timing on a GPU needs PyTorch")
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"there is no folder {arguments.json.parent}")

    start = time.monotonic()
    hardware = arguments.device
    results: dict[Case, list[Result]] = {case: [] for case in cases}

    def record(step: str, case: Case) -> None:
        verdict = "FAIL" if any(result.problems for result in results[case]) else "ok"
        print(
            f"{time.monotonic() - start:5.0f} s  {step} {case.name}: {verdict}", file=sys.stderr, flush=True
        )
        # After every step, so that a run cut short still leaves its figures.
        if arguments.json:
            rows = [dataclasses.asdict(result) for found in results.values() for result in found]
            write_whole(
                arguments.json, json.dumps({"hardware": hardware, "results": rows}, indent=1).encode()
            )

    for case, found in check_each(
        cases, functools.partial(check, device=arguments.device, arch=arguments.arch)
    ):
        results[case] = found
        record("checked", case)
    right = [case for case in cases if not any(result.problems for result in results[case])]
    if on_gpu and right:
        import torch

        from benchmarks.gpu.timing import add_timings

        hardware = f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}"
        for case in right:
            add_timings(case, results[case], arguments.arch)
            record("timed", case)

    everything = [result for found in results.values() for result in found]
    print(f"\n{hardware}, {time.monotonic() - start:.0f} s\n{table(everything, timed=on_gpu)}")
    return int(any(result.problems for result in everything))
