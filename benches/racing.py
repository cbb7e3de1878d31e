"""What the comparisons share: contestants that take turns, and Markdown tables of their times."""

import argparse
import json
import statistics
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

THREADS = 2


@dataclass
class Contestant:
    """A command that prints a JSON line of timings, and what it has printed so far."""

    command: Sequence[object]
    reports: list[dict[str, float]] = field(default_factory=list)
    failed: bool = False

    def run(self) -> None:
        if self.failed:
            return
        words = [str(word) for word in self.command]
        try:
            done = subprocess.run(words, capture_output=True, text=True, errors="replace", check=True, timeout=600)
            report = json.loads(done.stdout.splitlines()[-1])
        except (OSError, subprocess.SubprocessError, ValueError, IndexError) as error:
            self.failed = True
            print(f"failed: {error}\n{str(getattr(error, 'stderr', ''))[-300:]}", file=sys.stderr)
            return
        if "median_ms" in report:
            report["median_us"] = report["median_ms"] * 1000
        self.reports.append(report)

    def median(self, key: str = "median_us", scale: float = 1) -> float | None:
        values = [report[key] for report in self.reports if report.get(key) is not None]
        return statistics.median(values) * scale if values and not self.failed else None


def add_options(parser: argparse.ArgumentParser, seconds: float = 1) -> None:
    parser.add_argument("--bin", type=Path, default=Path(__file__).resolve().parents[1] / "target/release/ringmail")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=seconds, help="how long each turn is timed")


def bench(args: argparse.Namespace, *flags: object, workers: int = THREADS) -> Contestant:
    """`ringmail bench`, under the options of `add_options`."""
    return Contestant([args.bin, "bench", *flags, "--workers", workers, "--seconds", args.seconds, "--json"])


def built(*target: str) -> Path:
    """Builds an example or a benchmark of the library, and gives the program."""
    command = ["cargo", "build", "--release", "--message-format=json-render-diagnostics", *target]
    messages = subprocess.check_output(command, cwd=Path(__file__).parent, text=True).splitlines()
    programs = [json.loads(message).get("executable") for message in messages]
    return next(Path(program) for program in programs if program and Path(program).name.startswith(target[-1]))


def race(name: str, contestants: Sequence[Contestant], rounds: int) -> None:
    for number in range(rounds):
        print(f"{name}: round {number + 1} of {rounds}", file=sys.stderr)
        first = number % len(contestants)
        for contestant in (*contestants[first:], *contestants[:first]):
            contestant.run()


def figure(value: float | None) -> str:
    if value is None:
        return "failed"
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def speedup(ours: Contestant, *peers: Contestant) -> str:
    """How many times as fast we are as the best of the peers."""
    time = ours.median()
    best = min((peer_time for peer in peers if (peer_time := peer.median()) is not None), default=None)
    return f"{best / time:.2f}x" if time and best is not None else "-"


def print_table(rows: Iterator[list[str]]) -> None:
    header, *body = rows
    for row in [header, ["---", *["---:"] * (len(header) - 1)], *body]:
        print("| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |")
    print(flush=True)
