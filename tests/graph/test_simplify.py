import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from onnxfuse._graph.io.save import to_proto
from tests.graph.models import parse, rewritten, run

ROOT = Path(__file__).parents[2]
TRAPS = sorted((ROOT / "models" / "traps").iterdir())


def tensors(folder, kind):
    loaded = [onnx.load_tensor(file) for file in sorted(folder.glob(f"{kind}_*.pb"))]
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in loaded}


@pytest.mark.parametrize("trap", TRAPS, ids=lambda trap: trap.name)
def test_a_trap_still_matches_its_golden_data(trap):
    model, _ = rewritten(onnx.load(trap / "model.onnx"))
    data_sets = sorted(trap.glob("test_data_set_*"))
    assert data_sets
    for folder in data_sets:
        golden = tensors(folder, "output")
        for value, actual in zip(model.graph.outputs, run(model, **tensors(folder, "input")), strict=True):
            expected = golden[value.name]
            if expected.dtype.kind == "f":
                tolerance = {2: 2e-3, 4: 1e-4, 8: 1e-12}[expected.itemsize]
                np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, strict=True)
            else:
                np.testing.assert_array_equal(actual, expected, strict=True)


def test_metadata_is_kept():
    proto = parse("g (float[batch] x) => (float[batch] y) { a = Relu(x)  y = Identity(a) }")
    proto.producer_name, proto.doc_string, proto.model_version = "exporter", "about", 3
    proto.graph.doc_string = proto.graph.output[0].doc_string = "more"
    for holder in (proto, proto.graph, proto.graph.node[0], proto.graph.output[0]):
        holder.metadata_props.add(key="key", value="value")
    result = to_proto(rewritten(proto)[0])
    assert result.graph.node[0].metadata_props == proto.graph.node[0].metadata_props
    for model in (result, proto):
        model.graph.ClearField("node")
    assert result.graph == proto.graph
    assert (result.producer_name, result.doc_string, result.model_version) == ("exporter", "about", 3)
    assert result.metadata_props == proto.metadata_props


def test_a_deep_graph_in_reverse_order_needs_no_recursion():
    kinds = ["Identity", "Relu"] * 1500
    chain = " ".join(f"v{index + 1} = {kind}(v{index})" for index, kind in reversed(list(enumerate(kinds))))
    assert rewritten(parse(f"g (float v0) => (float v3000) {{ {chain} }}"))[1] == {"Identity removed": 1500}


def test_the_bytes_do_not_depend_on_the_hash_seed_and_no_runtime_is_imported():
    script = """if True:
        import hashlib, sys
        from onnxfuse._graph.io import load
        from onnxfuse._graph.io import save
        from onnxfuse._graph.passes import simplify
        for trap in sys.argv[1:]:
            model = load.load_model(trap + "/model.onnx")
            simplify.normalize(model)
            print(simplify.simplify(model))
            print(hashlib.sha256(save.to_proto(model).SerializeToString()).hexdigest())
        assert not {"onnxruntime", "onnx_graphsurgeon"} & set(sys.modules)
    """
    command = [sys.executable, "-c", script, *TRAPS]
    first, second = (
        subprocess.check_output(command, cwd=ROOT, env=os.environ | {"PYTHONHASHSEED": seed}) for seed in "12"
    )
    assert first == second
    assert len(first.splitlines()) == 2 * len(TRAPS)
