"""Write a one-layer sentence encoder with seeded weights, for trying the examples with no download. Needs onnx."""

import json
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

HERE = Path(__file__).parent
WORDS = ["[PAD]", "[UNK]", "the", "cat", "sleeps", "in", "sun", "a", "kitten", "rates", "bank"]
WIDTH = 8


def model() -> onnx.ModelProto:
    """Tokens attend to each other, so a wrong mask changes the answer."""
    node, rng = helper.make_node, np.random.default_rng(0)
    nodes = [
        node("Gather", ["words", "input_ids"], ["word"]),
        node("Gather", ["types", "token_type_ids"], ["type"]),
        node("Add", ["word", "type"], ["token"]),
        node("Transpose", ["token"], ["keys"], perm=[0, 2, 1]),
        node("MatMul", ["token", "keys"], ["scores"]),
        node("Cast", ["attention_mask"], ["is_real"], to=TensorProto.BOOL),
        node("Unsqueeze", ["is_real", "one"], ["mask"]),
        node("Where", ["mask", "scores", "lowest"], ["masked"]),
        node("Softmax", ["masked"], ["shares"]),
        node("MatMul", ["shares", "token"], ["last_hidden_state"]),
    ]
    weights = [
        numpy_helper.from_array(rng.standard_normal((len(WORDS), WIDTH), np.float32) / 2, "words"),
        numpy_helper.from_array(rng.standard_normal((2, WIDTH), np.float32) / 8, "types"),
        numpy_helper.from_array(np.array([1]), "one"),
        numpy_helper.from_array(np.array(-1e9, np.float32), "lowest"),
    ]
    names = ("input_ids", "attention_mask", "token_type_ids")
    inputs = [helper.make_tensor_value_info(name, TensorProto.INT64, ["rows", "tokens"]) for name in names]
    output = helper.make_tensor_value_info("last_hidden_state", TensorProto.FLOAT, ["rows", "tokens", WIDTH])
    graph = helper.make_graph(nodes, "encoder", inputs, [output], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def main() -> None:
    onnx.save(model(), HERE / "model.onnx")
    ids = np.array([[2, 3, 4, 5]], np.int64)
    np.savez(HERE / "inputs.npz", input_ids=ids, attention_mask=np.ones_like(ids), token_type_ids=np.zeros_like(ids))
    tokenizer = {
        "normalizer": {"type": "Lowercase"},
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "unk_token": "[UNK]", "vocab": {word: id for id, word in enumerate(WORDS)}},
    }
    (HERE / "tokenizer.json").write_text(json.dumps(tokenizer) + "\n")


if __name__ == "__main__":
    main()
