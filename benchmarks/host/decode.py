"""python -m benchmarks decode"""

import sys
from pathlib import Path

import click
import numpy as np

import onnxfuse
from benchmarks import options
from benchmarks.workloads.reference import relative_error
from onnxfuse._bench.inputs import named_outputs
from onnxfuse._graph.onnx_runtime import open_session
from onnxfuse._targets.registry import cuda_available

# Any tokens will do, since both sides are given the same.
_PROMPT = np.array([[504, 23112, 436, 6326, 338, 5738]], np.int64)
_PAST = "past_key_values"


@click.command(short_help="Check a decoder's prefill and decode steps against ONNX Runtime.")
@click.argument("model", type=options.FILE)
@click.option("--steps", default=16, show_default=True)
@click.option(
    "--device", type=click.Choice(["cuda", "emulator", "cpu"]), help="[default: cuda, else emulator]"
)
def decode(model: Path, steps: int, device: str | None) -> None:
    """Run a decoder through a prefill and decode steps, beside ONNX Runtime and fed its tokens.

    MODEL takes input_ids, attention_mask, position_ids and past_key_values.*, and gives logits and present.*.
    Each side keeps its own KV cache. The status is 1 if a logit is off by more than 1e-3 of the largest, or
    if a node falls back.
    """
    ours = onnxfuse.InferenceSession(model, device or ("cuda" if cuda_available() else "emulator"), "fp32")
    theirs = open_session(model, optimize=False)
    empty = {
        x.name: np.zeros((1, x.shape[1], 0, x.shape[3]), np.float32)
        for x in ours.get_inputs()
        if x.name.startswith(_PAST)
    }
    vocabulary = next(x.shape[-1] for x in theirs.get_outputs() if x.name == "logits")
    caches, tokens, length, failed = {ours: empty, theirs: empty}, _PROMPT % vocabulary, 0, False
    print("step  length  launches  kernels so far    error")
    for step in range(steps + 1):
        positions = np.arange(length, length := length + tokens.shape[1])[None]
        feeds = {
            "input_ids": tokens,
            "attention_mask": np.ones((1, length), np.int64),
            "position_ids": positions,
        }
        logits = {}
        for side in (ours, theirs):
            outputs = named_outputs(side, side.run(None, feeds | caches[side]))
            caches[side] = {name: outputs[name.replace(_PAST, "present")] for name in empty}
            logits[side] = outputs["logits"]
        error = relative_error([logits[ours]], [logits[theirs]])
        print(
            f"{step:4}  {length:6}  {ours.stats.launches:8}  {ours.stats.kernels:14}  {error:.1e}", flush=True
        )
        failed |= error >= 1e-3 or ours.stats.fallback_nodes > 0
        tokens = logits[theirs][:, -1:].argmax(-1)
    sys.exit(int(failed))
