"""The time of a report's steps on given hardware, from their counts."""

from onnxfuse._report.schema import FusedOp
from onnxfuse._target_api.roofline import Roofline


def estimated_nanoseconds(op: FusedOp, roofline: Roofline) -> float:
    arithmetic, instructions = op.get("arithmetic", "float"), op.get("instructions", 0)
    return roofline.nanoseconds(len(op["kernels"]), op["bytes"], op["flops"], arithmetic, instructions)
