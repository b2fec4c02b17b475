import itertools

import numpy as np

from onnxfuse._calibration.formats import Format
from onnxfuse._calibration.frontier import Option, frontier


def test_no_choice_saves_more_with_less_error_than_the_frontier():
    random = np.random.default_rng(0)
    options = {
        region: [Option(form, random.uniform(1, 9), random.uniform()) for form in (Format.INT8, Format.BF16)]
        for region in "abcde"
    }
    choices = frontier(options)
    errors = [x.squared_error for x in choices]
    assert errors == sorted(errors) and choices[0].options == {}
    for picks in itertools.product(*([*own, Option(Format.FLOAT32, 0, 0)] for own in options.values())):
        saving, error = sum(x.saving for x in picks), sum(x.squared_error for x in picks)
        assert any(x.saving > saving - 0.1 and x.squared_error <= error + 1e-12 for x in choices)
