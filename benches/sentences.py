"""Times an encoder on sentences of mixed length from 32 callers, beside ONNX Runtime, and checks each answer.

    python benches/sentences.py MODEL.onnx

The model takes `input_ids`, `attention_mask` and `token_type_ids`, as MiniLM does.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime  # type: ignore[import-untyped]
from numpy.typing import NDArray
from racing import THREADS, built, figure, print_table

Ids = NDArray[np.int64]


def make_sentences(count: int) -> list[Ids]:
    """Lengths from 5 to 256 tokens, of which half are under 24."""
    random = np.random.default_rng(0)
    lengths = np.clip(random.lognormal(np.log(24), 0.8, count), 5, 256).astype(int)
    return [random.integers(1000, 30000, (1, length)) for length in lengths]


def open_session(model: Path, threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(model, options)


def encode(session: onnxruntime.InferenceSession, batch: Sequence[Ids]) -> NDArray[np.float32]:
    ids = np.zeros((len(batch), max(sentence.size for sentence in batch)), np.int64)
    for row, sentence in zip(ids, batch, strict=True):
        row[: sentence.size] = sentence
    feeds = {"input_ids": ids, "attention_mask": (ids > 0).astype(np.int64), "token_type_ids": np.zeros_like(ids)}
    return np.asarray(session.run(["last_hidden_state"], feeds)[0])


def peer(model: Path, sentences: Sequence[Ids], rows: int, callers: int) -> Callable[[], float]:
    """ONNX Runtime on batches of so many rows. The cores are shared out among the callers."""
    session = open_session(model, THREADS // callers)
    batches = [sentences[start : start + rows] for start in range(0, len(sentences), rows)]
    encode(session, batches[0])

    def seconds() -> float:
        start = time.perf_counter()
        with ThreadPoolExecutor(callers) as pool:
            list(pool.map(lambda batch: encode(session, batch).shape, batches))
        return time.perf_counter() - start

    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--sentences", type=int, default=2000)
    parser.add_argument("--tokens", type=int, default=512, help="the budget of one of our batches")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--bin", type=Path, help="sentences.rs, if it is built already")
    args = parser.parse_args()
    program, sentences = args.bin or built("--bench", "sentences"), make_sentences(args.sentences)
    by_length = sorted(sentences, key=np.size)

    with tempfile.TemporaryDirectory() as folder:
        asked, answered = Path(folder, "sentences.npz"), Path(folder, "answers.npz")
        np.savez(asked, *sentences)

        def ours(tokens: int) -> float:
            printed = subprocess.check_output([program, args.model, asked, answered, str(tokens)])
            return float(json.loads(printed)["median_us"]) / 1e6

        contestants: dict[str, Callable[[], float]] = {
            "ONNX Runtime, batches of 32 in order of arrival": peer(args.model, sentences, 32, 1),
            "ONNX Runtime, single sentences, a caller for each core": peer(args.model, sentences, 1, THREADS),
            "ONNX Runtime, batches of 32 sorted by length": peer(args.model, by_length, 32, 1),
            "ONNX Runtime, batches of 8 sorted by length, a caller a core": peer(args.model, by_length, 8, THREADS),
            "ringmail, single sentences": lambda: ours(0),
            "ringmail, batched": lambda: ours(args.tokens),
        }
        rounds = [[seconds() for seconds in contestants.values()] for _ in range(args.rounds)]
        answers, session = np.load(answered), open_session(args.model, THREADS)
        errors = [np.abs(answers[f"arr_{at}"] - encode(session, [ids])).max() for at, ids in enumerate(sentences)]

    times = [statistics.median(turns) for turns in zip(*rounds, strict=True)]
    rows = [[name, figure(len(sentences) / own), f"{own / times[-1]:.2f}x"] for name, own in zip(contestants, times)]
    print_table(iter([["", "Sentences a second", "Our lead"], *rows]))
    print(f"The largest difference from a sentence's own answer on ONNX Runtime is {max(errors):.1e}.")


if __name__ == "__main__":
    main()
