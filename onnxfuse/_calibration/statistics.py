"""What a region's input held on the calibration sets, by channel."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxfuse._calibration.regions import Region
from onnxfuse._graph.copying import copy_model
from onnxfuse._graph.onnx_runtime import run_session
from onnxfuse._verify.data.golden_data import DataSet
from onnxfuse._verify.reference import open_reference, taken_by

_SAMPLED_ROWS = 256
_STANDARD_ERRORS = 4


@dataclass(frozen=True)
class Statistics:
    """A row is a token or a pixel."""

    rows: int
    lows: np.ndarray  # a row for each data set, sorted so that the extremes come first
    highs: np.ndarray
    mean: np.ndarray
    variance: np.ndarray
    sample: np.ndarray  # some of the rows


def gather_statistics(
    model: ir.Model, regions: Sequence[Region], data_sets: Sequence[DataSet], on_set: Callable[[int], None]
) -> dict[Region, Statistics]:
    """A region is left out if it met a value that is not finite, or hardly any value."""
    if not regions:
        return {}
    model = copy_model(model)
    nodes = {x.name: x for x in model.graph}
    inputs = [ir.Node("", "Identity", nodes[x.nodes[0]].inputs[:1]) for x in regions]
    model.graph.extend(inputs)
    model.graph.outputs[:] = [x.outputs[0] for x in inputs]
    for value in model.graph.outputs:
        value.dtype = ir.DataType.FLOAT
    session, random = open_reference(model), np.random.default_rng(0)
    parts: dict[Region, list[Statistics]] = {x: [] for x in regions}
    for number, data_set in enumerate(data_sets):
        on_set(number)
        values = run_session(session, None, taken_by(session, data_set.inputs))
        for region, value in zip(regions, values, strict=True):
            if value.size:
                by_channel = np.moveaxis(value, 1, -1) if region.spatial_rank else value
                rows = by_channel.reshape(-1, by_channel.shape[-1])
                parts[region].append(_of_one(rows, -(-_SAMPLED_ROWS // len(data_sets)), random))
    joined = {region: _joined(own) for region, own in parts.items() if len(own) > 1}
    return {region: x for region, x in joined.items() if np.isfinite(x.variance).all()}


@np.errstate(all="ignore")
def _of_one(rows: np.ndarray, count: int, random: np.random.Generator) -> Statistics:
    sample = rows[random.choice(len(rows), min(count, len(rows)), replace=False)]
    return Statistics(len(rows), rows.min(0), rows.max(0), rows.mean(0), rows.var(0), sample)


@np.errstate(all="ignore")
def _joined(parts: Sequence[Statistics]) -> Statistics:
    counts = [x.rows for x in parts]
    mean = np.average([x.mean for x in parts], 0, counts)
    variance = np.average([x.variance + (x.mean - mean) ** 2 for x in parts], 0, counts)
    # Correcting for a mean that is only noise would drown the rows that are far smaller than the others.
    is_noise = mean**2 < _STANDARD_ERRORS**2 * variance / sum(counts)
    return Statistics(
        rows=sum(counts),
        lows=np.sort([x.lows for x in parts], 0),
        highs=np.sort([x.highs for x in parts], 0)[::-1],
        mean=np.where(is_noise, 0, mean),
        variance=variance + is_noise * mean**2,
        sample=np.concatenate([x.sample for x in parts]),
    )
