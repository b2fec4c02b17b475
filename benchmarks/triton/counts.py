"""Count our kernels beside Triton's on the emulator, and estimate whole models against the roofline.

    python scripts/kernel_benchmark.py [--part triton|roofline] [--arch ARCH] [--only SUBSTRING] [--json FILE]

It needs no GPU and times nothing. A pair of figures is ours/Triton's, and a star marks a kernel without a
loop, which is counted whole. The status is 1 if a target is missed. docs/performance.md has the method.
"""

import argparse
import dataclasses
import functools
import json
import multiprocessing
import os
from pathlib import Path

os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")

from benchmarks.gpu import roofline
from benchmarks.triton import tables
from benchmarks.triton.cases import all_cases
from benchmarks.triton.comparison import compare
from onnxfuse._support.files import write_whole
from onnxfuse._support.precision import PRECISIONS

_ARCHITECTURES = ["sm_80", "sm_90a"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--part", choices=["triton", "roofline"], help="default: both")
    parser.add_argument("--arch", choices=_ARCHITECTURES, help="default: both")
    parser.add_argument(
        "--only", action="append", metavar="SUBSTRING", help="compare just the cases whose names hold it"
    )
    parser.add_argument("--precision", choices=PRECISIONS, default="fp16", help="for the roofline")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write all figures")
    arguments = parser.parse_args()
    cases = [x for x in all_cases() if any(part in x.name for part in arguments.only or [""])]
    if not cases:
        parser.error("no case has such a name. The cases: " + ", ".join(x.name for x in all_cases()))

    figures, missed = {}, []
    for arch in (
        [] if arguments.part == "roofline" else [arguments.arch] if arguments.arch else _ARCHITECTURES
    ):
        with multiprocessing.get_context("spawn").Pool() as workers:
            figures[arch] = found = workers.map(functools.partial(compare, arch=arch), cases, chunksize=1)
        print(f"{arch}\n{tables.table(found)}\n", flush=True)
        missed += (f"missed on {arch}: {x}" for x in tables.misses(found))
    if arguments.part == "roofline" or not (arguments.part or arguments.only):
        for title, estimates in roofline.estimates(arguments.precision):
            figures[title] = estimates
            print(f"{title}\n{roofline.table(estimates)}\n", flush=True)
    if arguments.json:
        write_whole(arguments.json, json.dumps(figures, indent=1, default=dataclasses.asdict).encode())
    print(*missed, sep="\n")
    return int(bool(missed))
