import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from onnxfuse._support.errors import InputError
from onnxfuse._verify.data import golden_data
from onnxfuse._verify.tolerance import Tolerance

SIGNATURE = {"a": "tensor(int64)", "b": "tensor(int64)"}


def write_inputs(folder, *names):
    for index, name in enumerate(names):
        onnx.save_tensor(numpy_helper.from_array(np.array(index), name), folder / f"input_{index}.pb")


def test_named_tensors_go_by_name_and_unnamed_ones_by_number(tmp_path):
    write_inputs(tmp_path, "b", "a")
    assert golden_data.read_values(tmp_path, "input", SIGNATURE) == {"b": 0, "a": 1}
    write_inputs(tmp_path, "", "")
    assert golden_data.read_values(tmp_path, "input", SIGNATURE) == {"a": 0, "b": 1}


@pytest.mark.parametrize(
    ("names", "message"),
    [(["c"], "not an input"), (["a", "a"], "second file"), (["", "", ""], "no input number 2")],
)
def test_data_for_another_model_is_refused(tmp_path, names, message):
    write_inputs(tmp_path, *names)
    with pytest.raises(InputError, match=message):
        golden_data.read_values(tmp_path, "input", SIGNATURE)


@pytest.mark.parametrize("content", [b"", b"not a tensor", b"\x08\x05\x10\x01"])
def test_a_damaged_tensor_is_named(tmp_path, content):
    (tmp_path / "input_0.pb").write_bytes(content)
    with pytest.raises(InputError, match=r"input_0\.pb does not hold"):
        golden_data.read_values(tmp_path, "input", SIGNATURE)


def test_a_sequence_is_read_where_the_model_has_one(tmp_path):
    (tmp_path / "output_0.pb").write_bytes(numpy_helper.from_list([np.array(4)], "y").SerializeToString())
    assert golden_data.read_values(tmp_path, "output", {"y": "seq(tensor(int64))"}) == {"y": [4]}


def test_data_is_one_set_or_the_parent_of_several(tmp_path):
    with pytest.raises(InputError, match="no test_data_set"):
        golden_data.data_sets_named(tmp_path)
    folders = [tmp_path / f"test_data_set_{number}" for number in (2, 10)]
    for folder in folders:
        folder.mkdir()
        write_inputs(folder, "a")
    assert golden_data.data_sets_named(tmp_path) == folders
    assert golden_data.data_sets_named(folders[1]) == [folders[1]]


def test_data_json_replaces_the_defaults(tmp_path):
    folder = tmp_path / "test_data_set_0"
    assert golden_data.read_tolerance(folder) == Tolerance()
    (tmp_path / "data.json").write_text('{"rtol": 0, "model_name": "x"}')
    assert golden_data.read_tolerance(folder) == Tolerance(rtol=0, is_stated=True, is_chosen=True)


@pytest.mark.parametrize(
    "text", ["{", "[]", '{"atol": NaN}', '{"atol": 1e999}', '{"rtol": -1}', '{"rtol": "1"}']
)
def test_a_tolerance_that_means_nothing_is_refused(tmp_path, text):
    (tmp_path / "data.json").write_text(text)
    with pytest.raises(InputError, match=r"data\.json"):
        golden_data.read_tolerance(tmp_path)


def test_a_tree_is_searched_without_its_hidden_folders_or_loops(tmp_path):
    with pytest.raises(InputError, match=r"no \.onnx file"):
        golden_data.find_models(tmp_path)
    paths = [tmp_path / name for name in ("a/b/model.onnx", "c/net.ONNX", ".venv/model.onnx")]
    for path in paths:
        path.parent.mkdir(parents=True)
        path.touch()
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    assert golden_data.find_models(tmp_path) == paths[:2]
