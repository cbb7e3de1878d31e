#!/usr/bin/env python3
"""Time ringmail beside ONNX Runtime on two threads, and print Markdown tables.

MODELS has a folder for each model, with model.onnx and one or more inputs*.npz. Run this with a Python that has
onnxruntime and numpy, with rustc on the path, on an otherwise idle Linux machine.

    benches/models.py PEERS MODELS
    benches/models.py PEERS MODELS --only 'resnet18*' --rounds 1 --usual-settings

A short trial of each of ONNX Runtime's settings finds its best for latency and its best for throughput. The contestants
then take turns, each in a fresh process. Figures are medians over the rounds, and ratios are medians of each round's
ratio, with values above 1 in ringmail's favour. Load times include reading the file. ONNX Runtime's peak memory is
given less what Python held before the model was loaded. The share of peak counts the multiplications and additions
of the model's products and direct convolutions, so Winograd's method can take it past 100%.
"""

import argparse
import importlib
import json
import math
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from racing import THREADS, Contestant, add_options, bench, figure, print_table, race

# Intra-op threads, inter-op threads and callers.
Setting = tuple[int, int, int]
USUAL_SETTINGS: tuple[Setting, Setting] = ((THREADS, 1, 1), (1, 1, THREADS))
TRIAL_SECONDS = 0.5
MEASURE = """
import pathlib, sys
sys.path.insert(0, sys.argv[1])
from onnxruntime_bench import measure
measure(pathlib.Path(sys.argv[2]), *map(int, sys.argv[3:6]), float(sys.argv[6]))
"""


def peer(args: argparse.Namespace, inputs: Path, setting: Setting, seconds: float) -> Contestant:
    return Contestant([sys.executable, "-B", "-c", MEASURE, args.peers, inputs, *setting, seconds])


def best_settings(args: argparse.Namespace, name: str, inputs: Path) -> tuple[Setting, Setting]:
    """ONNX Runtime's settings with the least latency and with the most throughput."""
    if args.usual_settings:
        return USUAL_SETTINGS
    settings: list[Setting] = importlib.import_module("onnxruntime_bench").SETTINGS
    trials = {setting: peer(args, inputs, setting, TRIAL_SECONDS) for setting in settings}
    race(f"{name}, settings", list(trials.values()), 1)
    return (
        min(settings, key=lambda setting: trials[setting].median() or math.inf),
        max(settings, key=lambda setting: trials[setting].median("runs_per_s") or 0),
    )


def count_flops(inputs: Path, scratch: Path) -> int:
    """The operations in one run's products and convolutions, from the shapes in ONNX Runtime's profile."""
    numpy, runtime = importlib.import_module("numpy"), importlib.import_module("onnxruntime")
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # Packed weights would be missing from the profile.
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.enable_profiling, options.profile_file_prefix = True, str(scratch / "profile")
    session = runtime.InferenceSession(inputs.with_name("model.onnx"), options, providers=["CPUExecutionProvider"])
    session.run(None, dict(numpy.load(inputs)))
    total = 0
    for event in json.loads(Path(session.end_profiling()).read_text()):
        node = event.get("args", {})
        if node.get("op_name") not in ("Conv", "ConvTranspose", "Gemm", "MatMul", "MatMulInteger"):
            continue
        tensors = node["input_type_shape"][:2] + node["output_type_shape"]
        first, second, result = (shape for tensor in tensors for shape in tensor.values())
        if node["op_name"].startswith("Conv"):
            total += math.prod(result if node["op_name"] == "Conv" else first) * math.prod(second[1:])
        else:
            total += math.prod(first) * result[1] if node["op_name"] == "Gemm" else math.prod(result) * first[-1]
    return 2 * total


def compile_peak(scratch: Path) -> Path:
    source, program = Path(__file__).resolve().parent / "peak/flops.rs", scratch / "flops"
    subprocess.run(["rustc", "--edition=2024", "-O", source, "-o", program], check=True)
    return program


def values(contestant: Contestant, key: str) -> list[float]:
    """A figure from each round, or none if the contestant failed."""
    return [] if contestant.failed else [report[key] for report in contestant.reports]


def middle(figures: list[float], scale: float = 1) -> str:
    return figure(statistics.median(figures) * scale if figures else None)


def ratio(above: list[float], below: list[float], form: str = "{:.2f}x") -> str:
    ratios = [top / bottom for top, bottom in zip(above, below) if bottom]
    return form.format(statistics.median(ratios)) if ratios else "-"


@dataclass
class Rows:
    """One input set's row of each table."""

    speed: list[str]
    costs: list[str]


HEADERS = Rows(
    [
        *("model", "ringmail ms", "ONNX Runtime ms", "latency", "ringmail runs/s", "ONNX Runtime runs/s", "throughput"),
        *("two workers on one", "peak GFLOP/s", "share of peak"),
    ],
    [
        *("model", "ringmail load ms", "ONNX Runtime load ms", "load", "ringmail MiB", "ONNX Runtime MiB", "memory"),
        "its settings (intra, inter, callers)",
    ],
)


def compare(args: argparse.Namespace, name: str, inputs: Path, flops: int, peak_program: Path) -> Rows:
    settings = best_settings(args, name, inputs)
    quick, busy = (peer(args, inputs, setting, args.seconds) for setting in settings)
    model = (inputs.with_name("model.onnx"), "--input", inputs)
    ours, alone = bench(args, *model), bench(args, *model, workers=1)
    crowded = bench(args, *model, "--concurrency", max(THREADS, settings[1][2]))
    peak = Contestant([peak_program, THREADS])
    race(name, [quick, ours, peak, alone, crowded, busy], args.rounds)

    times, their_times = values(ours, "median_us"), values(quick, "median_us")
    rates, their_rates = values(crowded, "runs_per_s"), values(busy, "runs_per_s")
    loads, their_loads = values(ours, "load_ms"), values(quick, "load_ms")
    sizes = values(ours, "peak_rss_mb")
    their_sizes = [top - base for top, base in zip(values(quick, "peak_rss_mb"), values(quick, "base_rss_mb"))]
    gflops = values(peak, "gflops")
    return Rows(
        [
            *(name, middle(times, 1e-3), middle(their_times, 1e-3), ratio(their_times, times)),
            *(middle(rates), middle(their_rates), ratio(rates, their_rates), ratio(values(alone, "median_us"), times)),
            *(middle(gflops), ratio([flops / time / 1e3 for time in times], gflops, "{:.0%}")),
        ],
        [
            *(name, middle(loads), middle(their_loads), ratio(their_loads, loads)),
            *(middle(sizes), middle(their_sizes), ratio(their_sizes, sizes), " and ".join(map(str, settings))),
        ],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peers", type=Path, help="the folder with onnxruntime_bench.py")
    parser.add_argument("models", type=Path, help="the folder of models")
    parser.add_argument("--usual-settings", action="store_true", help="skip the trial of ONNX Runtime's settings")
    add_options(parser, "models, with their input set as in minilm_8x128")
    args = parser.parse_args()
    for path in (args.peers / "onnxruntime_bench.py", args.models, args.bin):
        if not path.exists():
            parser.error(f"{path} does not exist")
    sets = {path.parent.name + path.stem.removeprefix("inputs"): path for path in args.models.glob("*/inputs*.npz")}
    names = sorted(name for name in sets if fnmatch(name, args.only))
    if not names:
        parser.error(f"{args.models} has no NAME/inputs*.npz that matches {args.only}")
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(args.peers))

    with tempfile.TemporaryDirectory() as folder:
        peak_program = compile_peak(Path(folder))
        rows = [compare(args, name, sets[name], count_flops(sets[name], Path(folder)), peak_program) for name in names]
    print_table(row.speed for row in [HEADERS, *rows])
    print_table(row.costs for row in [HEADERS, *rows])
    if any("failed" in row.speed + row.costs for row in rows):
        sys.exit(1)


if __name__ == "__main__":
    main()
