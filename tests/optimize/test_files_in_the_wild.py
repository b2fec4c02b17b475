"""Models as users have them go through the command line, and give what they give in ONNX Runtime."""

import mmap
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper

import onnxfuse
from onnxfuse._cli import main
from onnxfuse._graph.io import spill
from tests.support import assert_close, parse, random, reference_outputs

X = random(3, 40)


def network(opset=18):
    text = "g (float[N, 40] x) => (float[N, 40] y)"
    text += "{ p = MatMul(x, v) a = Relu(p) q = MatMul(a, w) y = Softmax(q) }"
    return parse(text, opset, v=random(40, 40), w=random(40, 40, seed=1) / 9)


def scrambled(model):
    nodes = list(model.graph.node)[::-1]
    for node in nodes:
        node.name = ""
    del model.graph.node[:]
    model.graph.node.extend(nodes)


def stale(model):
    model.graph.value_info.append(helper.make_tensor_value_info("a", onnx.TensorProto.FLOAT, [1, 2, 3]))
    model.graph.output[0].type.tensor_type.shape.dim[0].dim_value = 1


def minus_one(model):
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_value = -1


def unnamed_sizes(model):
    model.graph.input[0].type.tensor_type.shape.dim[0].Clear()


def no_shapes(model):
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.ClearField("shape")


def ir_3(model):
    model.ir_version, model.opset_import[0].version = 3, 7
    model.graph.input.extend(
        helper.make_tensor_value_info(x.name, 1, x.dims) for x in model.graph.initializer
    )


def newest_opset(model):
    model.opset_import[0].version, model.ir_version = onnx.defs.onnx_opset_version(), onnx.IR_VERSION


def fused_already(model):
    model.CopyFrom(onnxfuse.optimize(model).model)


def assert_optimized_rightly(path, output):
    assert main(["optimize", str(path), "-o", str(output), "--precision", "fp32"]) == 0
    session, expected = onnxfuse.InferenceSession(output, "emulator"), reference_outputs(network(), {"x": X})
    assert_close(session.run(None, {"x": X}), expected)
    assert_close(reference_outputs(output, {"x": X}), expected)
    assert session.stats.launches and not session.stats.fallback_nodes


@pytest.mark.parametrize(
    "change", [scrambled, stale, minus_one, unnamed_sizes, no_shapes, ir_3, newest_opset, fused_already]
)
def test_an_untidy_model(tmp_path, change):
    change(model := network())
    onnx.save(model, path := tmp_path / "model.onnx")
    assert_optimized_rightly(path, tmp_path / "out.onnx")


@pytest.mark.parametrize("suffix", ["onnxtxt", "textproto", "json"])
def test_a_model_in_text_form(tmp_path, suffix):
    onnx.save(network(), path := tmp_path / f"model.{suffix}")
    assert main(["report", str(path)]) == main(["verify", str(path)]) == 0
    assert_optimized_rightly(path, tmp_path / "out.onnx")


def test_weights_in_many_files_in_a_read_only_folder_with_an_odd_name(tmp_path):
    (folder := tmp_path / "mes modèles 模型").mkdir()
    path = folder / "été 1.onnx"
    onnx.save(network(), path, save_as_external_data=True, all_tensors_to_one_file=False)
    folder.chmod(0o555)
    before = sorted(folder.iterdir())
    assert_optimized_rightly(path, tmp_path / "sortie é.onnx")
    assert sorted(folder.iterdir()) == before and len(before) == 3


@pytest.mark.parametrize("device", ["emulator", "cpu"])
def test_a_classifier_from_a_dictionary_to_dictionaries(tmp_path, device):
    model = parse(
        """g (map(string, float) x) => (seq(map(int64, float)) y) {
            v = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b"]>(x)
            p = MatMul(v, w) s = Softmax(p)
            y = ai.onnx.ml.ZipMap<classlabels_int64s = [4, 5, 6]>(s)
        }""",
        w=random(2, 3),
    )
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    model.graph.input[0].type.map_type.value_type.tensor_type.ClearField("shape")
    onnxfuse.optimize(model, "fp32").save(path := tmp_path / "fused.onnx")
    session, feeds = onnxfuse.InferenceSession(path, device), {"x": {"b": 2.0, "a": 0.5}}
    (((expected,),), ((ours,),)) = reference_outputs(model, feeds), session.run(None, feeds)
    assert ours == pytest.approx(expected) and reference_outputs(path, feeds)[0] == [pytest.approx(expected)]
    assert session.get_outputs()[0].type == "seq(map(int64,tensor(float)))"
    assert session.stats.fallback_nodes == 2


def test_an_unknown_domain_is_kept_and_named_when_it_must_run():
    model = parse("g (float[4] x) => (float[4] y) { a = Neg(x) b = my.Op<k = 1>(a) y = Abs(b) }")
    model.opset_import.append(helper.make_opsetid("my", 1))
    fused = onnxfuse.optimize(model).model
    assert [x for x in fused.graph.node if x.domain == "my"] == [model.graph.node[1]]
    with pytest.raises(onnxfuse.InputError, match="my:Op"):
        onnxfuse.InferenceSession(fused, "emulator").run(None, {"x": np.ones(4, np.float32)})


def many_layers(folder, count):
    body = " ".join(f"n{n} = Neg(w{n}) t{n + 1} = Add(t{n}, n{n})" for n in range(count))
    weights = {f"w{n}": random(300, seed=n) for n in range(count)}
    model = parse(f"g (float[300] t0) => (float[300] t{count}) {{ {body} }}", **weights)
    onnx.save(model, path := folder / "model.onnx", save_as_external_data=True, all_tensors_to_one_file=False)
    return path, -sum(weights.values())


def test_more_data_files_than_a_process_may_hold_open(tmp_path):
    path, _ = many_layers(tmp_path, 300)
    command = ["sh", "-c", 'ulimit -n 128 && "$@"', "-", sys.executable, "-m", "onnxfuse", "optimize", path]
    assert subprocess.run(command, capture_output=True, text=True).stderr == ""
    assert path.with_name("model.fused.onnx").exists()


def test_folded_weights_that_went_to_temporary_files_come_back(tmp_path, monkeypatch):
    for name, value in (("_KEPT_BYTES", 2000), ("_SMALLEST_BYTES", 1), ("_FILE_BYTES", 3 * mmap.PAGESIZE)):
        monkeypatch.setattr(spill, name, value)
    path, expected = many_layers(tmp_path, 9)
    onnxfuse.optimize(path).save(output := tmp_path / "out.onnx")
    assert_close(reference_outputs(output, {"t0": np.zeros(300, np.float32)}), [expected])
