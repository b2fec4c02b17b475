from onnxfuse._report.text import report_text, summary_text


def test_the_summary_comes_first_and_like_rows_are_folded(report):
    assert report_text(report) == (
        "model.onnx\n"
        "  Launches        1,200 -> 4\n"
        "  Memory traffic  1.0 MB -> 512 B\n"
        "  Arithmetic      8.0 GFLOP\n"
        "  Fallbacks       1 node left to ONNX Runtime\n"
        "  Fusions         3 gemm, 1 reduce\n"
        "  Refused         3 attention\n"
        "  Simplified      7 constants folded\n"
        "  Shapes assumed  ids=1x128\n"
        "  Target          sm_80, tf32\n"
        "\n"
        "Fused ops\n"
        "  Count  Kind    First id  Traffic each  Work each\n"
        "      3  gemm    gemm_0          1.5 MB  2.0 GFLOP\n"
        "           MatMul, Add x2\n"
        "           tile 64x64\n"
        "      1  reduce  reduce_3        1.5 MB  2.0 GFLOP\n"
        "           Softmax\n"
        "           tile 64x64\n"
        "\n"
        "Not fused\n"
        "  attention not fused at /layer.0/Softmax: /layer.0/Pad reads it (and 2 more like it)\n"
        "\n"
        "Run by ONNX Runtime\n"
        "  CumSum at sum: it has no kernel\n"
    )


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
