#!/usr/bin/env python3
"""Builds a program on the unmodified fastembed crate and ringmail's back end, and compares its answers with ONNX Runtime's.

    target/venv/bin/python scripts/fastembed/check.py

It needs the packages of .ci/requirements.txt, and downloads two models of 90 MB from Hugging Face unless it is given folders.
"""

import argparse
import json
import os
import subprocess
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

HERE = Path(__file__).resolve().parent
QUERY = "Where do cats sleep?"
DOCUMENTS = ["Interest rates rose again in March.", "A kitten naps in a basket by the stove.", "Cats sleep anywhere."]


def find(model: str) -> tuple[Path, Path]:
    """A model's ONNX file, and the folder of its tokenizer."""
    folder = Path(model)
    if not folder.is_dir():
        download = import_module("huggingface_hub").hf_hub_download
        names = ["onnx/model.onnx", "config.json", "special_tokens_map.json", "tokenizer_config.json", "tokenizer.json"]
        folder = [Path(download(model, name)) for name in names][-1].parent
    return next(path for path in [folder / "model.onnx", folder / "onnx/model.onnx"] if path.exists()), folder


def on_onnxruntime(model: Path, folder: Path, text: str | tuple[str, str]) -> Any:
    """The first output for one text or one pair, with no padding."""
    session = import_module("onnxruntime").InferenceSession(model)
    tokenizer = import_module("tokenizers").Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
    encoded = tokenizer.encode(text, padding=None)
    rows = {"input_ids": encoded.ids, "attention_mask": encoded.attention_mask, "token_type_ids": encoded.type_ids}
    return session.run(None, {it.name: np.array([rows[it.name]], np.int64) for it in session.get_inputs()})[0][0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--embedder", default="Xenova/all-MiniLM-L6-v2", help="a folder, or a name on Hugging Face")
    parser.add_argument("--reranker", default="cross-encoder/ms-marco-MiniLM-L6-v2", help="likewise")
    options = parser.parse_args()
    embedder, reranker = find(options.embedder), find(options.reranker)

    target = Path(os.environ.get("CARGO_TARGET_DIR", HERE.parent.parent / "target")).resolve()
    subprocess.run(["cargo", "build", "--quiet", "--target-dir", target], cwd=HERE, check=True)
    program = target / "debug/fastembed-check"
    assert "onnxruntime" not in subprocess.check_output(["ldd", program], text=True)
    assert b"OrtGetApiBase" not in program.read_bytes(), "ONNX Runtime is linked in"
    answer = json.loads(subprocess.check_output([program, *embedder, *reranker, QUERY, *DOCUMENTS]))

    means = np.array([on_onnxruntime(*embedder, text).mean(axis=0) for text in DOCUMENTS])
    embeddings = np.abs(answer["embeddings"] - means / np.linalg.norm(means, axis=1, keepdims=True)).max()
    expected = np.array([on_onnxruntime(*reranker, (QUERY, text))[0] for text in DOCUMENTS])
    order, scores = map(list, zip(*answer["ranked"], strict=True))
    apart = np.abs(scores - expected[order]).max()
    print(
        f"on {answer['runtime']}: embeddings differ by {embeddings:.1e} and scores by {apart:.1e}; the order is {order}"
    )
    assert embeddings < 1e-5 and apart < 1e-3 and order == np.argsort(-expected).tolist()


if __name__ == "__main__":
    main()
