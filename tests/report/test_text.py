from rich.cells import cell_len

from onnxfuse._report.render.lines import plain_text
from onnxfuse._report.render.text import report_lines, summary_lines


def report_text(report, width=None):
    return plain_text(report_lines(report), width)


def summary_text(report):
    return plain_text(summary_lines(report))


def test_the_summary_comes_first_and_like_rows_are_folded(report):
    report["summary"] |= {"peak_bytes_before": 4000, "peak_bytes_after": 6000}
    report["refusals"].append({"kind": "gemm + reduce", "node": "norm", "reason": "too wide", "bytes": 2000})
    assert report_text(report) == (
        "model.onnx\n"
        "  Launches          1,200 -> 4         300.0x fewer\n"
        "  Memory traffic    1.0 MB -> 512 B    1,953.1x less\n"
        "  Peak activations  4.0 kB -> 6.0 kB   1.5x more\n"
        "  Fallbacks         1 node left to ONNX Runtime: 1 CumSum\n"
        "  Fusions           3 gemm, 1 reduce\n"
        "  Refused           3 attention, 1 gemm + reduce\n"
        "  Simplified        7 constants folded\n"
        "  Arithmetic        8.0 GFLOP\n"
        "  Shapes assumed    ids=1x128\n"
        "  Target            sm_80, tf32\n"
        "\n"
        "Fused ops, by their share of the traffic\n"
        "  Count  First id  Traffic each  Work each  Share\n"
        "      3  gemm_0          1.5 MB  2.0 GFLOP    75% ############\n"
        "           MatMul, Add x2\n"
        "           tile 64x64\n"
        "      1  reduce_3        1.5 MB  2.0 GFLOP    25% ####\n"
        "           Softmax\n"
        "           tile 64x64\n"
        "\n"
        "Not fused, by the traffic that it costs\n"
        "  2.0 kB  gemm + reduce not fused at norm: too wide\n"
        "          attention not fused at /layer.0/Softmax: /layer.0/Pad reads it (and 2 more like it)\n"
        "\n"
        "Run by ONNX Runtime, by its traffic\n"
        "  CumSum at sum: it has no kernel\n"
    )


def test_folding_to_a_width_loses_no_word(report):
    report["refusals"][0]["reason"] = "\u6a21\u578b and " * 30
    folded = report_text(report, 80)
    assert max(map(cell_len, folded.splitlines())) <= 80
    assert folded.split() == report_text(report).split()


def test_reasons_that_differ_in_more_than_a_layer_number_stay_apart(report):
    reasons = ["it is int8", "it is int64", "its head size is 3", "its head size is 512"]
    report["refusals"] = [{"kind": "attention", "node": "n", "reason": reason} for reason in reasons]
    assert report_text(report).count("attention not fused") == 4


def test_the_summary_admits_when_nothing_was_fused(report):
    assert "fused:" not in summary_text(report)
    report["fused_ops"] = report["fused_ops"][-1:]
    assert "No two nodes were fused" in summary_text(report)
    report["fused_ops"] = []
    assert "Nothing was fused" in summary_text(report)


def test_guessed_figures_are_called_estimates(report):
    report["assumptions"]["exact"] = False
    assert "estimates" in summary_text(report)


def test_names_from_a_model_cannot_drive_the_terminal(report):
    report["fallbacks"][0]["node"] = "\x1b[2J\n\u202e\ud800é"
    assert r"CumSum at \x1b[2J\n\u202e\ud800é: it has" in report_text(report)
