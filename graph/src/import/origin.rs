//! What a model's file says about where it came from.

/// The fields of an ONNX model that name and describe it. Those that its file leaves out are empty, or 0.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Origin {
    /// The tool that wrote the file.
    pub producer: String,
    /// The model's namespace, such as `com.example`.
    pub domain: String,
    /// The model's own version.
    pub version: i64,
    /// The model's `doc_string`.
    pub description: String,
    /// The name of its graph.
    pub graph_name: String,
    /// The `doc_string` of its graph.
    pub graph_description: String,
}
