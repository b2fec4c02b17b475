"""The time of a report's steps on given hardware, from their counts."""

from onnxfuse._report.schema import Assumptions, Fallback, FusedOp
from onnxfuse._target_api.roofline import Roofline

_FALLBACK_CALL = 20_000  # nanoseconds, to leave the plan for ONNX Runtime and come back
_FALLBACK_NODE = 1000


def roofline_for(assumed: Assumptions, gpu: str | None = None) -> Roofline:
    """Of the GPU of that name, or else of the report's own hardware or the nearest that is known."""
    # Only now, since --help must not load NumPy.
    from onnxfuse._target_api.target import Machine
    from onnxfuse._targets import registry

    if gpu is not None:
        return registry.target_roofline(registry.target_of_gpu(gpu))
    if hardware := assumed.get("hardware"):
        machine = Machine(assumed["arch"], hardware["name"], max(hardware["cores"], 1), hardware["memory"])
        if target := registry.recorded_target(assumed.get("device", "cuda"), machine):
            return registry.target_roofline(target)
    alike = (x for x in registry.gpu_rooflines() if x.arch == assumed["arch"].removesuffix("a"))
    return next(alike, registry.target_roofline(registry.gpu_target()))


def estimated_nanoseconds(op: FusedOp, roofline: Roofline) -> float:
    arithmetic, instructions = op.get("arithmetic", "float"), op.get("instructions", 0)
    return roofline.nanoseconds(len(op["kernels"]), op["bytes"], op["flops"], arithmetic, instructions)


def fallback_nanoseconds(node: Fallback, roofline: Roofline) -> float:
    """Its arithmetic is not known."""
    return (_FALLBACK_NODE if node.get("shares_call") else _FALLBACK_CALL) + node.get(
        "bytes", 0
    ) / roofline.bytes


def round_trip_nanoseconds(launches: int, moved: int, roofline: Roofline) -> float:
    return launches * roofline.launch + moved / roofline.bytes
