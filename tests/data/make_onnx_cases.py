#!/usr/bin/env python3
"""Write the cases in tests/data/onnx again, with ONNX Runtime's answers.

It needs onnx, onnxruntime, scikit-learn, skl2onnx, xgboost, lightgbm and onnxmltools.
"""

from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]
Case = tuple[str, Any, Arrays]

onnx, onnxruntime = import_module("onnx"), import_module("onnxruntime")
helper, rng = onnx.helper, np.random.default_rng(0)
DOMAINS = {"": "", "ml": "ai.onnx.ml", "ms": "com.microsoft"}


def normal(*shape: int, dtype: Any = np.float32) -> NDArray[Any]:
    return rng.normal(size=shape).astype(dtype)


def doubles(*shape: int) -> NDArray[Any]:
    return normal(*shape, dtype=np.float64)


def levels(*shape: int, dtype: Any = np.uint8) -> NDArray[Any]:
    return rng.integers(0, 7, shape).astype(dtype)


def node(line: str, **attributes: Any) -> Any:
    """A node such as `ms.Op a _ b -> c`, in which `_` is an absent input."""
    (name, *inputs), outputs = (side.split() for side in line.split("->"))
    domain, _, op_type = name.rpartition(".")
    return helper.make_node(op_type, [it.strip("_") for it in inputs], outputs, domain=DOMAINS[domain], **attributes)


def case(name: str, nodes: list[Any], inputs: Arrays, weights: Arrays | None = None, opset: int = 21) -> Case:
    """The outputs are the values whose names start with `y`."""
    declared = [
        helper.make_tensor_value_info(key, helper.np_dtype_to_tensor_dtype(value.dtype), [None] * value.ndim)
        for key, value in inputs.items()
    ]
    outputs = [onnx.ValueInfoProto(name=it) for each in nodes for it in each.output if it.startswith("y")]
    stored = [onnx.numpy_helper.from_array(value, key) for key, value in (weights or {}).items()]
    opsets = [helper.make_opsetid(*pair) for pair in zip(DOMAINS.values(), (opset, 3, 1))]
    graph = helper.make_graph(nodes, name, declared, outputs, stored)
    return name, helper.make_model(graph, ir_version=10, opset_imports=opsets), inputs


def exports() -> Iterator[Case]:
    """Models as the converters write them."""

    def make(name: str, **options: Any) -> Any:
        module, _, kind = name.rpartition(".")
        return getattr(import_module(f"sklearn.{module}"), kind)(**options)

    x, rows = normal(60, 4), normal(11, 4)
    values = x[:, 0] + x[:, 1] * x[:, 2]
    two, three = (values > 0) * 5 + 2, np.array(["low", "middle", "high"])[np.digitize(values, [-0.5, 0.5])]
    texts = np.array([[" ".join(rng.choice(["The", "fox,", "été", "x_1", "dog"], 4))] for _ in x], object)
    words = make("feature_extraction.text.TfidfVectorizer", ngram_range=(1, 2))
    scaler, logistic = make("preprocessing.StandardScaler"), make("linear_model.LogisticRegression")
    for name, steps, given, wanted in [
        ("random-forest", [make("ensemble.RandomForestClassifier", n_estimators=3, random_state=0)], x, three),
        ("gradient-boosting", [make("ensemble.GradientBoostingClassifier", n_estimators=3)], x, two),
        ("logistic", [make("impute.SimpleImputer"), scaler, logistic], x, three),
        ("svc-chances", [make("svm.SVC", probability=True, random_state=0)], x, three),
        ("svc", [make("svm.SVC", kernel="poly")], x, two),
        ("svr", [make("svm.SVR")], x, values),
        ("one-hot", [make("preprocessing.OneHotEncoder"), make("linear_model.Ridge")], three[:, None], values),
        ("tf-idf", [words, logistic], texts, three),
    ]:
        pipeline = import_module("sklearn.pipeline").make_pipeline(*steps)
        pipeline.fit(given[:, 0] if given is texts else given, wanted)
        options = {id(words): {"locale": "C.UTF-8"}}
        model = import_module("skl2onnx").to_onnx(pipeline, given[:1], target_opset=18, options=options)
        yield name, model, {"X": rows if given is x else given[:11]}

    x, rows = x.copy(), rows.copy()
    x[:, 3], rows[:, 3] = np.digitize(values, [-1, 0, 1]) * 3 % 4, levels(11)
    x[::7, 0] = rows[::3, 0] = np.nan
    tools = import_module("onnxmltools")
    types = [("X", import_module("onnxmltools.convert.common.data_types").FloatTensorType([None, 4]))]
    boosted = import_module("xgboost").XGBClassifier(n_estimators=3).fit(x, values > 0)
    yield "xgboost", tools.convert_xgboost(boosted, initial_types=types), {"X": rows}
    light = import_module("lightgbm").LGBMRegressor(n_estimators=3, min_child_samples=2, min_data_per_group=2)
    light.fit(x, values, categorical_feature=[3])
    yield "lightgbm", tools.convert_lightgbm(light, initial_types=types), {"X": rows}


def branches() -> Case:
    """A stump for each kind of branch and each way for NaN, with a target of its own."""
    kinds = [(mode, way) for mode in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ") for way in (0, 1)]
    trees = np.arange(len(kinds))
    stumps = node(
        "ml.TreeEnsembleRegressor x -> y",
        n_targets=len(kinds),
        nodes_treeids=trees.repeat(3),
        nodes_nodeids=[0, 1, 2] * len(kinds),
        nodes_featureids=[0] * 3 * len(kinds),
        nodes_modes=[it for mode, _ in kinds for it in (f"BRANCH_{mode}", "LEAF", "LEAF")],
        nodes_missing_value_tracks_true=[it for _, way in kinds for it in (way, 0, 0)],
        nodes_values=[0.0] * 3 * len(kinds),
        nodes_truenodeids=[1, 0, 0] * len(kinds),
        nodes_falsenodeids=[2, 0, 0] * len(kinds),
        target_treeids=trees,
        target_nodeids=[1] * len(kinds),
        target_ids=trees,
        target_weights=[1.0] * len(kinds),
    )
    return case("branches", [stumps], {"x": np.array([[-np.inf, -1, -0.0, 0, 1e-30, np.inf, np.nan]], "f4").T})


def other_types() -> Iterator[Case]:
    products = [
        node("MatMul a b -> y1"),
        node("Gemm c b d -> y2", transA=1, alpha=0.5, beta=2.0),
        node("Gemm b b -> y3", transB=1),
        node("MatMul i j -> y4"),
    ]
    inputs = {"a": doubles(2, 3, 11), "c": doubles(11, 2), "i": levels(2, 1, 3, 9, dtype=np.int32) - 3}
    yield case("products", products, inputs, {"b": doubles(11, 9), "d": doubles(9), "j": levels(4, 9, 2, dtype="i4")})
    rows = [
        node("Softmax x -> y1", axis=1),
        node("LogSoftmax x -> y2"),
        node("LayerNormalization x s s -> y3"),
        node("BatchNormalization x s s s v -> y4"),
        node("GroupNormalization x s s -> y5", num_groups=2),
    ]
    yield case("double-rows", rows, {"x": doubles(2, 4, 4)}, {"s": doubles(4), "v": doubles(4) ** 2})
    numbers = np.array([0, -0.0, 0.1, 1e-5, 123456789, 1e8, np.nan, -np.inf], np.float32)
    texts: Arrays = {"x": numbers, "s": np.array([" 12", "-3.9", "9007199254740993"], object)}
    yield case("casts-of-text", [node("Cast x -> y1", to=8), node("Cast s -> y2", to=7)], texts)
    for name, number in (("int4", 22), ("uint4", 21), ("float8", 17)):
        dtype = helper.tensor_dtype_to_np_dtype(number)
        steps = [
            node("QuantizeLinear x k z -> q"),
            node("DequantizeLinear q k z -> a"),
            node("DequantizeLinear w s -> b", axis=0),
            node("MatMul a b -> y"),
        ]
        weights = {"w": (levels(7, 3, dtype="i1") - 3 * (name != "uint4")).astype(dtype), "s": normal(7)}
        yield case(name, steps, {"x": normal(2, 7)}, {**weights, "k": np.array(0.2, "f4"), "z": np.zeros((), dtype)})


def fused() -> Iterator[Case]:
    """The ops of ONNX Runtime's optimiser and quantiser."""
    weights = {"w": normal(8, 24), "b": normal(24)}
    masks = {"lengths": [5, 3], "ends-and-starts": [5, 4, 1, 2], "square": levels(2, 5, 5) % 2 | np.eye(5, dtype=int)}
    for name, mask in masks.items():
        inputs = {"x": normal(2, 5, 8), "m": np.array(mask, np.int32)}
        yield case(f"attention-{name}", [node("ms.Attention x w b m -> y", num_heads=2)], inputs, weights)
    inputs = {"x": normal(2, 2, 8), "m": np.array([[0, 1, 1, 1, 1], [1] * 5], "i4"), "p": normal(2, 2, 2, 3, 4)}
    causal = node("ms.Attention x w b m p -> y1 y2", num_heads=2, unidirectional=1)
    yield case("attention-past", [causal], inputs, weights)
    quantised = {"w": levels(8, 24, dtype="i1") - 3, "b": normal(24), "s": np.array(0.2, "f4"), "z": levels(1)}
    attention = node("ms.QAttention x w b s s _ z -> y", num_heads=2)
    yield case("attention-quantised", [attention], {"x": levels(2, 5, 8)}, quantised)
    layers = [
        node("ms.FusedConv x w b x -> y1", activation="Clip", activation_params=[0.0, 0.5], pads=[1] * 4),
        node("ms.FusedGemm g g -> y2", activation="LeakyRelu", activation_alpha=0.2, transB=1),
        node("ms.FusedMatMul x x -> y3", transBatchA=1, transBatchB=1, transB=1, alpha=0.5),
    ]
    yield case("fused", layers, {"x": normal(3, 2, 4, 5), "g": normal(3, 4)}, {"w": normal(2, 2, 3, 3), "b": normal(2)})
    last = [
        node("ms.QLinearConv x s z w s z s z -> c", channels_last=1, kernel_shape=[1, 1]),
        node("ms.NhwcMaxPool c -> y", kernel_shape=[2, 2]),
    ]
    small = {"w": levels(2, 3, 1, 1), "s": np.array(1, "f4"), "z": np.array(2, "u1")}
    yield case("channels-last", last, {"x": levels(1, 4, 5, 3)}, small)


def others() -> Iterator[Case]:
    old = [
        node("ImageScaler x -> y1", scale=2.0, bias=[1.0, 2.0, 3.0]),
        node("Crop x -> y2", border=[1, 2, 0, 1]),
        node("Affine x -> y3", alpha=2.0, beta=1.0),
        node("ScaledTanh x -> y4", alpha=2.0, beta=0.5),
        node("MeanVarianceNormalization x -> y5", across_channels=1),
        node("BatchNormalization x s s s v -> y6", spatial=0),
    ]
    yield case("opset-7", old, {"x": normal(2, 3, 4, 3)}, {"s": normal(3, 4, 3), "v": normal(3, 4, 3) ** 2}, opset=7)
    deform = node("DeformConv x w o b m -> y", group=2, offset_group=2, strides=[2, 1], pads=[1, 0, 1, 1])
    inputs = {"x": normal(2, 4, 4, 3), "o": normal(2, 24, 2, 3), "m": normal(2, 12, 2, 3)}
    yield case("deform-conv", [deform], inputs, {"w": normal(6, 2, 3, 2), "b": normal(6)}, opset=19)
    joined = [node("Concat a b -> y1", axis=0), node("Shape y1 -> y2")]
    yield case("empty-part", joined, {"a": normal(0, 7), "b": normal(5, 4)})


def main() -> None:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    for name, model, inputs in (*exports(), branches(), *other_types(), *fused(), *others()):
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        expected = {it.name: value for it, value in zip(session.get_outputs(), session.run(None, inputs))}
        # NumPy's files hold no maps, so the scores are taken from before they are put in those.
        for zipped in (it for it in model.graph.node if it.op_type == "ZipMap"):
            expected[zipped.input[0]] = np.array([list(row.values()) for row in expected.pop(zipped.output[0])], "f4")
        folder = Path(__file__).with_name("onnx") / name
        folder.mkdir(parents=True, exist_ok=True)
        onnx.save(model, folder / "model.onnx")
        for file, arrays in (("inputs", inputs), ("expected", expected)):
            stored = {key: value.astype(str) if value.dtype == object else value for key, value in arrays.items()}
            np.savez(folder / file, allow_pickle=False, **stored)


if __name__ == "__main__":
    main()
