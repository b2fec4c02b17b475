"""A model's report at the shapes of a benchmark, with that benchmark's times."""

from collections import Counter
from pathlib import Path

from onnxfuse._bench.bench import Benchmark
from onnxfuse._optimize.describe import describe_as_run
from onnxfuse._optimize.platform import Platform
from onnxfuse._report.schema import Measurement, Report
from onnxfuse._runtime.session import InferenceSession


def measured_report(model: Path, session: InferenceSession, result: Benchmark) -> Report:
    platform = Platform(session.device, session._engine.interpreter.device.target)
    report = describe_as_run(model, platform, session.precision, result.shapes).report
    times, other = Counter[str](), 0
    for kernel in result.kernels:
        nanoseconds = round(1000 * kernel.microseconds)
        other += nanoseconds * (kernel.launches - len(kernel.fused_ops))
        for name in kernel.fused_ops:
            times[name] += nanoseconds
    for op in report["fused_ops"]:
        op["measured_nanoseconds"] = (own := times.pop(op["id"], 0))
        if own and op.get("runs") == 0:  # the data took another branch than the shapes alone suggest
            del op["runs"]
    nodes = {x["node"]: x for x in report["fallbacks"]}
    for subgraph in result.fallbacks:
        sizes = {name: nodes[name].get("bytes", 0) + 1 for name in subgraph.nodes if name in nodes}
        for name, size in sizes.items():
            nodes[name]["measured_nanoseconds"] = round(
                1000 * subgraph.microseconds * size / sum(sizes.values())
            )
    # With a median, the machine's noise would count as the host's time.
    whole = round(1000 * (result.fastest_microseconds or 0))
    report["measurement"] = Measurement(nanoseconds=whole, other_nanoseconds=other + times.total())
    return report
