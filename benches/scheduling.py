#!/usr/bin/env python3
"""Time ringmail's scheduling beside Taskflow and oneTBB, and print the tables of docs/performance.md.

The contestants take turns, round after round, so that a change in the machine's load reaches them all. Each time is the
median over the rounds of a contestant's median, and each ratio to a peer is the median of the rounds' ratios. Use an otherwise idle machine with two cores.

    benches/scheduling.py PEERS DIR [--parts peers,scale] [--only 'random-*'] [--models FOLDER...]

The parts are:
  peers       each graph beside the peers
  workers     two workers beside `simple`, one worker and eight: on those graphs, on graphs of closures that pass real
              values, and on the models of --models
  scale       load time, run time and memory at 100,000 and 1,000,000 ops
  callers     many callers at once
  efficiency  the share of two workers' time that goes to ops, against the size of an op
"""

import argparse
import json
import math
import os
import runpy
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from fnmatch import fnmatch
from functools import cache, partial
from pathlib import Path
from typing import Any

from efficiency_chart import draw
from racing import Contestant, figure, print_table, race

ROOT = Path(__file__).resolve().parents[1]
PEERS = {"Taskflow": "taskflow", "Corun": "taskflow-corun", "oneTBB": "tbb"}
# The peers are compiled for two.
WORKERS = 2
OP_SIZES_US = [0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 25]

Options = argparse.Namespace
Rows = list[list[str]]
Shape = list[list[int]]


@cache
def shapes(peers: Path) -> dict[str, Any]:
    """The functions of the peers' shapes.py."""
    return runpy.run_path(str(peers / "shapes.py"))


def own_graph(options: Options, name: str, shape: Callable[[], Shape], ns: int = 0) -> Path:
    """The path of a graph that schedulers.sh does not write. It is kept for the next time."""
    path: Path = options.dir / "more-graphs" / f"{name}.pbtxt"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        shapes(options.peers)["write"](path.parent, name, shape(), ns)
    return path


def graphs(options: Options, *names: str) -> list[Path]:
    """The chosen graphs of schedulers.sh: those of empty ops first, and small ones before large."""

    def order(path: Path) -> tuple[int, int]:
        with path.with_suffix(".edges").open() as edges:
            ops, _, ns = map(int, edges.readline().split())
        return ns, ops

    paths = (path for path in options.dir.glob("graphs/*.pbtxt") if not names or path.stem in names)
    return sorted((path for path in paths if fnmatch(path.stem, options.only)), key=lambda path: (order(path), path))


def ours(options: Options, *flags: object) -> Contestant:
    return Contestant([options.bin, "bench", *flags, "--workers", WORKERS, "--seconds", options.seconds, "--json"])


def rivals(options: Options, graph: Path) -> list[Contestant]:
    return [Contestant([options.dir / name, graph.with_suffix(".edges"), options.seconds]) for name in PEERS.values()]


def ratio(top: float | None, bottom: float | None) -> str:
    return f"{top / bottom:.2f}" if top and bottom else "-"


def against_peers(options: Options) -> Iterator[Rows]:
    rows = [["Graph, µs", "Blocking", "Async", *PEERS, "Blocking beats the best by", "Async beats Taskflow by"]]
    for graph in graphs(options):
        blocking, awaited, peers = ours(options, graph), ours(options, graph, "--async"), rivals(options, graph)
        race(graph.stem, [blocking, awaited, *peers], options.rounds)
        medians = [figure(contestant.median()) for contestant in (blocking, awaited, *peers)]
        best = min(peers, key=lambda peer: peer.median() or math.inf)
        rows.append([graph.stem, *medians, speedup_by_round(blocking, best), speedup_by_round(awaited, peers[0])])
    yield rows


def speedup_by_round(own: Contestant, peer: Contestant) -> str:
    if own.failed or peer.failed:
        return "-"
    pairs = zip(own.reports, peer.reports, strict=True)
    speedup = statistics.median(theirs["median_us"] / mine["median_us"] for mine, theirs in pairs)
    return f"{speedup:.3f}x" if abs(speedup - 1) < 0.1 else f"{speedup:.2f}x"


def workers(options: Options) -> Iterator[Rows]:
    program = options.workers_bench or build("bench", "--no-run", "--bench", "workers")
    subjects: dict[str, list[object]] = {graph.stem: ["net", graph] for graph in graphs(options)}
    for graph in graphs(options, "chain-1000", "fan-1000", "random-1000", "random-10000"):
        subjects |= {f"{graph.stem}, {kind}": [kind, graph.with_suffix(".edges")] for kind in ("numbers", "vectors")}
    for folder in options.models:
        net = next(iter(sorted(folder.glob("*.onnx"))), folder / "predict_net.pb")
        subjects[folder.name] = ["net", net, folder / "inputs.npz", *folder.glob("init_net.pb")]
    rows = [["µs", "Two workers", "Two / `simple`", "Two / one", "Eight / two"]]
    for name, words in subjects.items():
        contestant = Contestant([program, 4 * options.seconds, *words])
        race(name, [contestant], (options.rounds + 2) // 3)
        keys = ("median_us", "over_simple", "over_one", "eight_over_two")
        rows.append([name, *(figure(contestant.median(key)) for key in keys)])
    yield rows


def scale(options: Options) -> Iterator[Rows]:
    make = shapes(options.peers)
    kinds = {"chain": make["chain"], "fan": make["fan"], "random": lambda ops: make["layered"](ops // 250, 250)}
    measures = {"Load, ms": ("load_ms", 1.0), "Run, ms": ("median_us", 1e-3), "Peak, MiB": ("peak_rss_mb", 1.0)}
    rows = [["100,000 ops, then 1,000,000", *(cell for name in measures for cell in (name, "Growth"))]]
    for kind, shape in kinds.items():
        sizes = [own_graph(options, f"{kind}-{ops}", partial(shape, ops)) for ops in (100_000, 1_000_000)]
        pair = [
            Contestant([options.bin, "bench", path, "--workers", WORKERS, "--runs", 31, "--json"]) for path in sizes
        ]
        race(kind, pair, (options.rounds + 2) // 3)
        rows.append([kind])
        for key, unit in measures.values():
            small, large = (contestant.median(key, unit) for contestant in pair)
            rows[-1] += [f"{figure(small)}, then {figure(large)}", ratio(large, small)]
    yield rows


def callers(options: Options) -> Iterator[Rows]:
    counts = (1, 2, 8, 64)
    rows = [["Runs a second, by callers", *map(str, counts)]]
    for graph in graphs(options, "single", "random-1000", "random-1000-1us"):
        for way, flags in (("blocking", []), ("async", ["--async"])):
            crowds = [ours(options, graph, *flags, "--concurrency", count) for count in counts]
            race(f"{graph.stem}, {way}", crowds, options.rounds)
            rows.append([f"{graph.stem}, {way}", *(figure(crowd.median("runs_per_s")) for crowd in crowds)])
    yield rows


def efficiency(options: Options) -> Iterator[Rows]:
    shape = shapes(options.peers)["layered"](40, 25)
    series: dict[str, list[float | None]] = {name: [] for name in ("ringmail", *PEERS)}
    for size in OP_SIZES_US:
        graph = own_graph(options, f"random-{size}us", shape.copy, round(size * 1000))
        contestants = [ours(options, graph), *rivals(options, graph)]
        race(graph.stem, contestants, options.rounds)
        for shares, time in zip(series.values(), (contestant.median() for contestant in contestants), strict=True):
            shares.append(len(shape) * size / WORKERS / time if time else None)
    chart = options.chart or options.dir / "efficiency.svg"
    chart.write_text(draw("Share of two workers' time spent in ops, on a random graph of 1,000", OP_SIZES_US, series))
    print(f"wrote {chart}", file=sys.stderr)
    body = [[name, *(f"{share:.0%}" if share else "failed" for share in shares)] for name, shares in series.items()]
    yield [["Efficiency, by µs per op", *(f"{size:g}" for size in OP_SIZES_US)], *body]


PARTS = {"peers": against_peers} | {part.__name__: part for part in (workers, scale, callers, efficiency)}


def build(*words: str) -> Path:
    """Has cargo build something, and gives the program that the last word names."""
    command = ["cargo", *words, "--message-format", "json-render-diagnostics"]
    messages = map(json.loads, subprocess.check_output(command, cwd=ROOT, text=True).splitlines())
    wanted = words[-1]
    return next(Path(it["executable"]) for it in messages if it.get("executable") and it["target"]["name"] == wanted)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peers", type=Path, help="the folder with schedulers.sh and shapes.py")
    parser.add_argument("dir", type=Path, help="where schedulers.sh has built the peers, or is to")
    parser.add_argument("--parts", default=",".join(PARTS), help="which parts to run, with commas between")
    parser.add_argument("--only", default="*", help="a pattern for the names of the peers' graphs")
    parser.add_argument("--models", type=Path, nargs="*", default=[], help="folders with a model and its inputs.npz")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=0.25, help="how long each turn is timed")
    parser.add_argument("--chart", type=Path, help="where the SVG goes, if not in DIR")
    parser.add_argument("--bin", type=Path, help="the ringmail command; by default cargo builds it")
    parser.add_argument("--workers-bench", type=Path, help="the program of workers.rs; by default cargo builds it")
    options = parser.parse_args()
    parts = options.parts.split(",")
    if unknown := [part for part in parts if part not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}; expected some of {', '.join(PARTS)}")
    for path in (options.peers / "schedulers.sh", *options.models, options.bin, options.workers_bench):
        if path and not path.exists():
            parser.error(f"{path} does not exist")

    options.dir = options.dir.resolve()
    options.bin = options.bin or build("build", "--release", "--bin", "ringmail")
    if not all((options.dir / name).exists() for name in (*PEERS.values(), "graphs")):
        wishes = {"PEERS": " ".join(PEERS.values()), "CASE_SECONDS": "0.01"}
        command = [options.peers / "schedulers.sh", options.dir, "single"]
        subprocess.run(command, env=os.environ | wishes, stdout=sys.stderr, check=True)
    for part in parts:
        for rows in PARTS[part](options):
            if len(rows) > 1:
                print_table(iter(rows))


if __name__ == "__main__":
    main()
