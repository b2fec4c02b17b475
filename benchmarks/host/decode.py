"""Run a decoder through a prefill and decode steps, beside ONNX Runtime and fed its tokens.

    python scripts/decode_check.py ZOO_DIR/smollm2/model.onnx [--steps 16] [--device cuda|emulator]

The model takes input_ids, attention_mask, position_ids and past_key_values.*, and gives the logits and then
the new cache. Each side keeps its own cache. The status is 1 if some logit is off by more than 1e-3 of the
largest, or if a node falls back.
"""

import argparse
from pathlib import Path

import numpy as np

import onnxfuse
from onnxfuse._graph.onnx_runtime import open_session
from onnxfuse._targets import cuda_available

# Any tokens will do, since both sides are given the same.
PROMPT = [504, 23112, 436, 6326, 338, 5738]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--device", choices=["cuda", "emulator"], help="default: cuda, else emulator")
    arguments = parser.parse_args()
    device = arguments.device or ("cuda" if cuda_available() else "emulator")
    ours, theirs = (
        onnxfuse.InferenceSession(arguments.model, device, "fp32"),
        open_session(arguments.model, optimize=False),
    )
    slots = [x for x in ours.get_inputs() if x.name.startswith("past_key_values")]
    caches = {
        side: [np.zeros((1, x.shape[1], 0, x.shape[3]), np.float32) for x in slots] for side in (ours, theirs)
    }
    tokens, length, failed = np.array([PROMPT], np.int64), 0, False
    print("step  length  launches  kernels so far    error")
    for step in range(arguments.steps + 1):
        places = np.arange(length, length + tokens.shape[1])[None]
        length += tokens.shape[1]
        feeds = {
            "input_ids": tokens,
            "attention_mask": np.ones((1, length), np.int64),
            "position_ids": places,
        }
        logits = {}
        for side, cache in caches.items():
            logits[side], *cache[:] = side.run(
                None, feeds | {x.name: y for x, y in zip(slots, cache, strict=True)}
            )
        error = np.abs(logits[ours] - logits[theirs]).max() / np.abs(logits[theirs]).max()
        print(
            f"{step:4}  {length:6}  {ours.stats.launches:8}  {ours.stats.kernels:14}  {error:.1e}", flush=True
        )
        failed |= not error < 1e-3 or ours.stats.fallback_nodes > 0
        tokens = logits[theirs][:, -1:].argmax(-1)
    return int(failed)
