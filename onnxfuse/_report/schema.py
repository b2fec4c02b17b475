"""The fusion report as plain data: exactly what its JSON file holds. The texts go into its JSON Schema.

What is not required was added later, so a saved report may lack it.
"""

from typing import Annotated, NotRequired, TypedDict

FORMAT_VERSION = 1


class Summary(TypedDict):
    kernels_before: Annotated[int, "Nodes of the original that do device work, less the fallbacks."]
    kernels_after: Annotated[int, "Launches in the plan. A fallback is none."]
    fallback_nodes: Annotated[int, "Nodes left to ONNX Runtime, on the path that is counted."]
    bytes_before: Annotated[int, "Traffic of the original, at one kernel for each node."]
    bytes_after: Annotated[
        int, "Traffic if each kernel reads what it needs once and writes its results once."
    ]
    peak_bytes_before: NotRequired[Annotated[int, "The most activations that the original holds at once."]]
    peak_bytes_after: NotRequired[Annotated[int, "A run's workspace, inputs and outputs."]]
    flops: Annotated[int, "Twice the multiply-adds of the GEMMs, convolutions and attention."]
    fusions: Annotated[dict[str, int], "Fused ops by kind."]


class Hardware(TypedDict):
    """What schedules were chosen for."""

    name: Annotated[str, "Of the GPU, or of the kind of processor."]
    cores: Annotated[int, "A GPU's multiprocessors, or a processor's threads."]
    memory: Annotated[int, "Bytes of a block's shared memory, or of a core's second-level cache."]


class Assumptions(TypedDict):
    """What the figures were counted for."""

    shapes: Annotated[dict[str, list[int]], "Of the inputs."]
    device: NotRequired[Annotated[str, "cuda, emulator or cpu. Where it is left out, cuda."]]
    arch: Annotated[str, "A GPU's architecture, or a processor's instruction set."]
    hardware: NotRequired[Hardware]
    precision: str
    exact: Annotated[bool, "False if a shape, branch or trip count was guessed, or the shapes do not fit."]


class SourceNode(TypedDict):
    name: str
    op_type: str
    is_free: NotRequired[Annotated[bool, "True for shape arithmetic and reshapes, and else left out."]]


class FusedOp(TypedDict):
    id: Annotated[str, "Its node's name in the fused model, which --skip and --fallback take."]
    kind: str
    function: Annotated[str, "The model-local function that defines it."]
    nodes: list[SourceNode]
    kernels: Annotated[list[str], "One name for each launch."]
    schedule: str
    bytes: int
    bytes_before: NotRequired[Annotated[int, "The traffic of its nodes, at one kernel for each."]]
    flops: int
    arithmetic: NotRequired[
        Annotated[str, "What multiplies: float, split tf32, tf32, half, 8-bit, Winograd 2x2 or Winograd 4x4."]
    ]
    instructions: NotRequired[Annotated[int, "A rough count of its scalar work, besides the products."]]
    nanoseconds: NotRequired[Annotated[int, "An estimate of one run's time on the assumed hardware."]]
    measured_nanoseconds: NotRequired[Annotated[int, "One run's time, as bench found it."]]
    runs: NotRequired[Annotated[int, "How often it runs in an If or a Loop. Left out if that is once."]]
    is_folded: NotRequired[Annotated[bool, "A norm whose work is in the kernels of the GEMMs around it."]]


class Refusal(TypedDict):
    """Reads as "{kind} not fused at {node}: {reason}"."""

    kind: str
    node: str
    reason: str
    bytes: NotRequired[Annotated[int, "The traffic that the fusion would have saved."]]


class Fallback(TypedDict):
    node: str
    op_type: str
    reason: str
    bytes: NotRequired[Annotated[int, "The node's traffic."]]
    measured_nanoseconds: NotRequired[Annotated[int, "Its share, by traffic, of its subgraph's time."]]
    shares_call: NotRequired[Annotated[bool, "True if it is in the subgraph of the fallback before it."]]
    is_untaken: NotRequired[Annotated[bool, "True in a body that the figures do not run, and else left out."]]


class Vertex(TypedDict):
    """A step of the main graph. Shape arithmetic, views and constants are left out."""

    name: Annotated[str, "A fused op's id, or the name of an input, an output or a node."]
    kind: Annotated[str, "A fused op's kind, or input, output, fallback, control, collective or kernel."]
    reads: Annotated[list[int], "The places in the list of the earlier steps that it needs."]


class Tolerance(TypedDict):
    """What each output must meet on each data set."""

    min_cosine: NotRequired[float]
    rtol: NotRequired[float]
    atol: NotRequired[float]


class Region(TypedDict):
    """The products of one fused op, which are narrowed together."""

    nodes: list[str]
    format: Annotated[
        str, "float32, winograd, tf32, fp16, bf16, int8, int8 per token, fp8, int8 weights or int4 weights."
    ]
    error_share: Annotated[
        float, "Of the outputs' squared error, as estimated from the region's sensitivity."
    ]
    reason: NotRequired[Annotated[str, "Why it has not got a faster format."]]


class Point(TypedDict):
    """One choice of formats for all regions."""

    speed_up: Annotated[float, "Over float32, as estimated."]
    error: Annotated[float, "As a share of the tolerance, on the worst data set and output."]


class Calibration(TypedDict):
    """What --precision auto chose, and the evidence."""

    tolerance: Tolerance
    device: Annotated[str, "That the choice was made for and proved on."]
    calibration_sets: int
    held_out_sets: int
    error: NotRequired[Annotated[float, "As a share of the tolerance, on the worst held-out set and output."]]
    cosine: NotRequired[Annotated[float, "The least on a held-out set."]]
    speed_up: Annotated[float, "Over float32, as estimated."]
    measured_speed_up: NotRequired[Annotated[float, "As timed by optimize. The model does not keep it."]]
    reason: NotRequired[Annotated[str, "Why the whole model stays as it was."]]
    regions: list[Region]
    frontier: Annotated[list[Point], "The fastest choice for each error, which is estimated too."]
    trials: Annotated[list[Point], "The choices that were run on the calibration sets, with measured errors."]


class Measurement(TypedDict):
    """What bench timed, besides the fused ops and the fallbacks."""

    nanoseconds: Annotated[int, "Of the fastest whole call, on the host's clock."]
    other_nanoseconds: Annotated[int, "Of the kernels that belong to no fused op."]


class Report(TypedDict):
    """What onnxfuse fused in a model, what it did not, and why."""

    format_version: int
    model: Annotated[str, "The name of the file that was read."]
    assumptions: Assumptions
    summary: Summary
    simplifications: Annotated[dict[str, int], "How often each simplification fired."]
    fused_ops: list[FusedOp]
    refusals: list[Refusal]
    fallbacks: list[Fallback]
    other_nodes: NotRequired[Annotated[dict[str, list[str]], "The remaining nodes, by what became of them."]]
    graph: NotRequired[list[Vertex]]
    calibration: NotRequired[Calibration]
    measurement: NotRequired[Measurement]
