//! What the user says of a net's batches.

use std::fmt;
use std::panic::RefUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use ringmail_graph::infer::NamedRows;

/// How a net gathers requests into one run, along the axis of rows of every input and output.
///
/// Give it to [`Load::batching`](crate::Load::batching). Runs are then made as usual, and each gets its own rows back.
/// Where a built-in op may mix rows, requests are run singly, and [`Plan::notes`](crate::Plan::notes) and the log say why.
/// That your own ops and closures keep rows apart, and that padding does no harm, is taken on trust.
///
/// ```
/// use ringmail::{Batching, Engine, Graph, Tensor};
/// use std::time::Duration;
///
/// let relu = Graph::from_bytes(r#"op { type: "Relu" input: "x" output: "y" }"#)?;
/// let batching = Batching::new(32, Duration::from_millis(2)).pad("x", 1).trim("y", 1, "x", 1);
/// let net = Engine::builder().build()?.load(relu).batching(batching).wait()?;
/// let outputs = net.run().input("x", Tensor::new([1, 2], vec![-1.0f32, 2.0])?).wait()?;
/// assert_eq!(outputs.tensor("y")?.as_slice::<f32>()?, [0.0, 2.0]);
/// # Ok::<(), ringmail::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Batching {
    pub(super) max_rows: usize,
    pub(super) max_elements: usize,
    pub(super) max_delay: Duration,
    pub(super) pads: Vec<NamedAxis>,
    pub(super) trims: Vec<Trim<NamedAxis>>,
    pub(super) rows: NamedRows,
    pub(super) mask: Option<NamedAxis>,
}

/// A blob's name, and one of its axes.
pub(super) type NamedAxis = (String, usize);

/// Cuts an axis of an output to the length that follows from that of an axis of an input.
#[derive(Clone)]
pub(super) struct Trim<Axis> {
    pub output: Axis,
    pub input: Axis,
    pub length: Arc<dyn Fn(usize) -> usize + Send + Sync + RefUnwindSafe>,
}

impl<Axis: fmt::Debug> fmt::Debug for Trim<Axis> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Trim").field("output", &self.output).field("input", &self.input).finish_non_exhaustive()
    }
}

impl Batching {
    /// A batch asks for admission when it has `max_rows`, or `max_delay` after its first request, and goes on filling
    /// while it is queued. A request with more rows than `max_rows` makes a batch by itself. A request with a deadline
    /// makes its batch ask sooner, once half of the time that it has to spare has passed.
    ///
    /// A batch of [sessions](crate::Session) asks at once. It then waits, for up to `max_delay`, until it is full or the sessions of
    /// the batch before it have asked for their next runs.
    pub fn new(max_rows: usize, max_delay: Duration) -> Batching {
        let (pads, trims, rows) = Default::default();
        Batching { max_rows, max_elements: usize::MAX, max_delay, pads, trims, rows, mask: None }
    }

    /// Also limits a batch to so many elements of one input, padding included. For an input of token ids, those are tokens.
    ///
    /// The input is the first that [`pad`](Self::pad) names, or else the first that has rows. A larger request makes a batch by itself.
    pub fn max_elements(self, max_elements: usize) -> Batching {
        Batching { max_elements, ..self }
    }

    /// Says that an input or an output has its rows along this axis, and not the first.
    pub fn row_axis(mut self, blob: impl Into<String>, axis: usize) -> Batching {
        self.rows.insert(blob.into(), Some(axis));
        self
    }

    /// Says that an input of up to 64 numbers has no rows, so that only requests with equal values of it share a run.
    ///
    /// There is no need if the net declares it as a scalar, or with a fixed shape beside inputs with any number of rows.
    pub fn shared(mut self, input: impl Into<String>) -> Batching {
        self.rows.insert(input.into(), None);
        self
    }

    /// Lets sessions share a run although their [appended](crate::State::appended) state differs in length.
    ///
    /// The input `mask` has an element along `axis` for each position, past and new. It and the state are padded with zeros, at
    /// whichever end the net's ops need, and it is taken on trust that a zero in the mask hides its position.
    pub fn ragged(self, mask: impl Into<String>, axis: usize) -> Batching {
        Batching { mask: Some((mask.into(), axis)), ..self }
    }

    pub(crate) fn named_rows(&self) -> NamedRows {
        self.rows.clone()
    }

    pub(crate) fn has_pads(&self) -> bool {
        !self.pads.is_empty()
    }

    /// Lets requests that differ along this axis of an input share a batch. Shorter ones get zeros at the end, and a batch
    /// takes only requests whose lengths are alike.
    ///
    /// The zeros must change no answer. Where it can, as for an encoder on the CPU, the plan [does without them](crate::Plan::is_unpadded).
    pub fn pad(mut self, input: impl Into<String>, axis: usize) -> Batching {
        self.pads.push((input.into(), axis));
        self
    }

    /// Cuts an axis of an output back to the length that the request had along an axis of an input.
    pub fn trim(self, output: impl Into<String>, axis: usize, input: impl Into<String>, input_axis: usize) -> Batching {
        self.trim_with(output, axis, input, input_axis, |length| length)
    }

    /// As [`trim`](Self::trim), for an output whose length follows from the input's, as in `|samples| samples.div_ceil(160)`.
    pub fn trim_with(
        mut self,
        output: impl Into<String>,
        axis: usize,
        input: impl Into<String>,
        input_axis: usize,
        length: impl Fn(usize) -> usize + Send + Sync + RefUnwindSafe + 'static,
    ) -> Batching {
        let (output, input) = ((output.into(), axis), (input.into(), input_axis));
        self.trims.push(Trim { output, input, length: Arc::new(length) });
        self
    }
}
