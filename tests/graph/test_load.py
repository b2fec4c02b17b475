import io
import json
import os
import pickle
import zipfile
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper, numpy_helper

from onnxfuse._graph.io.load import external_files, load_model
from onnxfuse._graph.io.save import to_proto
from onnxfuse._graph.passes.simplify import normalize, simplify
from onnxfuse._support.errors import InputError
from tests.graph.models import assert_same_results, ops, parse, random, run

X = random(2, 20)


def network():
    text = """g (float[N, 20] x) => (float[N, 20] y) {
        k = Constant<value = float[1] {2}>()  t = Identity(w)  p = MatMul(x, t)  y = Mul(p, k) }"""
    return parse(text, w=random(20, 20))


def save_with_external_data(folder):
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(network(), folder / "model.onnx", save_as_external_data=True, location="weights")
    return folder / "model.onnx"


def assert_refused(source, cause):
    with pytest.raises(InputError, match=cause) as caught:
        load_model(source)
    assert "\n" not in str(caught.value)
    assert not isinstance(source, Path) or str(source) in str(caught.value)


def load_and_rewrite(source):
    model = load_model(source)
    normalize(model)
    simplify(model)
    assert_same_results(network(), model, x=X)
    return model


def test_paths_and_bytes(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(network(), path)
    assert (
        len(
            {
                to_proto(load_and_rewrite(each)).SerializeToString()
                for each in (path, str(path), path.read_bytes())
            }
        )
        == 1
    )


def test_rewriting_the_file_does_not_change_a_loaded_model(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(network(), path)
    model = load_model(path)
    path.write_bytes(bytes(path.stat().st_size))
    assert_same_results(network(), model, x=X)


def test_the_callers_proto_is_not_changed():
    proto = network()
    load_and_rewrite(proto)
    assert proto == network()


def test_the_callers_ir_model_is_not_changed_even_if_unsorted():
    proto = network()
    proto.graph.node.reverse()
    source = ir.from_proto(proto)
    before = proto.SerializeToString(), str(source)
    load_and_rewrite(source)
    assert (proto.SerializeToString(), str(source)) == before


def test_the_arrays_of_an_ir_model_are_shared():
    first = load_model(network())
    weights = [model.graph.initializers["w"].const_value.numpy() for model in (first, load_model(first))]
    assert np.shares_memory(*weights)


def test_the_callers_graphsurgeon_graph_is_not_changed():
    graph = pytest.importorskip("onnx_graphsurgeon").import_onnx(network())
    before = str(graph)
    load_and_rewrite(graph)
    assert str(graph) == before


def test_nodes_are_sorted_and_named_in_subgraphs_too():
    model = load_model(
        parse("""g (float x, bool c) => (float y) {
            [Neg] y = If(c) <then_branch = t () => (float p) { [Neg] p = Exp(o)  o = Neg(a) },
                             else_branch = e () => (float q) { q = Neg(x) }>
            a = Neg(x)
        }""")
    )
    onnx.checker.check_model(to_proto(model))
    assert [node.name for node in model.graph.all_nodes()] == ["Neg_1", "Neg", "Neg_3", "Neg_2", "Neg_4"]


def test_the_long_name_of_the_default_domain():
    proto = network()
    proto.opset_import[0].domain = proto.graph.node[2].domain = "ai.onnx"
    model = load_and_rewrite(proto)
    assert ({node.domain for node in model.graph}, model.opset_imports) == ({""}, {"": 21})


def test_ir_3_initializers_leave_the_inputs():
    text = "g (float[2] x, float[2] w) => (float[2] y) { y = Add(x, w) }"
    model = load_model(parse(text, ir_version=3, opset=8, w=random(2)))
    assert [value.name for value in model.graph.inputs] == ["x"]
    onnx.checker.check_model(to_proto(model))


def sparse(indices):
    values = numpy_helper.from_array(np.float32([5, 7]), "w")
    return helper.make_sparse_tensor(values, numpy_helper.from_array(np.int64(indices)), [2, 2])


@pytest.mark.parametrize("indices", [[1, 2], [[0, 1], [1, 0]]])
def test_sparse_initializers_and_constants_become_dense(indices):
    proto = parse("g () => (float[2, 2] y) { k = Constant()  y = Add(w, k) }")
    proto.graph.sparse_initializer.append(sparse(indices))
    proto.graph.node[0].attribute.append(helper.make_attribute("sparse_value", sparse(indices)))
    assert run(load_model(proto))[0].tolist() == [[0, 10], [14, 0]]
    assert len(proto.graph.sparse_initializer) == 1


def test_a_sparse_index_out_of_range():
    proto = parse("g () => (float[2, 2] y) { y = Neg(w) }")
    proto.graph.sparse_initializer.append(sparse([1, 4]))
    assert_refused(proto, "sparse tensor 'w' cannot be made dense")


def test_unknown_ops_load():
    text = "g (float x) => (float y) { a = SimplifiedLayerNormalization(x)  y = custom.Op(a) }"
    assert ops(load_model(parse(text, domains=["custom"]))) == ["SimplifiedLayerNormalization", "Op"]


def checkpoint():
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({}))
    return content.getvalue()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"some notes\n", "not an ONNX model"),
        (bytes(4096), "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html></html>", "HTML page"),
        (checkpoint(), "PyTorch checkpoint"),
        (pickle.dumps({}, protocol=2), "PyTorch checkpoint"),
        (b"\x14\0\0\0ORTM" + bytes(64), r"\.ort format"),
        (b'\x10\0\0\0\0\0\0\0{"w":{"dtype":1}}', "safetensors"),
        (network().SerializeToString()[:900], "truncated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_not_a_model(tmp_path, content, cause):
    (tmp_path / "file.onnx").write_bytes(content)
    assert_refused(tmp_path / "file.onnx", f"file.onnx: .*{cause}")


def test_a_missing_file_a_folder_and_another_kind_of_object(tmp_path):
    assert_refused(tmp_path / "absent.onnx", "no such file")
    assert_refused(tmp_path, "is a folder")
    assert_refused(network().graph, "not GraphProto")
    assert_refused(onnx.ModelProto(), "no graph")


def test_an_unreadable_file(tmp_path):
    (tmp_path / "loop.onnx").symlink_to("loop.onnx")
    assert_refused(tmp_path / "loop.onnx", "cannot be read")


def test_a_fused_file_cut_at_any_byte():
    text = """g (float x) => (float y) { y = ai.onnxfuse.f(x) }
        <domain: "ai.onnxfuse", opset_import: ["": 21]> f (a) => (b) { b = Neg(a) }"""
    content = parse(text, domains=["ai.onnxfuse"]).SerializeToString()
    for length in range(1, len(content)):
        assert_refused(content[:length], "truncated")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("a = Neg(y)  y = Neg(a)", "cycle through node"),
        ("y = Add(x, y)", "cycle through node"),
        (
            """y = If(x) <then_branch = t () => (float p) { p = Neg(y) },
                          else_branch = e () => (float q) { q = Neg(x) }>""",
            "cycle",
        ),
        ("y = Add(x, ghost)", "reads 'ghost', which nothing defines"),
        ("a = Neg(x)", "defines the output 'y'"),
        ("y = Neg(x)  y = Exp(x)", "'y' is redeclared"),
        ("y = Add(x)", "has 1 input, but takes 2"),
        ("y = Conv(x, x, x, x)", "has 4 inputs, but takes at most 3"),
        ('y = Add(x, "")', "lacks its required input 'B'"),
        ("y, z = Neg(x)", "has 2 outputs, but takes 1"),
        ("y = Concat(x, x)", "lacks its required attribute 'axis'"),
        ("y = Softmax<axis = 1.0>(x)", "has FLOAT for the attribute 'axis'"),
        ("y = ReduceSum<axes = [0]>(x)", "attribute 'axes', which the op does not take"),
        ("y = Constant()", "has no value"),
        ("y = custom.Op(x)", "domain 'custom', which is not imported"),
    ],
)
def test_a_malformed_graph(body, cause, caplog):
    assert_refused(parse(f"g (float x) => (float y) {{ {body} }}"), cause)
    assert not caplog.records


@pytest.mark.parametrize("name", [b"Neg", b"source", b"batch"])
def test_a_name_that_is_not_utf_8(name):
    content = parse("g (float[batch] source) => (float[batch] y) { [n] y = Neg(source) }").SerializeToString()
    assert_refused(content.replace(name, b"\xff" + name[1:]), "not UTF-8|malformed")


def test_a_function_that_calls_itself():
    text = """g (float x) => (float y) { y = local.F(x) }
        <domain: "local", opset_import: ["local": 1]> F (a) => (b) { b = local.F(a) }"""
    assert_refused(parse(text, domains=["local"]), "function 'F' calls itself")


def test_a_map_type_is_written_back_as_it_was():
    proto = parse("g (map(int64, float) x) => (seq(map(string, float)) y) { y = my.Op(x) }", domains=["my"])
    graph = to_proto(load_model(proto)).graph
    assert (graph.input, graph.output) == (proto.graph.input, proto.graph.output)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("suffix", ["onnxtxt", "textproto", "json"])
def test_a_model_in_text_form(tmp_path, suffix, encoding):
    onnx.save(network(), path := tmp_path / f"model.{suffix}")
    path.write_text(text := path.read_text(), encoding, newline="\r\n")
    assert_same_results(network(), load_model(path), x=X)
    path.write_text(text[:-20], encoding)
    assert_refused(path, "in text form, but cannot be parsed")


@pytest.mark.parametrize(
    "data", [{"raw_data": bytes(12)}, {"float_data": [1, 2, 3]}, {}, {"int64_data": [1]}]
)
def test_an_initializer_whose_data_is_short(data):
    proto = parse("g () => (float[4] y) { y = Neg(w) }")
    proto.graph.initializer.add(name="w", data_type=onnx.TensorProto.FLOAT, dims=[4], **data)
    for source in (proto, proto.SerializeToString(), ir.from_proto(proto)):
        assert_refused(source, r"tensor 'w' holds \d+ bytes, but float\[4\] needs 16")


def test_external_data_stays_mapped(tmp_path):
    path = save_with_external_data(tmp_path)
    for source in (path, ir.load(path)):
        assert external_files(load_and_rewrite(source)) == {tmp_path / "weights"}
    weight = load_model(path).graph.initializers["w"].const_value
    with (tmp_path / "weights").open("r+b") as file:
        file.write(bytes(4))
    assert weight.numpy()[0, 0] == 0
    assert external_files(load_model(network())) == set()


def test_the_links_of_a_hugging_face_cache(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "revision"
    save_with_external_data(snapshot)
    blobs.mkdir()
    for name, blob in (("model.onnx", "1a"), ("weights", "2b")):
        (snapshot / name).rename(blobs / blob)
        (snapshot / name).symlink_to(f"../../blobs/{blob}")
    assert [file.resolve() for file in external_files(load_and_rewrite(snapshot / "model.onnx"))] == [
        blobs / "2b"
    ]


def test_a_link_to_a_model_finds_the_data_beside_its_target(tmp_path):
    (tmp_path / "link.onnx").symlink_to(save_with_external_data(tmp_path / "real"))
    assert external_files(load_and_rewrite(tmp_path / "link.onnx")) == {tmp_path / "real" / "weights"}


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (Path.unlink, "'weights' is missing"),
        (lambda file: os.truncate(file, 100), "'weights' is truncated"),
        (lambda file: os.truncate(file, 0), "'weights' is truncated"),
        (lambda file: file.write_text("version https://git-lfs.github.com/spec/v1"), "Git LFS pointer"),
        (lambda file: file.symlink_to(file.rename(file.parents[1] / "moved")), "outside the model's folder"),
    ],
)
def test_damaged_external_data(tmp_path, damage, cause):
    path = save_with_external_data(tmp_path / "model")
    damage(path.with_name("weights"))
    assert_refused(path, cause)


def test_a_location_outside_the_folder(tmp_path):
    proto = onnx.load(save_with_external_data(tmp_path), load_external_data=False)
    path = tmp_path / "inner" / "model.onnx"
    path.parent.mkdir()
    for location in ("../weights", str(tmp_path / "weights")):
        proto.graph.initializer[0].external_data[0].value = location
        path.write_bytes(proto.SerializeToString())
        assert_refused(path, "outside the model's folder")


def test_external_data_needs_a_path(tmp_path):
    assert_refused(save_with_external_data(tmp_path).read_bytes(), "pass the model's path")


@pytest.mark.parametrize(
    ("node", "cause"),
    [("ConvTranspose<group = 0>(x, x)", "must be positive"), ("Cast<to = -1>(x)", "is no element type")],
)
def test_an_attribute_that_no_runtime_can_use(node, cause):
    assert_refused(parse(f"g (float[1, 1, 1] x) => (float[1, 1, 1] y) {{ y = {node} }}"), cause)


def test_a_format_version_from_far_ahead():
    (proto := network()).ir_version = 99
    assert_refused(proto, "format version 99.*upgrade onnx")


@pytest.mark.parametrize(
    ("key", "value", "cause"), [("offset", "abc", "'abc' for"), ("location", "x" * 300, "missing")]
)
def test_an_unusable_entry_for_external_data(tmp_path, key, value, cause):
    proto = onnx.load(path := save_with_external_data(tmp_path), load_external_data=False)
    next(x for x in proto.graph.initializer[0].external_data if x.key == key).value = value
    path.write_bytes(proto.SerializeToString())
    assert_refused(path, cause)


def test_json_with_its_keys_sorted(tmp_path):
    onnx.save(network(), path := tmp_path / "model.json")
    path.write_text(json.dumps(json.loads(path.read_text()), sort_keys=True))
    assert_same_results(network(), load_model(path), x=X)
