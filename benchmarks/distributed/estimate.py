"""What the optimizer's cost model expects of the overlap on GPUs. Nothing here is measured."""

import re
from collections.abc import Iterator

import onnxfuse
from benchmarks.workloads.tensor_parallel import FeedForwardShard
from onnxfuse._ops.registry import Ranks

GPUS, HIDDEN, INNER = 8, 8192, 32768
_FIGURE = re.compile(r"([0-9,.]+) us")


def estimate_lines() -> Iterator[str]:
    yield f"Estimate for {GPUS} GPUs: a float16 feed-forward block of {HIDDEN} by {INNER}, in us"
    for kind in ("AllReduce", "AllGather, ReduceScatter"):
        for tokens in (128, 512, 2048, 8192):
            block = FeedForwardShard(kind, Ranks(0, GPUS), tokens, HIDDEN, INNER)
            report = onnxfuse.optimize(
                block.without_weights("float16"), shapes={"x": block.input_shape}
            ).report
            verdicts = [x["schedule"] for x in report["fused_ops"] if x["kind"] == "windowed"]
            verdicts += [x["reason"] for x in report["refusals"] if x["kind"] == "windowed"]
            figures = [[float(x.replace(",", "")) for x in _FIGURE.findall(text)] for text in verdicts]
            gemms, transfers = 2 * figures[0][1], sum(x[0] for x in figures)  # the two GEMMs are alike
            saved = sum(max(hidden - added, 0) for _, _, hidden, added in figures)
            yield (
                f"{kind}, {tokens} tokens: GEMMs {gemms:,.0f}, transfers {transfers:,.0f}, "
                f"saved {saved:,.0f}, speed-up {(gemms + transfers) / (gemms + transfers - saved):.2f}"
            )
