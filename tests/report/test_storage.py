import os

import pytest

from onnxfuse._report.storage import looks_like_report, newest_report, read_report
from onnxfuse._support.errors import InputError
from onnxfuse._support.json_files import json_bytes


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_report_survives_a_shell_that_recodes_it(report, tmp_path, encoding):
    report["model"] = "modèle.onnx"
    path = tmp_path / "saved.txt"
    path.write_bytes(json_bytes(report).decode("ascii").replace("\n", "\r\n").encode(encoding))
    assert looks_like_report(path)
    assert read_report(path) == report


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda report: report.update(format_version=2), "upgrade onnxfuse"),
        (lambda report: report.pop("format_version"), "not a report"),
        (lambda report: report["summary"].pop("flops"), r"report\.summary\.flops is missing"),
        (lambda report: report["summary"].update(flops=True), "flops is not a count"),
        (lambda report: report["summary"].update(flops=-1), "flops is not a count"),
        (lambda report: report["fused_ops"][1].update(nodes=["x"]), r"\[1\]\.nodes\[0\] is not an object"),
        (lambda report: report["assumptions"]["shapes"].update(ids="1x2"), "shapes.ids is not a list"),
    ],
)
def test_a_damaged_report_is_refused_with_the_place(report, tmp_path, damage, message):
    damage(report)
    (tmp_path / "x.json").write_bytes(json_bytes(report))
    with pytest.raises(InputError, match=message):
        read_report(tmp_path / "x.json")


@pytest.mark.parametrize("content", [b"", b'{"format_ver', b"\xff\xff\xfe", b"[]", b"[" * 100_000], ids=len)
def test_other_files_are_not_reports(tmp_path, content):
    (tmp_path / "x.json").write_bytes(content)
    with pytest.raises(InputError, match="is not a report"):
        read_report(tmp_path / "x.json")


def test_the_newest_report_is_chosen_by_its_time(tmp_path):
    with pytest.raises(InputError, match="name a model"):
        newest_report(tmp_path)
    for name, time in (("a.report.json", 2000), ("b.report.json", 1000), ("other.json", 3000)):
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (time, time))
    assert newest_report(tmp_path).name == "a.report.json"
