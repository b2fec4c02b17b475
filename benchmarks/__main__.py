"""python -m benchmarks NAME"""

import click

from benchmarks.built.deployment import built
from benchmarks.cpu.calibrated import auto
from benchmarks.cpu.latency import cpu
from benchmarks.cpu.ranks import ranks
from benchmarks.cpu.tokens import tokens
from benchmarks.cutlass.counts import cutlass
from benchmarks.distributed.overlap import distributed
from benchmarks.gpu.check import gpu
from benchmarks.gpu.roofline import roofline
from benchmarks.gpu.schedules import schedules
from benchmarks.host.decode import decode
from benchmarks.host.overhead import host
from benchmarks.host.scale import scale
from benchmarks.start.first_answer import start
from benchmarks.triton.counts import triton
from onnxfuse._support.background import BACKGROUND

benchmarks = click.Group(
    commands=[
        cpu,
        auto,
        ranks,
        tokens,
        start,
        built,
        gpu,
        schedules,
        roofline,
        triton,
        cutlass,
        distributed,
        host,
        scale,
        decode,
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
    help="The benchmarks of onnxfuse. docs/benchmarks.md has their methods and figures.",
)

if __name__ == "__main__":
    BACKGROUND.stop()  # compiling ahead would disturb the timings
    benchmarks()
