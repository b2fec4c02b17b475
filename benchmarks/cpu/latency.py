"""Time the cpu device beside ONNX Runtime and OpenVINO, in turns and at equal threads.

    python scripts/cpu_benchmark.py ZOO [NAME...] [--threads N] [--kernels] [--memory] [--json FILE]

ZOO is the folder that zoo.py wrote. The name `product` is a 1024-cubed float32 product.
It needs the package `openvino`.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.cpu import contenders, peak
from onnxfuse._bench.timing import kernel_times
from onnxfuse._targets.cpu.runtime.cores import thread_count

ROOT = Path(__file__).resolve().parents[2]
MODELS = ["minilm", "resnet50", "bert", "vit", "whisper-encoder", "t5-encoder", "distilgpt2", "smollm2"]
ROUNDS = 11
SETTLING = 0.06  # seconds, in which the threads of the one before stop spinning


def seconds_in_turns(runs, seconds):
    """For each of `runs`, its median in each round. A turn's first run only warms the caches."""
    rounds = {name: [] for name in runs}
    for number in range(ROUNDS):
        names = list(runs)
        for name in names[number % len(names) :] + names[: number % len(names)]:
            time.sleep(SETTLING)
            runs[name]()
            marks = [time.perf_counter()]
            while len(marks) < 2 or marks[-1] - marks[0] < seconds / ROUNDS / len(runs):
                runs[name]()
                marks.append(time.perf_counter())
            rounds[name].append(statistics.median(b - a for a, b in itertools.pairwise(marks)))
    return rounds


def spread(values):
    """The median and the quartiles."""
    low, median, high = statistics.quantiles(values, n=4, method="inclusive")
    return {"median": median, "low": low, "high": high}


def measure(case, threads, seconds, shows_kernels):
    session, flops = contenders.ours(case, threads)
    runs = {"onnxfuse": lambda: session.run(None, case.feeds), **contenders.peers(case, threads)}
    case.check(runs["onnxfuse"]())
    peak_run, peak_flops = peak.arithmetic_alone(threads)
    rounds = seconds_in_turns({**runs, "peak": peak_run}, seconds)
    ours, peaks = rounds.pop("onnxfuse"), rounds.pop("peak")
    best = min(rounds, key=lambda name: statistics.median(rounds[name]))
    for x in sorted(kernel_times(session, case.feeds) if shows_kernels else (), key=lambda x: x.name):
        print(f"  {x.launches:3} x {x.microseconds:8.1f} us  {x.name} {x.extents} {x.schedule}")
    return {
        "milliseconds": {
            name: 1e3 * statistics.median(x) for name, x in {"onnxfuse": ours, **rounds}.items()
        },
        "faster_peer": best,
        "speed_up": spread([theirs / own for theirs, own in zip(rounds[best], ours, strict=True)]),
        "share_of_peak": spread([flops / own / (peak_flops / x) for own, x in zip(ours, peaks, strict=True)]),
        "peak_gigaflops": peak_flops / statistics.median(peaks) / 1e9,
    }


def peak_megabytes(case, threads):
    """Of a process that opens the model and runs it three times."""
    opening = {
        "onnxfuse": f"import onnxfuse; s = onnxfuse.InferenceSession(path, 'cpu', threads={threads})",
        "ONNX Runtime": "import onnxruntime as ort; o = ort.SessionOptions(); "
        f"o.intra_op_num_threads = {threads}; s = ort.InferenceSession(path, o, ['CPUExecutionProvider'])",
    }
    found = {}
    with tempfile.TemporaryDirectory() as folder:
        feeds = case.saved_feeds(Path(folder))
        for name, line in opening.items():
            program = (
                f"import sys, numpy; path, feeds = sys.argv[1], dict(numpy.load(sys.argv[2])); {line}; "
                "[s.run(None, feeds) for _ in range(3)]; print(open('/proc/self/status').read())"
            )
            status = subprocess.check_output(
                [sys.executable, "-c", program, case.path, feeds], cwd=ROOT, text=True
            )
            found[name] = int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
    return found


def words(figure, form):
    return f"{figure['median']:{form}} ({figure['low']:{form}} to {figure['high']:{form}})"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("zoo", type=Path)
    parser.add_argument("names", nargs="*", default=[*MODELS, "minilm-int8", "product"])
    parser.add_argument("--threads", type=int, default=thread_count(None))
    parser.add_argument("--seconds", type=float, default=10, help="for each model")
    parser.add_argument(
        "--kernels", action="store_true", help="also time each of our kernels, with a warm cache"
    )
    parser.add_argument("--memory", action="store_true", help="also measure peak memory")
    parser.add_argument("--json", type=Path)
    options, rows = parser.parse_args(), {}
    for name in options.names:
        with tempfile.TemporaryDirectory() as folder:
            case = contenders.case_named(name, options.zoo, Path(folder))
            rows[name] = row = measure(case, options.threads, options.seconds, options.kernels)
            times = ", ".join(f"{who} {x:.1f}" for who, x in row["milliseconds"].items())
            print(
                f"{name}: {words(row['speed_up'], '.2f')} times as fast as {row['faster_peer']}; "
                f"{words(row['share_of_peak'], '.0%')} of {row['peak_gigaflops']:.0f} GFLOP/s; ms: {times}",
                flush=True,
            )
            if options.memory:
                row["peak_megabytes"] = found = peak_megabytes(case, options.threads)
                print("  peak MB:", ", ".join(f"{who} {x:.0f}" for who, x in found.items()), flush=True)
    if ratios := [rows[name]["speed_up"]["median"] for name in MODELS if name in rows]:
        mean = statistics.geometric_mean(ratios)
        print(f"geometric mean over {len(ratios)} float models: {mean:.2f}, least {min(ratios):.2f}")
    if options.json:
        options.json.write_text(json.dumps(rows, indent=2) + "\n")
