import platform
import shlex

import pytest

from onnxfuse._toolchain import find_c_compiler


@pytest.fixture(params=["native", "-mno-avx512f", "-mno-avx"])
def instructions(request, monkeypatch):
    """Narrower vectors too, which on x86 stand for those of other processors."""
    if request.param != "native":
        if platform.machine() != "x86_64":
            pytest.skip("needs x86")
        monkeypatch.setenv("CC", shlex.join([*find_c_compiler(), request.param]))
