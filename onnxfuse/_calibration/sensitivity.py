"""How much of the tolerance each region's rounding uses, measured one region at a time.

One model holds a switch for each region, so it is planned and compiled once.
"""

import statistics
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from onnxfuse._calibration.editor import Editor, along_channels
from onnxfuse._calibration.goal import Goal
from onnxfuse._calibration.quantizers import Quantizer
from onnxfuse._calibration.regions import Region
from onnxfuse._runtime.session import InferenceSession
from onnxfuse._verify.data.golden_data import DataSet
from onnxfuse._verify.reference import signature

PROBE_BITS = 8  # that are kept of the operands of a region without weights


def squared_errors(
    model: ir.Model,
    probes: Mapping[Region, Quantizer | None],
    data_sets: Sequence[DataSet],
    goal: Goal,
    on_region: Callable[[int], None],
) -> dict[Region, float]:
    """With a probe's steps a region rounds its input, and with None its operands to `PROBE_BITS`."""
    switched, switch = _with_switches(model, probes)
    session = InferenceSession(switched, "cpu")
    names = list(signature(session.get_outputs()))

    def outputs(data_set: DataSet, number: int) -> dict[str, np.ndarray]:
        values = session.run(None, {**data_set.inputs, switch: np.arange(len(probes)) == number})
        return dict(zip(names, values, strict=True))

    plain, errors = [outputs(x, -1) for x in data_sets], {}
    for number, region in enumerate(probes):
        on_region(number)
        errors[region] = statistics.fmean(
            min(goal.error(outputs(x, number), expected, floats_only=True), 1e100) ** 2
            for x, expected in zip(data_sets, plain, strict=True)
        )
    return errors


def _with_switches(model: ir.Model, probes: Mapping[Region, Quantizer | None]) -> tuple[ir.Model, str]:
    editor = Editor(model)
    op, editor_graph = editor.op, editor.model.graph
    order = {node.name: place for place, node in enumerate(editor_graph)}
    editor.at(next(iter(probes)).nodes[0])
    switches = ir.val(editor.name("switches"), ir.DataType.BOOL, [len(probes)])
    editor_graph.inputs.append(switches)
    for number, (region, probe) in enumerate(probes.items()):
        replaced: dict[ir.Value, ir.Value] = {}
        for name, slot in sorted(region.operands, key=lambda x: order[x[0]]):
            node = editor.at(name)
            if (x := node.inputs[slot]) is None or (probe and slot):
                continue
            if x not in replaced:
                if probe:
                    factor = along_channels(probe.factor, region.spatial_rank)
                    rounded = op("Mul", op("Round", op("Mul", x, factor)), 1 / factor)
                else:  # Veltkamp's splitting
                    wide = op("Mul", x, 2.0 ** (24 - PROBE_BITS) + 1)
                    rounded = op("Sub", wide, op("Sub", wide, x))
                replaced[x] = op("Where", op("Gather", switches, np.int64(number)), rounded, x)
            node.replace_input_with(slot, replaced[x])
    return editor.model, switches.name or ""
