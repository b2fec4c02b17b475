"""One table of ONNX ops: each op's class, shape rule and meaning, per opset."""

# Importing a family enters its ops in the table.
from onnxfuse._ops import (  # noqa: F401
    attention,
    gathers,
    generators,
    pointwise,
    products,
    quantization,
    quantized_products,
    reductions,
    resize,
    rotary,
    scans,
    scatters,
    views,
    windows,
)
from onnxfuse._ops.contrib import collectives, prefused, prefused_attention  # noqa: F401
