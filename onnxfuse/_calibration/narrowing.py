"""Giving regions their formats: a precision mark, or standard QuantizeLinear and DequantizeLinear nodes."""

from collections.abc import Mapping
from typing import NamedTuple

import ml_dtypes
import numpy as np
import onnx_ir as ir

from onnxfuse._calibration.editor import Editor, along_channels
from onnxfuse._calibration.formats import BLOCK, SIGNIFICAND_BITS, Format
from onnxfuse._calibration.quantizers import Quantizer, round_weights
from onnxfuse._calibration.regions import Product, Region
from onnxfuse._calibration.statistics import Statistics
from onnxfuse._fusion.format.file_format import PRECISION_KEY
from onnxfuse._graph.rewrite import take_over

_CODE_TYPES = {Format.FP8: ml_dtypes.float8_e4m3fn, Format.INT4_WEIGHTS: ml_dtypes.int4}
_FIRST_IR_VERSIONS = {Format.FP8: 9, Format.INT4_WEIGHTS: 10}
_FIRST_OPSET_WITH_AXES_INPUT = 18
_LEAST_STEP = 1e-30  # for a row of zeros


class _Weight(NamedTuple):
    codes: np.ndarray
    scales: np.ndarray
    axis: int  # that the scales run along
    bias: np.ndarray  # that gives the result its right mean


class Narrower:
    """It keeps the weights that it last quantized, since one trial's formats are much like the next one's."""

    def __init__(
        self, statistics: Mapping[Region, Statistics], quantizers: Mapping[tuple[Region, Format], Quantizer]
    ) -> None:
        self._statistics, self._quantizers = statistics, quantizers
        self._weights: dict[Region, tuple[Format, list[_Weight]]] = {}

    def narrowed(self, model: ir.Model, formats: Mapping[Region, Format]) -> ir.Model:
        """A copy of `model`, whose opset must be able to express the formats."""
        editor = Editor(model)
        order = {node.name: place for place, node in enumerate(editor.model.graph)}
        for region, form in formats.items():
            editor.model.ir_version = max(editor.model.ir_version, _FIRST_IR_VERSIONS.get(form, 0))
            if form in SIGNIFICAND_BITS or form == Format.FP8:
                for name in region.nodes:
                    # At fp32, a GPU would widen fp8 to float16 before it multiplies.
                    editor.at(name).metadata_props[PRECISION_KEY] = (
                        "tf32" if form == Format.FP8 else form.value
                    )
            if form not in SIGNIFICAND_BITS:
                x = editor.at(min(region.nodes, key=order.__getitem__)).inputs[0]
                assert x
                x = _quantized_input(editor, x, form, self._quantizers[region, form], region.spatial_rank)
                for product, weight in zip(region.products, self._weights_of(region, form), strict=True):
                    _rewire(editor, editor.at(product.node), x, weight, region.spatial_rank)
        return editor.model

    def _weights_of(self, region: Region, form: Format) -> list[_Weight]:
        if region not in self._weights or self._weights[region][0] != form:
            quantizer, mean = self._quantizers[region, form], self._statistics[region].mean
            self._weights[region] = (
                form,
                [_quantized_weight(x, form, quantizer, mean) for x in region.products],
            )
        return self._weights[region][1]


def _quantized_weight(product: Product, form: Format, quantizer: Quantizer, mean: np.ndarray) -> _Weight:
    matrix, factor = product.matrix, quantizer.factor.astype(np.float32)
    scaled = matrix / factor[:, None, None]
    codes, scales = round_weights(scaled, form, quantizer.limits_pairs)
    rounded = (codes * scales).reshape(matrix.shape)
    # In two terms, so that a large mean does not cancel.
    bias = np.einsum("k,ktn->n", (mean * factor).astype(np.float32), scaled - rounded, dtype=np.float64)
    if quantizer.offset is not None:
        bias -= np.einsum("k,ktn->n", quantizer.offset.astype(np.float32), rounded, dtype=np.float64)
    stored = product.like_weight(codes.astype(_CODE_TYPES.get(form, np.int8)))
    if form == Format.INT4_WEIGHTS:
        by_block = np.ascontiguousarray(np.moveaxis(scales[:, 0], -1, product.n_axis))
        return _Weight(stored, by_block, 1 - product.n_axis, bias)
    return _Weight(stored, scales.ravel(), product.n_axis, bias)


def _quantized_input(editor: Editor, x: ir.Value, form: Format, quantizer: Quantizer, rank: int) -> ir.Value:
    x = editor.op("Mul", x, editor.constant(along_channels(quantizer.factor, rank), "factor"))
    if quantizer.offset is not None:
        x = editor.op("Add", x, editor.constant(along_channels(quantizer.offset, rank), "offset"))
    if form == Format.INT8_PER_TOKEN:
        return _quantized_by_row(editor, x)
    if form == Format.INT8:
        return _rounded(editor, x, np.uint8(quantizer.zero_point))
    return _rounded(editor, x, np.zeros((), ml_dtypes.float8_e4m3fn)) if form == Format.FP8 else x


def _rounded(editor: Editor, x: ir.Value, zero_point: np.generic | np.ndarray) -> ir.Value:
    parameters = editor.constant(1, "scale"), editor.constant(zero_point, "zero_point")
    return editor.op("DequantizeLinear", editor.op("QuantizeLinear", x, *parameters), *parameters)


def _quantized_by_row(editor: Editor, x: ir.Value) -> ir.Value:
    """QuantizeLinear takes scales along one axis only, so the rows are scaled around it."""
    op, byte = editor.op, np.uint8(0)
    if editor.model.opset_imports[""] >= _FIRST_OPSET_WITH_AXES_INPUT:
        low, high = (op(name, x, np.array([-1], np.int64)) for name in ("ReduceMin", "ReduceMax"))
    else:
        low, high = (op(name, x, axes=[-1]) for name in ("ReduceMin", "ReduceMax"))
    below, above = op("Relu", op("Neg", low)), op("Relu", high)
    step = op("Add", op("Mul", op("Add", below, above), 1 / 255), _LEAST_STEP)
    steps_per_unit = op("Reciprocal", step)
    zero_point = _rounded(editor, op("Mul", below, steps_per_unit), byte)
    codes = _rounded(editor, op("Add", op("Mul", x, steps_per_unit), zero_point), byte)
    return op("Mul", op("Sub", codes, zero_point), step)


def _rewire(editor: Editor, node: ir.Node, x: ir.Value, weight: _Weight, rank: int) -> None:
    codes, scales = editor.constant(weight.codes, "weight"), editor.constant(weight.scales, "weight_scale")
    blocks = {"block_size": BLOCK} if weight.scales.ndim > 1 else {}
    node.replace_input_with(0, x)
    node.replace_input_with(1, editor.op("DequantizeLinear", codes, scales, axis=weight.axis, **blocks))
    bias = along_channels(weight.bias * node.attributes.get_float("alpha", 1.0), rank)
    result, correction = node.outputs[0], editor.node("Add", x, editor.constant(bias, "bias"))
    take_over(result, correction.outputs[0])
    result.name = editor.name("uncorrected")
    correction.replace_input_with(0, result)
    node.append(correction)
