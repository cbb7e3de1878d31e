#!/usr/bin/env python3
"""Time ringmail's scheduling beside Taskflow and oneTBB, and print Markdown tables."""

import argparse
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path

from racing import Contestant, figure, print_table, race, speedup

SCHEDULERS = {"Taskflow": "taskflow", "Taskflow corun": "taskflow-corun", "oneTBB": "tbb"}


def bench(args: argparse.Namespace, *flags: object) -> Contestant:
    # The peers are compiled for two workers.
    return Contestant([args.bin, "bench", *flags, "--workers", 2, "--seconds", args.seconds, "--json"])


def graphs(args: argparse.Namespace) -> Iterator[list[str]]:
    yield [
        *("graph", "ringmail us", "ringmail async us", *(f"{name} us" for name in SCHEDULERS)),
        *("speed-up on Taskflow", "on the best peer"),
    ]
    for edges in sorted(args.schedulers.glob("graphs/*.edges")):
        if not fnmatch(edges.stem, args.only):
            continue
        net = edges.with_suffix(".pbtxt")
        ours = [bench(args, net), bench(args, net, "--async")]
        peers = [Contestant([args.schedulers.resolve() / name, edges, args.seconds]) for name in SCHEDULERS.values()]
        race(edges.stem, ours + peers, args.rounds)
        times = [figure(contestant.median()) for contestant in ours + peers]
        yield [edges.stem, *times, speedup(ours[0], peers[0]), speedup(ours[0], *peers)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("schedulers", type=Path, help="the folder that schedulers.sh built into")
    parser.add_argument("--bin", type=Path, default=Path(__file__).resolve().parents[1] / "target/release/ringmail")
    parser.add_argument("--only", default="*", help="a pattern for the names of graphs")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.2, help="how long each turn is timed")
    print_table(graphs(parser.parse_args()))


if __name__ == "__main__":
    main()
