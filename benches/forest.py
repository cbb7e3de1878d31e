#!/usr/bin/env python3
"""Time forests of 500 trees beside ONNX Runtime, for one row and for 10,000, and print a Markdown table.

It needs scikit-learn, skl2onnx, xgboost and onnxmltools to make the models, which it keeps in FOLDER. The contestants
take turns, as in compare.py.

    benches/forest.py FOLDER
"""

import argparse
import time
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import peers
from numpy.typing import NDArray
from racing import THREADS, Contestant, add_options, bench, figure, print_table, race, speedup

TREES = 500
FEATURES = 30
ROWS = (1, 10_000)


def deep(x: NDArray[Any], y: NDArray[Any]) -> Any:
    """A random forest, whose trees are grown until their leaves are pure."""
    model = import_module("sklearn.ensemble").RandomForestClassifier(TREES, max_features=2, random_state=0)
    return import_module("skl2onnx").to_onnx(model.fit(x, y), x[:1], target_opset=17, options={"zipmap": False})


def boosted(x: NDArray[Any], y: NDArray[Any]) -> Any:
    """Boosted trees of six levels."""
    model = import_module("xgboost").XGBClassifier(n_estimators=TREES, max_depth=6, learning_rate=0.02, n_jobs=1)
    rows = import_module("onnxmltools.convert.common.data_types").FloatTensorType([None, FEATURES])
    return import_module("onnxmltools").convert_xgboost(model.fit(x, y), initial_types=[("X", rows)])


def make_models(root: Path) -> Iterator[Path]:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2000, FEATURES)).astype(np.float32)
    y = (x[:, :10].sum(axis=1) + 2 * x[:, 10] * x[:, 11] + rng.normal(size=len(x)) > 0).astype(np.int64)
    for make in (deep, boosted):
        folder = root / make.__name__
        if not (folder / "model.onnx").exists():
            folder.mkdir(parents=True, exist_ok=True)
            for rows in ROWS:
                np.savez(folder / f"inputs{rows}.npz", X=rng.normal(size=(rows, FEATURES)).astype(np.float32))
            (folder / "model.onnx").write_bytes(make(x, y).SerializeToString())
        yield folder


class OnnxRuntime(Contestant):
    """ONNX Runtime in this process, on the model beside the inputs."""

    def __init__(self, inputs: Path, seconds: float) -> None:
        super().__init__(["onnxruntime"])
        model, options = inputs.with_name("model.onnx"), argparse.Namespace(threads=THREADS)
        self.call = peers.onnxruntime(import_module("onnxruntime"), model, dict(np.load(inputs)), options)
        self.seconds = seconds

    def run(self) -> None:
        self.reports.append(peers.time_runs(self.call, 1, self.seconds))
        time.sleep(peers.SPIN_SECONDS)


def table(args: argparse.Namespace) -> Iterator[list[str]]:
    yield ["forest", "rows", "ringmail µs", "ONNX Runtime µs", "speed-up"]
    for folder in make_models(args.folder):
        for rows in ROWS:
            inputs = folder / f"inputs{rows}.npz"
            ours, theirs = bench(args, folder / "model.onnx", "--input", inputs), OnnxRuntime(inputs, args.seconds)
            race(f"{folder.name} {rows}", [ours, theirs], args.rounds)
            yield [folder.name, str(rows), figure(ours.median()), figure(theirs.median()), speedup(ours, theirs)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the models are kept")
    add_options(parser)
    print_table(table(parser.parse_args()))


if __name__ == "__main__":
    main()
