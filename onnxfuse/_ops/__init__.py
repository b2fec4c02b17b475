"""One table of ONNX ops: each op's class, shape rule and meaning, per opset."""

# Importing a family enters its ops in the table.
from onnxfuse._ops import (  # noqa: F401
    attention,
    caches,
    conv_pool,
    conv_transpose,
    fourier,
    gathers,
    generators,
    grid_sample,
    matmul,
    nonzero,
    pointwise,
    quantization,
    quantized_matmul,
    recurrent,
    reductions,
    resize,
    rotary,
    scans,
    scatters,
    top_k,
    views,
)
from onnxfuse._ops.contrib import collectives, group_query_attention, prefused, prefused_attention  # noqa: F401
