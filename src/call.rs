//! A loaded net as an op of another.

use std::any::Any;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};

use crate::{
    Blob, BlobName, BoxFuture, Error, Graph, Inputs, Net, Op, OpContext, OpError, OpResult, Outputs, Schema, Value,
    nearest_hint,
};

/// How many of one op's calls are under way at once, unless two of the net's batches hold more.
const CALLS_AT_ONCE: usize = 256;

/// Reads the op's input at this index as a list.
type ReadItems = fn(&Inputs<'_>, usize) -> OpResult<Vec<Value>>;

/// Makes one of the op's outputs from the output of this name of each call.
type Collect = fn(&mut [Outputs], &str) -> crate::Result<Value>;

struct CallOp {
    net: Net,
    /// For each of the op's inputs, the net's own, and for a list how to read it.
    inputs: Arc<Vec<(String, Option<ReadItems>)>>,
    outputs: Arc<Vec<(String, Collect)>>,
}

/// What the calls get for one input.
enum Given {
    Same(Value),
    Each(Vec<Value>),
}

#[derive(Debug)]
struct ItemFailed {
    item: usize,
    error: Error,
}

impl fmt::Display for ItemFailed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "item {}: {}", self.item, self.error)
    }
}

impl std::error::Error for ItemFailed {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(&self.error)
    }
}

/// The length of the lists, if there are any.
fn item_count(given: &[Given]) -> OpResult<Option<usize>> {
    let mut count = None;
    for (index, given) in given.iter().enumerate() {
        if let Given::Each(items) = given {
            let expected = *count.get_or_insert(items.len());
            if items.len() != expected {
                let why = format!("has {} items, expected {expected} as the list before it has", items.len());
                return Err(OpError::input(index, why));
            }
        }
    }
    Ok(count)
}

/// Makes the calls, and gives their outputs in order. The first that fails cancels the others.
async fn call_each(count: usize, at_once: usize, call: impl Fn(usize) -> BoxFuture<Outputs>) -> OpResult<Vec<Outputs>> {
    let calls = stream::iter(0..count).map(|item| {
        let call = call(item);
        async move { call.await.map(|outputs| (item, outputs)).map_err(|error| ItemFailed { item, error }) }
    });
    let mut answers: Vec<_> = calls.buffer_unordered(at_once).try_collect().await?;
    answers.sort_unstable_by_key(|&(item, _)| item);
    Ok(answers.into_iter().map(|(_, outputs)| outputs).collect())
}

impl Op for CallOp {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        let read = |(index, (_, items)): (usize, &(String, Option<ReadItems>))| match items {
            Some(items) => items(cx, index).map(Given::Each),
            None => cx.value(index).cloned().map(Given::Same),
        };
        let given = self.inputs.iter().enumerate().map(read).collect::<OpResult<Vec<_>>>()?;
        let (count, at_once) = (item_count(&given)?, self.net.most_batched_rows().saturating_mul(2).max(CALLS_AT_ONCE));
        let (net, inputs, outputs) = (self.net.clone(), self.inputs.clone(), self.outputs.clone());
        let call = move |item: usize| {
            let value = |given: &Given| match given {
                Given::Same(value) => value.clone(),
                Given::Each(items) => items[item].clone(),
            };
            let named = inputs.iter().zip(&given);
            named.fold(net.run(), |run, ((name, _), given)| run.input(name, value(given))).into_future()
        };
        cx.finish_later(async move {
            let mut answers = match count {
                Some(count) => call_each(count, at_once, call).await?,
                None => vec![call(0).await?],
            };
            outputs.iter().map(|(name, collect)| Ok(collect(&mut answers, name)?)).collect()
        });
        Ok(())
    }
}

/// Says that a [`Call`] runs its net once.
#[derive(Debug)]
pub enum Once {}

/// Says that a [`Call`] runs its net once for each item of a list.
#[derive(Debug)]
pub enum ForEach {}

/// Describes an op that runs a loaded net. It is added by `output`, `outputs` or `add`.
///
/// The op holds no worker while it waits. Its calls are ordinary requests to that net, which may batch them with each other and
/// with those of other runs. They take the outer run's priority, deadline, cancelling and sampling.
///
/// ```
/// use ringmail::{Engine, Graph};
///
/// let engine = Engine::builder().build()?;
/// let mut inner = Graph::new();
/// let word = inner.input::<String>("word");
/// inner.map("length", word, |word| word.len());
/// let measure = engine.load(inner).wait()?;
///
/// let mut g = Graph::new();
/// let text = g.input::<String>("text");
/// let words = g.map("words", text, |text| text.split(' ').map(String::from).collect::<Vec<_>>());
/// let lengths = g.call("measure", &measure).each("word", words).output::<usize>("length");
/// g.output("lengths", lengths);
///
/// let outputs = engine.load(g).wait()?.run().input("text", "a few words".to_string()).wait()?;
/// assert_eq!(outputs.get::<Vec<usize>>("lengths")?, &[1, 3, 5]);
/// # Ok::<(), ringmail::Error>(())
/// ```
#[must_use = "the op is added only by `output`, `outputs` or `add`"]
pub struct Call<'g, Times = Once> {
    graph: &'g mut Graph,
    name: String,
    net: Net,
    inputs: Vec<(String, Option<ReadItems>)>,
    /// The blob that each of those is given.
    blobs: Vec<String>,
    times: PhantomData<Times>,
}

impl Graph {
    /// Begins an op called `name` that runs a loaded net.
    pub fn call(&mut self, name: impl Into<String>, net: &Net) -> Call<'_> {
        let (inputs, blobs) = Default::default();
        Call { graph: self, name: name.into(), net: net.clone(), inputs, blobs, times: PhantomData }
    }
}

impl<'g, Times> Call<'g, Times> {
    /// Gives the net's input `name` the value of a blob, which is the same in each call.
    pub fn input(mut self, name: impl Into<String>, blob: impl BlobName) -> Self {
        self.blobs.push(self.graph.name_of(blob));
        self.inputs.push((name.into(), None));
        self
    }

    /// Runs the net once for each item of a list, which is its input `name`. Several lists must be equally long.
    pub fn each<T: Any + Clone + Send + Sync>(self, name: impl Into<String>, list: Blob<Vec<T>>) -> Call<'g, ForEach> {
        let Call { graph, name: own_name, net, mut inputs, mut blobs, .. } = self;
        let items: ReadItems =
            |inputs, index| Ok(inputs.get::<Vec<T>>(index)?.iter().cloned().map(Value::new).collect());
        blobs.push(graph.name_of(list));
        inputs.push((name.into(), Some(items)));
        Call { graph, name: own_name, net, inputs, blobs, times: PhantomData }
    }

    /// Adds the op with no output, for a net that is run for what it does.
    pub fn add(self) {
        let [] = self.finish::<(), 0>([], |_, _| Ok(Value::new(())));
    }

    fn check(&self, outputs: &[&str]) -> Result<(), String> {
        self.inputs.iter().try_for_each(|(name, _)| self.net.check_input_name(name)).map_err(|it| it.to_string())?;
        if let Some(name) = self.net.input_names().find(|name| self.inputs.iter().all(|(given, _)| given != name)) {
            return Err(format!("the input `{name}` is missing"));
        }
        match outputs.iter().find(|name| self.net.output_names().all(|known| known != **name)) {
            Some(name) => Err(format!("the net has no output `{name}`{}", nearest_hint(name, self.net.output_names()))),
            None => Ok(()),
        }
    }

    fn finish<T, const N: usize>(self, names: [&str; N], collect: Collect) -> [Blob<T>; N] {
        let checked = self.check(&names);
        let Call { graph, name, net, inputs, blobs, .. } = self;
        if let Err(why) = checked {
            graph.mistake.get_or_insert(format!("the call `{name}`: {why}"));
        }
        let results = names.map(|output| graph.new_blob(&format!("{name}/{output}")));
        let outputs = Arc::new(names.iter().map(|name| (name.to_string(), collect)).collect());
        let op = graph.custom_op("Call", Schema::new(.., ..), CallOp { net, inputs: Arc::new(inputs), outputs });
        results.into_iter().fold(op.name(name).inputs(blobs), |op, blob| op.writes(blob)).add();
        results
    }
}

impl Call<'_, Once> {
    /// Adds the op, and gives a blob that holds the net's output `name`, which is a `T`.
    pub fn output<T>(self, name: &str) -> Blob<T> {
        let [blob] = self.outputs([name]);
        blob
    }

    /// As [`output`](Self::output), for several outputs of one type.
    pub fn outputs<T, const N: usize>(self, names: [&str; N]) -> [Blob<T>; N] {
        self.finish(names, |answers, name| answers[0].value(name).cloned())
    }
}

impl Call<'_, ForEach> {
    /// Adds the op, and gives a blob that lists the output `name` of each call, in the order of the items.
    pub fn output<T: Any + Clone + Send + Sync>(self, name: &str) -> Blob<Vec<T>> {
        let [blob] = self.outputs([name]);
        blob
    }

    /// As [`output`](Self::output), for several outputs of one type.
    pub fn outputs<T: Any + Clone + Send + Sync, const N: usize>(self, names: [&str; N]) -> [Blob<Vec<T>>; N] {
        self.finish(names, |answers, name| {
            answers.iter().map(|outputs| outputs.get(name).cloned()).collect::<crate::Result<Vec<T>>>().map(Value::new)
        })
    }
}

impl<Times> fmt::Debug for Call<'_, Times> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Call").field("name", &self.name).finish_non_exhaustive()
    }
}
