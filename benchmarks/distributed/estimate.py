"""What the optimizer's cost model expects of windows on GPUs. Nothing here is measured."""

import re
from collections.abc import Iterator

import onnxfuse
from benchmarks.workloads.tensor_parallel import block, own_rows

GPUS, HIDDEN, INNER = 8, 8192, 32768
_FIGURE = re.compile(r"([0-9,.]+) us")


def estimate_lines() -> Iterator[str]:
    yield f"Estimate for {GPUS} GPUs: a float16 feed-forward block of {HIDDEN} by {INNER}, in us"
    for kind in ("AllReduce", "AllGather, ReduceScatter"):
        for tokens in (128, 512, 2048, 8192):
            shapes = {"x": [own_rows(kind, tokens, GPUS), HIDDEN]}
            report = onnxfuse.optimize(block(kind, GPUS, HIDDEN, INNER, "float16"), shapes=shapes).report
            verdicts = [x["schedule"] for x in report["fused_ops"] if x["kind"] == "windowed"]
            verdicts += [x["reason"] for x in report["refusals"] if x["kind"] == "windowed"]
            figures = [[float(x.replace(",", "")) for x in _FIGURE.findall(text)] for text in verdicts]
            products, transfers = 2 * figures[0][1], sum(x[0] for x in figures)  # the two products are alike
            saved = sum(max(hidden - added, 0) for _, _, hidden, added in figures)
            yield (
                f"{kind}, {tokens} tokens: products {products:,.0f}, transfers {transfers:,.0f}, "
                f"saved {saved:,.0f}, speed-up {(products + transfers) / (products + transfers - saved):.2f}"
            )
