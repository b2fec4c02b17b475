"""What `--precision auto` leaves in a fused model's metadata, for its report and for `verify`."""

import json
from typing import cast

import onnx_ir as ir

from onnxfuse._report.schema import Calibration, Tolerance
from onnxfuse._support.errors import InputError
from onnxfuse._support.json_files import first_flaw

CALIBRATION_KEY = "onnxfuse.calibration"


def write_calibration(model: ir.Model, calibration: Calibration) -> None:
    model.metadata_props[CALIBRATION_KEY] = json.dumps(calibration, separators=(",", ":"), allow_nan=False)


def forget_calibration(model: ir.Model) -> None:
    model.metadata_props.pop(CALIBRATION_KEY, None)


def read_calibration(model: ir.Model) -> Calibration | None:
    if CALIBRATION_KEY not in model.metadata_props:
        return None
    try:
        content = json.loads(model.metadata_props[CALIBRATION_KEY])
    except (ValueError, RecursionError):
        content = None
    if first_flaw(content, Calibration, CALIBRATION_KEY) or content["tolerance"].get("min_cosine", 0) >= 1:
        raise InputError(f"the model's {CALIBRATION_KEY} metadata is damaged: optimize the original again")
    return cast(Calibration, content)


def calibrated_tolerance(model: ir.Model) -> Tolerance:
    """Empty unless calibration has changed the model."""
    calibration = read_calibration(model)
    return calibration["tolerance"] if calibration and "reason" not in calibration else {}
