import numpy as np
import pytest

from tests.ops.tables import Table, ops_without_a_case

TABLES = {
    "images": Table(
        "float[2, 3, H, W] x, float[2, 5, N, 2] grid",
        [
            "GridSample(x, grid)",
            "GridSample(x, grid, mode='nearest', padding_mode='reflection', align_corners=1)",
            "GridSample(x, grid, padding_mode='reflection')",
            "GridSample(x, grid, mode='cubic', padding_mode='border', align_corners=1)",
        ],
        sizes={"H": [6, 2, 3], "W": [7, 3, 3], "N": [9, 1, 0]},
    ),
    "volumes": Table(
        "double[1, 2, 3, 1, 4] x, double[1, 2, 3, 2, 3] grid", ["GridSample(x, grid, padding_mode='border')"]
    ),
    "wild coordinates": Table(
        "float[1, 1, 3, 4] x, float[1, 1, 7, 2] grid",
        ["GridSample(x, grid)", "GridSample(x, grid, mode='cubic', padding_mode='border', align_corners=1)"],
        feeds={"grid": lambda shape: np.resize([np.nan, 0, np.inf, -np.inf, 1e30, 0.2, -3e9], shape)},
    ),
    "ties at opset 16": Table(
        "float[1, 1, 4, 4] x, float[1, 3, 3, 2] grid",
        ["GridSample(x, grid, mode='nearest')", "GridSample(x, grid, mode='bilinear', align_corners=1)"],
        opset=16,
        feeds={"grid": lambda shape: np.resize([-1, -0.5, 0, 0.5, 1], shape)},
    ),
}


@pytest.mark.parametrize("name", TABLES)
def test_matches_onnx_runtime(name, device):
    TABLES[name].check(device)


def test_every_op_has_a_case():
    assert not ops_without_a_case("grid_sample", TABLES)
