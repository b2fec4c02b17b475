"""What the driver is asked to encode for TMA, through the real cuda-bindings."""

import subprocess
import sys

import pytest

from tests.runtime.test_driver_calls import printing_driver

ENCODING = """
import ctypes, sys
ctypes.CDLL(sys.argv[1])
from unittest import mock
from cuda.bindings import driver
from onnxfuse._plan_ir.launches import Im2col, TensorMap
from onnxfuse._targets.cuda.runtime.tensor_maps import encoded
for version, images in ((13010, 15), (13010, 16), (13020, 15)):
    layout = TensorMap(
        buffer=0, start=16, element_bytes=2, extents=(64, 16, 4, images), strides=(128, 2048, 8192),
        box=(64, 128), rounds_to_tf32=False,
        im2col=Im2col(lower=(-1, -2), upper=(0, -3), traversal_strides=(2, 3)),
    )
    with mock.patch.object(driver, "cuDriverGetVersion", return_value=(0, version)):
        print(hex(encoded.__wrapped__(layout, 1024)["opaque"][0, 1]), flush=True)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_an_im2col_map_is_encoded_and_corrected_only_for_small_tensors_on_old_drivers():
    printed = subprocess.check_output(
        [sys.executable, "-c", ENCODING, printing_driver()], text=True
    ).splitlines()
    assert printed[0] == (
        "im2col map at 1040: 64 x 16 x 4 x 15, strides 128 2048 8192, corners -1 -2 and 0 -3, "
        "box 64 x 128, steps 1 2 3 1"
    )
    assert printed[1::2] == ["0xffffffffffdfffff", "0xffffffffffffffff", "0xffffffffffffffff"]
