import copy

import pytest

from onnxfuse._report.comparison import compare


def changes(report, older):
    return [(x.title, x.repeats, x.changes) for x in compare(report, older, "old").rows]


def test_an_export_that_only_renames_and_renumbers_changes_nothing(report):
    report["fused_ops"][1]["flops"] *= 2
    newer = copy.deepcopy(report)
    for number, op in enumerate(newer["fused_ops"]):
        op["id"] = f"other_{number}"
        for node in op["nodes"]:
            node["name"] = f"/layer.{number + 1}/{node['op_type']}"
    comparison = compare(newer, report, "old")
    assert (comparison.rows, comparison.unchanged) == ([], 5)


def test_equal_layers_that_change_alike_are_one_row_and_the_largest_change_comes_first(report):
    newer = copy.deepcopy(report)
    for op, old in zip(newer["fused_ops"][:3], report["fused_ops"], strict=False):
        op |= {"id": op["id"] + "x", "arithmetic": "8-bit", "bytes": 500_000}
        op["nodes"].append({"name": op["id"], "op_type": "QuantizeLinear"})
        old["arithmetic"] = "tf32"
    newer["fallbacks"] = []
    assert changes(newer, report) == [
        ("/layer.0/MatMul", 3, "gains QuantizeLinear; arithmetic tf32 -> 8-bit; traffic 1.5 MB -> 500.0 kB"),
        ("sum", 1, "gone in ONNX Runtime: CumSum"),
    ]
    rows = compare(newer, report, "old").rows
    assert rows[0].after < rows[0].before and rows[0].cells[2].startswith("-")


def test_a_node_that_falls_back_is_followed(report):
    newer = copy.deepcopy(report)
    newer["fused_ops"].pop()
    newer["fallbacks"].append({"node": "/layer.3/Softmax", "op_type": "Softmax", "reason": "x"})
    assert changes(newer, report) == [("/layer.3/Softmax", 1, "now in ONNX Runtime")]
    assert changes(report, newer) == [("/layer.3/Softmax", 1, "now a fused reduce")]


def measured(report, *microseconds):
    report = copy.deepcopy(report) | {
        "measurement": {"nanoseconds": 1000 * sum(microseconds), "other_nanoseconds": 0}
    }
    for op, time in zip(report["fused_ops"], microseconds, strict=True):
        op["measured_nanoseconds"] = 1000 * time
    return report


def test_a_measurement_is_set_only_against_a_measurement(report):
    comparison = compare(measured(report, 900, 900, 900, 900), report, "old")
    assert (
        comparison.rows == [] and comparison.basis.startswith("estimated") and not comparison.totals[0].change
    )


@pytest.mark.parametrize(("time", "expected"), [(105, []), (150, [("/layer.3/Softmax", 1, "")])])
def test_a_measured_time_counts_as_changed_only_beyond_noise(report, time, expected):
    assert changes(measured(report, 100, 100, 100, time), measured(report, 100, 100, 100, 100)) == expected


def test_what_an_earlier_release_did_not_count_is_no_change(report):
    ops = [x | {"instructions": 10**10, "nanoseconds": 1} for x in report["fused_ops"]]
    comparison = compare(report | {"fused_ops": ops}, report, "old")
    assert comparison.rows == [] and not comparison.totals[0].change


def test_other_shapes_are_pointed_out(report):
    older = report | {"assumptions": report["assumptions"] | {"shapes": {"ids": [8, 128]}}}
    assert compare(report, older, "old").caveats == ["The shapes differ: ids=8x128 -> ids=1x128."]
