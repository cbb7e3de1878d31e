"""Models for the tests, in ONNX's text form."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.parser
from numpy.typing import NDArray

ROOT = Path(__file__).resolve().parents[2]
DATA = ROOT / "tests/data"


def parsed(text: str) -> onnx.ModelProto:
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17, "ai.onnx.ml": 1]> {text}')


def model(text: str) -> bytes:
    return bytes(parsed(text).SerializeToString())


def identity(element_type: int) -> bytes:
    """It takes any shape."""
    x, y = (onnx.helper.make_tensor_value_info(name, element_type, None) for name in "xy")
    graph = onnx.helper.make_graph([onnx.helper.make_node("Identity", ["x"], ["y"])], "identity", [x], [y])
    return bytes(onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)]).SerializeToString())


def floats(*numbers: float) -> NDArray[np.float32]:
    return np.array(numbers, np.float32)


def as_lists(outputs: list[Any]) -> list[Any]:
    return [output.tolist() for output in outputs]


DOUBLE = model("double (float[n] x) => (float[n] y) <float[1] w = {2}> { y = Mul(x, w) }")
TWO_HEADS = model("""
    heads (float[n] x, float[n] z) => (float[n] y, float[n] negated) <float[1] w = {2}> {
        y = Mul(x, w)
        negated = Neg(z)
    }""")
# It takes as many turns as it is told to, so a run lasts until it is stopped.
COUNT = model("""
    count (int64 turns) => (int64 total) <bool go = {1}, int64 zero = {0}, int64 one = {1}> {
        total = Loop(turns, go, zero) <body = turn (int64 i, bool c, int64 s) => (bool d, int64 t) {
            d = Identity(c)
            t = Add(s, one)
        }>
    }""")
FOR_EVER = {"turns": 2**62}
