"""Random graphs on our kernels against unoptimized ONNX Runtime."""

import numpy as np
from hypothesis import given

import onnxfuse
from tests.fuzz.budget import fuzzing
from tests.fuzz.random_graphs import graphs
from tests.support import reference_outputs

# In last places of the narrowest float on the way, at the largest magnitude on the way.
MOST_ERROR = {2**-10: 8, 2**-23: 200}


def assert_same_results(sample):
    session = onnxfuse.InferenceSession(onnxfuse.optimize(sample.model).model, "emulator", "fp32", threads=1)
    for feeds, outputs in sample.runs:
        found, expected = session.run(None, feeds), reference_outputs(sample.model, feeds)
        for tensor, ours, theirs in zip(outputs, found, expected, strict=True):
            if tensor.is_exact:
                np.testing.assert_array_equal(ours, theirs, err_msg=tensor.name, strict=True)
            else:
                allowed = MOST_ERROR[float(tensor.coarsest)] * float(tensor.coarsest) * tensor.scale
                np.testing.assert_allclose(ours, theirs, 0, allowed, err_msg=tensor.name, strict=True)


@fuzzing(60)
@given(graphs())
def test_a_random_graph_gives_the_same_results(sample):
    assert_same_results(sample)
