//! What a run checks of one input, and what it takes if that is left out.

use ringmail_graph::TensorType;
use ringmail_ops::builtin::converted;

use crate::graph::Declared;
use crate::{DType, Tensor, Value, Workspace};

pub(crate) struct InputRule {
    /// The Rust type that the graph declares.
    declared: Option<Declared>,
    /// What the model's file declares.
    tensor_type: Option<TensorType>,
    /// Whether the file has a weight of this name.
    has_default: bool,
    /// Whether that has 16 bits, while ops read float32.
    is_half: bool,
}

impl InputRule {
    pub fn new(name: &str, declared: Option<Declared>, net: &ringmail_graph::Net) -> InputRule {
        let (has_default, is_half) = (net.initializers.contains(name), net.half_weights.contains(name));
        InputRule { declared, tensor_type: net.input_types.get(name).cloned(), has_default, is_half }
    }

    /// Brings a value into the form that the plan goes by, or says how it differs, in words that follow its name.
    #[inline]
    pub fn admit(&self, value: &mut Value) -> Result<(), String> {
        self.declared.as_ref().map_or(Ok(()), |declared| declared.check(value))?;
        if let Some(tensor) = value.as_tensor().filter(|tensor| self.is_half || tensor.shape() == [1]) {
            *value = self.adjusted(tensor)?.into();
        }
        self.tensor_type.as_ref().map_or(Ok(()), |declared| declared.check(value))
    }

    fn adjusted(&self, tensor: &Tensor) -> Result<Tensor, String> {
        let mut tensor = tensor.clone();
        if self.is_half && matches!(tensor.dtype(), DType::F16 | DType::BF16) {
            let wide = tensor.to_host().map_err(Into::into).and_then(|half| converted(&half, DType::F32));
            tensor = wide.map_err(|error| format!("cannot be widened: {error}"))?;
        }
        let is_scalar = self.tensor_type.as_ref().is_some_and(|it| it.shape.as_ref().is_some_and(Vec::is_empty));
        match is_scalar && tensor.shape() == [1] {
            true => tensor.reshape([]).map_err(|error| error.to_string()),
            false => Ok(tensor),
        }
    }

    pub fn is_needed(&self) -> bool {
        !self.has_default && !self.tensor_type.as_ref().is_some_and(|it| it.is_optional)
    }

    /// What stands in for the input `name`: the workspace's blob, or an optional with no value.
    pub fn default(&self, name: &str, workspace: &Workspace) -> Option<Value> {
        let weight = self.has_default.then(|| workspace.value(name).ok()).flatten();
        weight.or_else(|| self.tensor_type.as_ref().is_some_and(|it| it.is_optional).then(|| Value::new(())))
    }
}
