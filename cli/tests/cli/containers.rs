//! Outputs that are not tensors.

use std::path::Path;

use serde_json::json;

use crate::folder::{Folder, ROOT};

#[test]
fn the_maps_of_a_classifier_are_described_and_saved_as_keys_and_values() {
    let (case, folder) = (Path::new(ROOT).join("tests/data/onnx/random-forest"), Folder::with(&[]));
    for file in ["model.onnx", "inputs.npz"] {
        std::fs::copy(case.join(file), folder.path(file)).unwrap();
    }
    let declared = folder.json("inspect model.onnx");
    assert_eq!(declared["outputs"][1]["kind"], "sequence of maps from string");
    let given = &folder.json("run model.onnx --input inputs.npz")["outputs"];
    assert_eq!(given["output_probability/keys"], json!({ "dtype": "string", "shape": [3] }));
    assert_eq!(given["output_probability/values"], json!({ "dtype": "float32", "shape": [11, 3] }));
}
