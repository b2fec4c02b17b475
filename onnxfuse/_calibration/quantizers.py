"""For each format, the scaling of a region's input that errs least, and the error that is left.

A product `x W` is computed as `(x * factor + offset) (W / factor)`, with a factor for each channel. That
moves an outlier channel's range from the activations into the weights, as in SmoothQuant (Xiao et al., 2023).
An error here is the variance that rounding adds to one row of the result, if the channels' errors are
independent.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import ml_dtypes
import numpy as np

from onnxfuse._calibration.formats import BLOCK, SIGNIFICAND_BITS, Format
from onnxfuse._calibration.regions import Region
from onnxfuse._calibration.statistics import Statistics
from onnxfuse._support.locks import cached_property

_STRENGTHS = (0, 0.25, 0.5, 0.75, 1)  # how much of the channels' spread moves into the weights
_HEADROOMS = (0.5, 0.7, 1, 1.2, 1.5, 2, 3)  # a calibrated range over the one that was seen
_WIDE_HEADROOMS = (4, 2.8, 2, 1.4)
_SAMPLED_COLUMNS = 128
_FEWEST_ROWS = 256  # to calibrate a range on
_FEWEST_PAIRED_ROWS = 10  # with fewer, memory is the limit
_LEAST_SPREAD = 0.1  # of the channels' mean, since one that was quiet may not stay so
_LARGEST_FP8, _LARGEST_FP16 = 448, 65504
_FLOAT_HEADROOM = 4  # which costs a floating-point format no digits
_UNIFORM = 1 / 12  # the variance of rounding to whole numbers
_FLOATING = 0.18  # the variance of rounding to n significant bits, over the value's square and 4^-n
_TINY = 1e-30


class Quantizer(NamedTuple):
    error: float
    factor: np.ndarray
    offset: np.ndarray | None = None
    zero_point: int = 0
    limits_pairs: bool = False  # of weights, as `round_weights` does


def round_weights(matrix: np.ndarray, form: Format, limits_pairs: bool) -> tuple[np.ndarray, np.ndarray]:
    """Codes as floats, in groups along the first axis, and scales that broadcast against them.

    With `limits_pairs` the codes of two neighbouring input channels sum to at most 128 in magnitude too.
    """
    most = {Format.FP8: _LARGEST_FP8, Format.INT4_WEIGHTS: 7}.get(form, 127)
    columns = matrix.shape[-1]
    groups = matrix.reshape((-1, BLOCK, columns) if form == Format.INT4_WEIGHTS else (1, -1, columns))
    peaks = np.abs(groups).max(1, keepdims=True)
    if limits_pairs:
        peaks = np.maximum(peaks, np.abs(matrix[:-1:2] + matrix[1::2]).max((0, 1), initial=0))
    scales = np.maximum(peaks / most, _TINY).astype(np.float32)
    codes = groups / scales
    if form == Format.FP8:
        return codes.astype(ml_dtypes.float8_e4m3fn).astype(np.float32), scales
    return np.rint(codes, out=codes), scales


class Quantizers:
    def __init__(self, region: Region, seen: Statistics, prefers_small_pairs: bool = False) -> None:
        self._limits_pairs = prefers_small_pairs and region.input_size >= _FEWEST_PAIRED_ROWS * len(seen.mean)
        self._seen, self._is_conv = seen, bool(region.spatial_rank)
        matrices = [x.matrix for x in region.products]
        count = sum(x.shape[-1] for x in matrices)
        self._columns = [x[..., :: max(count // _SAMPLED_COLUMNS, 1)] for x in matrices]
        self._columns_per_sample = count / sum(x.shape[-1] for x in self._columns)
        self._energy = sum(np.einsum("ktn,ktn->k", x, x).astype(np.float64) for x in matrices)
        self._weight_peaks = _floored(
            np.max([np.maximum(x.max((1, 2)), -x.min((1, 2))) for x in matrices], 0)
        )
        self._peaks = np.maximum(seen.highs[0], -seen.lows[0]).astype(np.float64)

    def best(self, form: Format) -> Quantizer | None:
        """None if the calibration sets do not allow that format."""
        if form in SIGNIFICAND_BITS:
            found = self._rounded(form)
        elif form in (Format.INT8, Format.FP8) and self._seen.rows < _FEWEST_ROWS:
            return None
        elif form == Format.INT8:
            found = self._calibrated()
        elif form == Format.FP8:
            found = self._fp8()
        else:
            found = self._per_token() if form == Format.INT8_PER_TOKEN else self._weights_only(form)
        best = min(found, key=lambda x: x.error, default=None)
        return best and best._replace(limits_pairs=self._has_pairs(form))

    def roomier(self, best: Quantizer) -> Iterator[Quantizer]:
        """int8 with ranges far beyond those that were seen, the widest first.

        A channel that answers to one class or word may have been quiet in every calibration set. So the first
        ones give each channel the range of the loudest.
        """
        low, high = self._seen.lows[0], self._seen.highs[0]
        for smoothing in (np.ones_like(best.factor), best.factor):
            weight_error = self._weight_error(smoothing, Format.INT8)
            for headroom in _WIDE_HEADROOMS:
                quantizer = self._covering(low, high, smoothing, headroom)
                error = weight_error + self._calibrated_rounding_error(quantizer)
                yield quantizer._replace(error=error, limits_pairs=best.limits_pairs)

    def probe(self) -> Quantizer:
        """Rounding to steps of `1 / factor`, which errs about as int8 would at its best."""
        factor = (
            32
            / _floored(np.sqrt(self._seen.variance)) ** 0.5
            / np.sqrt(self._seen.variance.mean() + _TINY) ** 0.5
        )
        return Quantizer(self._rounding_error(factor, self._nonzero_share), factor)

    def _has_pairs(self, form: Format) -> bool:
        return self._limits_pairs and form in (Format.INT8, Format.INT8_PER_TOKEN)

    def _rounded(self, form: Format) -> Iterator[Quantizer]:
        largest = max(self._peaks.max(), self._weight_peaks.max())
        if form != Format.FP16 or _FLOAT_HEADROOM * largest < _LARGEST_FP16:
            yield Quantizer(2 * self._floating_error(SIGNIFICAND_BITS[form]), np.ones(()))

    def _fp8(self) -> Iterator[Quantizer]:
        factor = np.full_like(self._peaks, _LARGEST_FP8 / _FLOAT_HEADROOM / max(self._peaks.max(), _TINY))
        yield Quantizer(self._floating_error(4) + self._weight_error(factor, Format.FP8), factor)

    def _weights_only(self, form: Format) -> Iterator[Quantizer]:
        for factor in self._smoothings(np.sqrt(self._seen.variance)):
            yield Quantizer(self._weight_error(factor, form), factor)

    def _per_token(self) -> Iterator[Quantizer]:
        seen = self._seen
        centered = (seen.sample - seen.mean).astype(np.float32)
        for spread in (np.sqrt(seen.variance), seen.highs[0] - seen.lows[0]):
            for factor in self._smoothings(spread):
                steps = np.ptp(centered * factor.astype(np.float32), axis=1).astype(np.float64) / 255
                # The few tokens with huge activations have results to match, and bear their errors.
                variance = np.mean(np.minimum(steps, np.quantile(steps, 0.95)) ** 2)
                error = variance * self._rounding_error(factor) + self._weight_error(factor, Format.INT8)
                yield Quantizer(error, factor, -seen.mean * factor)

    def _calibrated(self) -> Iterator[Quantizer]:
        seen = self._seen
        # New data will fare as the extremes do under ranges that were calibrated without them. That takes
        # more than one data set, since those of one picture or speaker are alike.
        unseen = max(len(seen.lows) // 4, 1)
        spreads = np.sqrt(seen.variance), seen.highs[0] - seen.lows[0]
        for smoothing in itertools.chain(*map(self._smoothings, spreads)):
            weight_error = self._weight_error(smoothing, Format.INT8)
            for headroom in _HEADROOMS:
                quantizer = self._covering(seen.lows[0], seen.highs[0], smoothing, headroom)
                unaware = self._covering(seen.lows[unseen], seen.highs[unseen], smoothing, headroom)
                rounding = self._calibrated_rounding_error(quantizer)
                yield quantizer._replace(error=weight_error + rounding + self._clipping_error(unaware))

    def _covering(
        self, low: np.ndarray, high: np.ndarray, smoothing: np.ndarray, headroom: float
    ) -> Quantizer:
        if self._is_conv:  # which pads with zeros, so it can take no offset
            least, most = min((low * smoothing).min(), 0), max((high * smoothing).max(), 0)
            span = max(most - least, _TINY)
            return Quantizer(0, smoothing * (255 / span / headroom), zero_point=round(-255 * least / span))
        span = max(((high - low) * smoothing).max(), _TINY)
        factor = smoothing * (254 / span / headroom)
        # A channel's spare room goes to the side that its values lean to.
        center, mean = (high + low) / 2.0, self._seen.mean
        leaning = np.divide(mean - low, high - low, out=np.full_like(mean, 0.5), where=high > low).clip(0, 1)
        spare = 254 - (high - low) * factor
        return Quantizer(0, factor, -center * factor + (leaning - 0.5) * spare, 128)

    def _clipping_error(self, quantizer: Quantizer) -> float:
        seen, (_, factor, offset, zero_point, _) = self._seen, quantizer
        middle = (127.5 - zero_point - (0 if offset is None else offset)) / factor

        def excess(rows: np.ndarray) -> np.ndarray:
            beyond = np.abs(rows - middle.astype(np.float32)) - (128 / factor).astype(np.float32)
            return np.square(np.maximum(beyond, 0, out=beyond), out=beyond).sum(0)

        # An extreme seldom comes alone, and the tolerance is judged on the data set that has one.
        of_extremes = 6 * (excess(seen.lows) + excess(seen.highs)) / seen.rows
        return float(np.maximum(of_extremes, excess(seen.sample) / len(seen.sample)) @ self._energy)

    def _smoothings(self, spread: np.ndarray) -> Iterator[np.ndarray]:
        for strength in _STRENGTHS:
            factor = self._weight_peaks ** (1 - strength) / _floored(spread) ** strength
            yield factor / factor.mean()

    @cached_property
    def _nonzero_share(self) -> np.ndarray:
        return np.count_nonzero(self._seen.sample, 0) / len(self._seen.sample)

    def _rounding_error(self, factor: np.ndarray, share: np.ndarray | float = 1) -> float:
        return float(_UNIFORM * (share * self._energy / factor**2).sum())

    def _calibrated_rounding_error(self, quantizer: Quantizer) -> float:
        """Without an offset, zeros are exact."""
        return self._rounding_error(quantizer.factor, self._nonzero_share if self._is_conv else 1)

    def _floating_error(self, bits: int) -> float:
        return float(_FLOATING * 4.0**-bits * (self._seen.variance + self._seen.mean**2) @ self._energy)

    def _weight_error(self, factor: np.ndarray, form: Format) -> float:
        """The inputs' means do not count, since a bias corrects for them."""
        by_channel = np.zeros(len(factor))
        for columns in self._columns:
            scaled = columns / factor.astype(np.float32)[:, None, None]
            codes, scales = round_weights(scaled, form, self._has_pairs(form))
            by_channel += np.square((codes * scales).reshape(scaled.shape) - scaled).sum((1, 2))
        return float(self._columns_per_sample * by_channel @ (self._seen.variance * factor**2))


def _floored(spread: np.ndarray) -> np.ndarray:
    return np.maximum(spread.astype(np.float64), _LEAST_SPREAD * np.median(spread) or spread.mean() or 1)
