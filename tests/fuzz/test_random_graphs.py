"""Random graphs on our kernels against unoptimized ONNX Runtime."""

import numpy as np
import pytest
from hypothesis import given

import onnxfuse
from tests.build.support import built, opened, partitions_on_original_nodes
from tests.fuzz.budget import fuzzing
from tests.fuzz.random_graphs import graphs
from tests.support import reference_outputs

# In last places of the narrowest float on the way, at the largest magnitude on the way.
MOST_ERROR = {2**-10: 8, 2**-23: 200}


def assert_same_results(sample, session, is_native):
    for feeds, outputs in sample.runs:
        found, expected = session.run(None, feeds), reference_outputs(sample.model, feeds)
        if is_native:
            assert [x.tobytes() for x in session.run(None, feeds)] == [x.tobytes() for x in found]
        for tensor, ours, theirs in zip(outputs, found, expected, strict=True):
            if tensor.is_exact:
                np.testing.assert_array_equal(ours, theirs, err_msg=tensor.name, strict=True)
            else:
                allowed = MOST_ERROR[float(tensor.coarsest)] * float(tensor.coarsest) * tensor.scale
                np.testing.assert_allclose(ours, theirs, 0, allowed, err_msg=tensor.name, strict=True)


@pytest.mark.parametrize("on", ["emulator", "cpu"])
@fuzzing(60)
@given(graphs())
def test_a_random_graph_gives_the_same_results(on, sample):
    fused = onnxfuse.optimize(sample.model).model
    assert_same_results(sample, onnxfuse.InferenceSession(fused, on, "fp32", threads=1), on == "cpu")


@fuzzing(4)
@given(graphs())
def test_a_built_random_graph_gives_the_same_results(tmp_path_factory, sample):
    feeds, folder = sample.runs[0][0], tmp_path_factory.mktemp("built")
    built(sample.model, folder, shapes={name: x.shape for name, x in feeds.items()})
    assert not partitions_on_original_nodes(folder, feeds)
    assert_same_results(sample, opened(folder), is_native=True)
