//! Classical machine learning, and ops on strings.

use super::{Lowered, Node, Rule, keeping_all, rule};

pub(super) const RULES: &[Rule] = &[
    rule("ai.onnx.ml.ArrayFeatureExtractor", 1, keeping_all),
    rule("ai.onnx.ml.Binarizer", 1, keeping_all),
    rule("ai.onnx.ml.CastMap", 1, keeping_all),
    rule("ai.onnx.ml.CategoryMapper", 1, keeping_all),
    rule("ai.onnx.ml.DictVectorizer", 1, keeping_all),
    rule("ai.onnx.ml.FeatureVectorizer", 1, keeping_all),
    rule("ai.onnx.ml.Imputer", 1, keeping_all),
    rule("ai.onnx.ml.LabelEncoder", 1, label_encoder),
    rule("ai.onnx.ml.LinearClassifier", 1, keeping_all),
    rule("ai.onnx.ml.LinearRegressor", 1, keeping_all),
    rule("ai.onnx.ml.Normalizer", 1, keeping_all),
    rule("ai.onnx.ml.OneHotEncoder", 1, keeping_all),
    rule("ai.onnx.ml.SVMClassifier", 1, keeping_all),
    rule("ai.onnx.ml.SVMRegressor", 1, keeping_all),
    rule("ai.onnx.ml.Scaler", 1, keeping_all),
    rule("ai.onnx.ml.TreeEnsemble", 5, keeping_all),
    rule("ai.onnx.ml.TreeEnsembleClassifier", 1, keeping_all),
    rule("ai.onnx.ml.TreeEnsembleRegressor", 1, keeping_all),
    rule("ai.onnx.ml.ZipMap", 1, keeping_all),
    // Strings.
    rule("RegexFullMatch", 20, keeping_all),
    rule("StringConcat", 20, keeping_all),
    rule("StringNormalizer", 10, keeping_all),
    rule("StringSplit", 20, keeping_all),
    rule("TfIdfVectorizer", 9, keeping_all),
    rule("com.microsoft.Tokenizer", 1, keeping_all),
];

/// Opset 4 has NaN match NaN, and the last of equal keys win. In opsets 2 and 3, ONNX Runtime takes the first equal key.
fn label_encoder(node: &mut Node<'_>) -> Lowered {
    if (2..4).contains(&node.opset()) {
        node.set("first_equal", true);
    }
    keeping_all(node)
}
