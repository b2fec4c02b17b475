"""A convolution with subnormal weights, on which many processors multiply a hundred times as slowly.

Weight decay leaves them in the unused channels of a trained model, whose inputs tend to be subnormal too.
So both operands are multiplied by a power of two, and the sums are scaled back. That loses no bit unless
something overflows, and then a second launch computes the convolution as it stands.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from onnx_ir import DataType

from onnxfuse._codegen.generator import Schedule, TensorLayout
from onnxfuse._codegen.guards import SizeGuards
from onnxfuse._codegen.weights import Rows
from onnxfuse._ir.scalar import Apply, Constant, Read, Scalar, constant
from onnxfuse._ir.tensor import Tensor
from onnxfuse._lowering.kernel_ir.gemm import GemmKernel
from onnxfuse._plan_ir.launches import Variant
from onnxfuse._targets.cpu.arch import CpuArch
from onnxfuse._targets.cpu.codegen.gemm.template import GemmKey, GemmTemplate

SCALE = 2.0**32
_SAMPLES, _LEAST_SUBNORMAL = 1021, 4  # a prime, so that the samples fall on all channels


def needs_scaling(rows: Rows) -> bool:
    """Whether many float32 weights are subnormal, and none would overflow."""
    weights, limits = rows.data.numpy().reshape(-1), np.finfo(np.float32)
    samples = np.abs(weights[np.arange(_SAMPLES) * len(weights) // _SAMPLES])
    is_slow = np.count_nonzero((samples > 0) & (samples < limits.tiny)) >= _LEAST_SUBNORMAL
    return bool(is_slow and np.abs(weights).max() < limits.max / SCALE)


def _stored(b: Scalar) -> Scalar:
    match b:
        case Apply(function="mul", operands=(Read() as stored, Constant(value=factor))) if (
            factor == 1 / SCALE
        ):
            return stored
    return b


def has_scaled_weights(kernel: GemmKernel) -> bool:
    return (
        kernel.kind == "conv"
        and kernel.dtype == DataType.FLOAT
        and any(_stored(b) is not b for part in kernel.parts for b in part.b_operands)
    )


class ScaledWeightsTemplate(GemmTemplate):
    def __init__(self, kernel: GemmKernel, layouts: Mapping[Tensor, TensorLayout], arch: CpuArch) -> None:
        super().__init__(kernel, layouts, arch)
        parts = (
            replace(
                part,
                b_operands=tuple(map(_stored, part.b_operands)),
                scales=tuple(
                    constant(SCALE ** (-1 if _stored(b) is b else -2), b.dtype) for b in part.b_operands
                ),
            )
            for part in kernel.parts
        )
        self._scaled = GemmTemplate(replace(kernel, a=kernel.a * SCALE, parts=tuple(parts)), layouts, arch)

    def select(self, sizes: SizeGuards, tuned: Schedule[Any] | None = None) -> GemmKey:
        return self._scaled.select(sizes)

    def generate(self, key: GemmKey) -> Variant:
        scaled = self._scaled
        scaled.temporaries, scaled.operands = self.temporaries, self.operands
        first = scaled.launch(scaled.function(None, partial(scaled.write, checks_finite=True)), key.blocking)
        return self.with_second_try(first, key.blocking)
