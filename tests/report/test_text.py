from rich.cells import cell_len

from onnxfuse._report.commands import Commands
from onnxfuse._report.profile import Profile
from onnxfuse._report.render.lines import plain_text
from onnxfuse._report.render.text import report_lines, summary_lines


def report_text(report, width=None):
    return plain_text(report_lines(Profile(report), Commands.of(report)), width)


def summary_text(report):
    return plain_text(summary_lines(Profile(report)))


def test_the_summary_comes_first_and_like_rows_are_folded(report):
    report["summary"] |= {"peak_bytes_before": 4000, "peak_bytes_after": 6000}
    report["refusals"].append({"kind": "gemm + reduce", "node": "norm", "reason": "too wide", "bytes": 2000})
    expected = """\
model.onnx
  Time              440 us, estimated for the A100
  Launches          1,200 -> 4         300.0x fewer
  Memory traffic    1.0 MB -> 512 B    1,953.1x less
  Peak activations  4.0 kB -> 6.0 kB   1.5x more
  Costliest          72%  /layer.0/MatMul and 2 like it
                     24%  /layer.3/Softmax
                    4.5%  The nodes in ONNX Runtime
  Fallbacks         1 node left to ONNX Runtime: 1 CumSum
  Shapes assumed    ids=1x128

What would save most time
   up to 90%  Quantize the layers that can bear it. SAMPLES is a folder of real inputs as .npz
              files, and ORIGINAL.onnx the model before fusion.
              onnxfuse optimize ORIGINAL.onnx -o model.auto.fused.onnx --precision auto --data SAMPLES --min-cosine 0.999
   up to 87%  Multiply in float16, and check that the outputs bear it.
              onnxfuse optimize model.onnx -o model.fp16.fused.onnx --precision fp16 --verify
  about 4.5%  1 node in ONNX Runtime: CumSum at sum. Export it without that feature, or do it
              outside the model.
              onnxfuse report model.onnx --explain sum

Fused ops, by their estimated time
  Rank    Time  Share  Count              Node
     1  315 us    72%      3  ##########  /layer.0/MatMul
        gemm_0: MatMul, Add x2
        98% of the float peak; 1.5 MB and 2.0 GFLOP each; tile 64x64
     2  105 us    24%      1  ###         /layer.3/Softmax
        reduce_3: Softmax
        98% of the float peak; 1.5 MB and 2.0 GFLOP; tile 64x64

Run by ONNX Runtime, by its estimated time
  20.0 us (4.5%)  CumSum at sum: it has no kernel
                  Export it without that feature, or do it outside the model.
                  onnxfuse report model.onnx --explain sum

Not fused, by the estimated time that it costs
  15.0 us (3.4%)  attention not fused at /layer.0/Softmax: /layer.0/Pad reads it (and 2 more like
                  it)
                  Export it as MatMul, Softmax over the keys and MatMul, with only pointwise ops
                  between.
                  onnxfuse report model.onnx --explain /layer.0/Softmax
  2.50 us (0.6%)  gemm + reduce not fused at norm: too wide
                  Nothing is needed: it is an ordinary boundary between two kernels.

Summary
  Fusions           3 gemm, 1 reduce
  Refused           3 attention, 1 gemm + reduce
  Simplified        7 constants folded
  Arithmetic        8.0 GFLOP
  Target            sm_80, tf32

To measure these times: onnxfuse bench model.onnx
"""  # noqa: E501
    assert report_text(report, 100) == expected


def test_folding_to_a_width_loses_no_word(report):
    report["refusals"][0]["reason"] = "\u6a21\u578b and " * 30
    folded = report_text(report, 80)
    assert max(cell_len(x) for x in folded.splitlines() if "onnxfuse " not in x) <= 80  # commands stay whole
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
