"""A built library in stock ONNX Runtime."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

from onnxfuse import InputError
from onnxfuse._bench import bench
from onnxfuse._cli import main
from tests.build.support import ONE_TARGET, assert_right, built, linear, op_types, opened, options_for
from tests.support import assert_close, parse, random, reference_outputs


@pytest.fixture(scope="module")
def deployed(tmp_path_factory):
    """For this machine's kind, with all its instruction sets."""
    built(linear(), folder := tmp_path_factory.mktemp("linear"), platform=None)
    return folder


def test_it_runs_any_size_on_kernels_alone(deployed):
    assert op_types(deployed) == ["RegisterTheLibraryThatWasBuiltWithThisModel"]
    session = opened(deployed)
    for rows in (1, 5, 0, 3000, 5):
        assert_right(session, linear(), M=rows)


def test_threads_share_a_session_and_get_the_same_bits(deployed):
    alone, session = opened(deployed, options_for(deployed / "libmodel.so", threads=1)), opened(deployed)
    feeds = [{"x": random(rows, 40)} for rows in (1, 700, 33, 2000)]
    expected = [alone.run(None, x)[0] for x in feeds]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda x: session.run(None, x)[0], feeds * 50))
    assert all(map(np.array_equal, results, expected * 50))


def test_two_models_share_one_set_of_options(deployed, tmp_path):
    built(linear(seed=1), tmp_path)
    options = options_for(deployed / "libmodel.so", tmp_path / "libmodel.so")
    assert_right(opened(deployed, options), linear(), M=3)
    assert_right(opened(tmp_path, options), linear(seed=1), M=3)
    with pytest.raises(Exception, match="RegisterTheLibraryThatWasBuiltWithThisModel"):
        opened(tmp_path, options_for(deployed / "libmodel.so"))


def test_a_library_may_be_registered_twice_and_so_may_a_copy(deployed, tmp_path):
    copy = shutil.copytree(deployed, tmp_path / "copy")
    options = options_for(deployed / "libmodel.so", deployed / "libmodel.so", copy / "libmodel.so")
    assert_right(session := opened(copy, options), linear(), M=3)
    # These have the first options' entries, and need the library again.
    (later := session.get_session_options()).register_custom_ops_library(str(deployed / "libmodel.so"))
    assert_right(opened(deployed, later), linear(), M=3)


def test_damaged_weights_are_refused_on_load(tmp_path):
    built(linear(), tmp_path)
    content = bytearray((data := tmp_path / "model.onnx.data").read_bytes())
    # Two words trade places, which leaves a plain sum as it was.
    content[64:68], content[68:72] = content[68:72], content[64:68]
    data.write_bytes(content)
    with pytest.raises(Exception, match="the weights are damaged"):
        opened(tmp_path)


def test_a_moved_folder_still_runs(deployed, tmp_path):
    assert_right(opened(shutil.copytree(deployed, tmp_path / "elsewhere")), linear(), M=2)


def test_names_types_and_metadata_are_kept(tmp_path):
    model = parse("""g (float[N] x, float[1] gain) => (float[N] y, int64[1] count, float[N] again) {
        y = Mul(x, gain) count = Shape(x) again = Identity(y) }""")
    name = 'x"\\\n*/ ??/ %s é'
    model.graph.input[0].name = model.graph.node[0].input[0] = model.graph.node[1].input[0] = name
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([2]), "gain"))
    onnx.helper.set_model_props(model, {"labels": "cat,dog"})
    built(model, tmp_path)
    session, saved = opened(tmp_path), onnx.load(tmp_path / "model.onnx")
    assert (saved.graph.input, saved.graph.output) == (model.graph.input, model.graph.output)
    assert session.get_modelmeta().custom_metadata_map["labels"] == "cat,dog"
    assert_right(session, model, N=9)
    assert_right(session, model, {"gain": np.float32([5])}, N=9)


def test_weights_that_are_listed_as_inputs_are_packed_and_cannot_be_fed(tmp_path):
    model = linear()
    model.graph.input.append(onnx.helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, [40, 24]))
    assert built(model, tmp_path).frozen_inputs == ["w"]
    assert_right(session := opened(tmp_path), model, M=2)
    with pytest.raises(Exception, match="Invalid input name: w"):
        session.run(None, {"x": random(2, 40), "w": random(40, 24)})


def test_a_cache_may_be_empty_and_may_be_bound_as_its_own_output(tmp_path):
    model = parse("""g (float[2, P] past, float[2, S] x) => (float[2, T] present) {
        n = Neg(x) present = Concat<axis = 1>(past, n) }""")
    built(model, tmp_path)
    assert op_types(tmp_path) == ["RegisterTheLibraryThatWasBuiltWithThisModel"]
    session = opened(tmp_path)
    for past, length in ((0, 3), (4, 1), (4, 0), (0, 0)):
        assert_right(session, model, P=past, S=length)
    memory, feeds = np.zeros(2 * 41, np.float32), {"past": random(2, 40), "x": random(2, 1)}
    memory[:80] = feeds["past"].ravel()
    binding = session.io_binding()
    binding.bind_input("past", "cpu", 0, np.float32, [2, 40], memory.ctypes.data)
    binding.bind_cpu_input("x", feeds["x"])
    binding.bind_output("present", "cpu", 0, np.float32, [2, 41], memory.ctypes.data)
    session.run_with_iobinding(binding)
    assert_close([memory.reshape(2, 41)], reference_outputs(model, feeds))


def test_fallbacks_and_control_flow_stay_onnx_runtime_s(tmp_path):
    model = parse("""g (float[N] x, int64 trips) => (float[1, ?] y, float[N] z) {
        r = Relu(x) places = NonZero(r) f = Cast<to = 1>(places) y = Neg(f)
        z = Loop(trips, , r) <body = b (int64 i, bool c, float[N] v) => (bool d, float[N] w) {
            d = Identity(c) w = Add(v, r) }> }""")
    result = built(model, tmp_path)
    assert ([x.op_type for x in result.fallbacks], result.has_c_api) == (["NonZero"], False)
    assert any(x.graph is not result.partitions[0].graph for x in result.partitions)
    session = opened(tmp_path)
    for x, trips in ((random(50), 3), (-np.ones(7, np.float32), 0), (random(0), 1)):
        assert_right(session, model, {"x": x, "trips": np.array(trips)})


def test_an_index_out_of_range_is_an_error_and_the_session_goes_on(tmp_path):
    model = parse("g (int64[N] i) => (float[N, 8] y) { y = Gather(table, i) }", table=random(9, 8))
    built(model, tmp_path)
    with pytest.raises(Exception, match="out of range"):
        (session := opened(tmp_path)).run(None, {"i": np.array([3, 9])})
    assert_right(session, model, N=5)


def test_a_model_of_a_new_opset_declares_only_what_is_left_of_it(tmp_path):
    built(parse("g (float[N] x) => (float[N] y) { y = Neg(x) }", opset=23), tmp_path)
    saved = onnx.load(tmp_path / "model.onnx")
    assert (saved.ir_version, {x.domain: x.version for x in saved.opset_import}[""]) == (9, 17)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["model.onnx", "-o", "."], "will not overwrite"),
        (["model.onnx", "-o", "model.onnx"], "not a folder"),
        (["model.onnx", "-o", "out", "--name", "a-b"], "C functions"),
        (["model.onnx", "-o", "out", "--name", "device"], "clashes"),
        (["model.onnx", "-o", "out", "--arch", "sm_80"], "--device cuda"),
        (["model.onnx", "-o", "out", "--shape", "z=1"], "the inputs are 'x'"),
        (["missing.onnx", "-o", "out"], "missing.onnx"),
    ],
)
def test_bad_usage_gets_one_line_and_leaves_nothing(arguments, words, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    onnx.save(linear(), "model.onnx")
    assert main(["build", *arguments]) == 2
    assert words in (complaint := capfd.readouterr().err) and complaint.count("\n") == 1
    assert [x.name for x in tmp_path.iterdir()] == ["model.onnx"]
    assert onnx.load("model.onnx") == linear()


def test_building_again_replaces_every_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    target = ["--target", ONE_TARGET] if ONE_TARGET else []
    for seed in (0, 1):
        onnx.save(linear(seed), "linear.onnx")
        assert main(["build", "linear.onnx", "-o", "a/b", "--no-time", *target]) == 0
    assert {x.name for x in Path("a/b").iterdir()} == {
        "model.onnx",
        "model.onnx.data",
        "libmodel.so",
        "model.h",
    }
    assert_right(opened(tmp_path / "a/b"), linear(1), M=2)


@pytest.mark.parametrize("is_ours", [True, False])
def test_a_build_without_a_c_api_removes_an_earlier_header_and_no_other(deployed, is_ours, tmp_path):
    (header := tmp_path / "model.h").write_text((deployed / "model.h").read_text() if is_ours else "int own;")
    built(parse("g (float[N] x) => (int64[1, ?] y) { r = Relu(x) y = NonZero(r) }"), tmp_path)
    assert header.exists() != is_ours


def test_an_input_of_unknown_rank_needs_a_shape(tmp_path):
    model = parse("g (float[N] x) => (float[N] y) { y = Neg(x) }")
    model.graph.input[0].type.tensor_type.ClearField("shape")
    with pytest.raises(InputError, match="--shape gives the rank of 'x'"):
        built(model, tmp_path)


@pytest.mark.parametrize(
    ("theirs", "words"), [(3.0, "Here it is 1.50 times"), (1.0, "slower here: 0.50 times")]
)
def test_a_build_says_its_speed_and_warns_if_it_is_slower(theirs, words, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(bench, "interleaved_microseconds", lambda runs, seconds: [[2.0] * 5, [theirs] * 5])
    onnx.save(linear(), "linear.onnx")
    assert main(["build", "linear.onnx", "-o", "out", *(["--target", ONE_TARGET] if ONE_TARGET else [])]) == 0
    assert words in capfd.readouterr()[theirs < 2]


def test_a_loop_that_does_not_end_on_made_up_inputs_is_not_timed(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("onnxfuse._cli.commands.build._MOST_SECONDS_FOR_A_RUN", 0.2)
    text = """g (float[4] x) => (float[4] y) {
        y = Loop(, yes, x) <body = l (int64 i, bool go, float[4] v) => (bool on, float[4] r) {
            on = Identity(go)  r = Cos(v) }>
    }"""
    onnx.save(parse(text, yes=np.array(True)), "loop.onnx")
    assert main(["build", "loop.onnx", "-o", "out", *(["--target", ONE_TARGET] if ONE_TARGET else [])]) == 0
    assert "a run had not ended" in capfd.readouterr().err


def test_a_build_that_cannot_run_here_says_that_its_speed_is_unknown(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    onnx.save(linear(), "linear.onnx")
    assert (
        main(["build", "linear.onnx", "-o", "out", "--target", "aarch64" if ONE_TARGET else "x86-64-v3"]) == 0
    )
    assert "its speed is unknown" in capfd.readouterr().err
