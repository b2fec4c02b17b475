import pytest

from onnxfuse._bench.interleaving import Spread
from onnxfuse._calibration.search import Search
from tests.calibration.models import write_sets
from tests.cli.conftest import cli  # noqa: F401


@pytest.fixture(autouse=True)
def timed_speed_up(monkeypatch):
    """No test may depend on a timing, so each says what the timing finds."""

    def set_to(ratio):
        monkeypatch.setattr(Search, "measured_speed_up", lambda *_: Spread(ratio, ratio, ratio))

    set_to(2)
    return set_to


@pytest.fixture
def data(tmp_path):
    return write_sets(tmp_path / "samples")
