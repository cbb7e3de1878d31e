//! A graph apart from its weights.

use ringmail_actors::Rule;
use ringmail_devices::Failure;

use crate::graph::FirstValue;
use crate::{Error, Graph, Result, Workspace};

impl Graph {
    /// The ops alone, without initializers, state or init nets, for loading the net again later.
    ///
    /// A whole clone would keep the weights in memory beside their packed form. Load this one
    /// [into the net's workspace](crate::Load::workspace), or [give it the weights back](Self::with_weights).
    #[must_use]
    pub fn without_weights(&self) -> Graph {
        self.clone().holding(Vec::new())
    }

    /// Makes the blobs that `workspace` holds now the graph's weights, in place of its own.
    ///
    /// The workspace may be another engine's, or one that a forked child has inherited.
    ///
    /// ```
    /// use ringmail::{Engine, Graph, Tensor};
    ///
    /// let mut g = Graph::new();
    /// let w = g.state("w", Tensor::scalar(-2.0f32));
    /// g.op("Mul").inputs([w, w]).output("y");
    /// let ops = g.without_weights();
    /// let net = Engine::builder().build()?.load(g).wait()?;
    ///
    /// let again = Engine::builder().build()?.load(ops.with_weights(net.workspace())?).wait()?;
    /// assert_eq!(again.run().wait()?.tensor("y")?, &Tensor::scalar(4.0f32));
    /// # Ok::<(), ringmail::Error>(())
    /// ```
    pub fn with_weights(self, workspace: &Workspace) -> Result<Graph> {
        let weights = || -> Result<Vec<FirstValue>, Failure> {
            workspace.inner.check_readable()?;
            let mut weights = Vec::new();
            for version in workspace.inner.versions(None).unwrap_or_default() {
                let held = version.in_place();
                let value = if held.as_tensor().is_some() { version.read()?.into() } else { held };
                weights.push(FirstValue { name: version.name().into(), value, rule: Rule::Overwrite });
            }
            Ok(weights)
        };
        Ok(self.holding(weights().map_err(Error::from_failure)?))
    }

    fn holding(mut self, weights: Vec<FirstValue>) -> Graph {
        (self.state, self.inits) = (weights, Vec::new());
        self
    }
}
