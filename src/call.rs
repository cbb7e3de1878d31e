//! A loaded net as an op of another.

use std::any::{Any, TypeId, type_name};
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use futures_util::{FutureExt, StreamExt, stream};
use ringmail_devices::{ValueInternals, fallible};

use crate::{
    Blob, BlobName, BoxFuture, Error, Graph, Inputs, Net, Op, OpContext, OpError, OpResult, Outputs, Schema, Value,
    nearest_hint,
};

/// How many of one op's calls are under way at once, unless two of the net's batches hold more.
const CALLS_AT_ONCE: usize = 256;

/// Reads a list whose items are of one type.
#[derive(Clone, Copy)]
struct List {
    len: fn(&Inputs<'_>, usize) -> OpResult<usize>,
    item: fn(&Value, usize) -> Option<Value>,
}

/// Makes one of the op's outputs from what the calls have given for the output of this name.
type Collect = fn(Vec<Value>, &str) -> OpResult<Value>;

/// What an op calls, and how.
struct Callee {
    net: Net,
    /// For each of the op's inputs, the net's own, and for a list how to read it.
    inputs: Vec<(String, Option<List>)>,
    outputs: Vec<String>,
    collect: Collect,
}

struct CallOp(Arc<Callee>);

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

impl Callee {
    /// The length of the lists, if there are any.
    fn item_count(&self, inputs: &Inputs<'_>) -> OpResult<Option<usize>> {
        let mut count = None;
        for (index, list) in self.inputs.iter().enumerate().filter_map(|(index, (_, list))| Some((index, (*list)?))) {
            let len = (list.len)(inputs, index)?;
            let expected = *count.get_or_insert(len);
            if len != expected {
                return Err(OpError::input(
                    index,
                    format!("has {len} items, expected {expected} as the list before it has"),
                ));
            }
        }
        Ok(count)
    }

    fn start(&self, given: &[Value], item: usize) -> BoxFuture<Outputs> {
        let mut run = self.net.run();
        for ((name, list), value) in self.inputs.iter().zip(given) {
            run = run.input(name, list.and_then(|list| (list.item)(value, item)).unwrap_or_else(|| value.clone()));
        }
        run.into_future()
    }

    /// Makes the calls, and gives the op's outputs. The first call that fails cancels the others.
    async fn call(&self, given: &[Value], count: Option<usize>) -> OpResult<Vec<Value>> {
        let column = |_| Ok(fallible::filled(Value::UNSET, count.unwrap_or(1))?);
        let mut columns = self.outputs.iter().map(column).collect::<OpResult<Vec<Vec<Value>>>>()?;
        let at_once = self.net.most_batched_rows().saturating_mul(2).max(CALLS_AT_ONCE);
        let calls = stream::iter(0..count.unwrap_or(1)).map(|item| self.start(given, item).map(move |it| (item, it)));
        let mut calls = calls.buffer_unordered(at_once);
        while let Some((item, answer)) = calls.next().await {
            let outputs = if count.is_some() { answer.map_err(|error| ItemFailed { item, error })? } else { answer? };
            for (column, name) in columns.iter_mut().zip(&self.outputs) {
                column[item] = outputs.value(name)?.clone();
            }
        }
        columns.into_iter().zip(&self.outputs).map(|(column, name)| (self.collect)(column, name)).collect()
    }
}

impl Op for CallOp {
    fn run(&self, cx: &mut OpContext<'_>) -> OpResult {
        let (callee, count) = (self.0.clone(), self.0.item_count(cx)?);
        let given = (0..cx.input_count()).map(|index| cx.value(index).cloned()).collect::<OpResult<Vec<_>>>()?;
        cx.finish_later(async move { callee.call(&given, count).await });
        Ok(())
    }
}

/// The values as a list of `T`, which may be [`Value`] itself.
fn list_of<T: Any + Clone + Send + Sync>(values: Vec<Value>, name: &str) -> OpResult<Value> {
    if TypeId::of::<T>() == TypeId::of::<Value>() {
        return Ok(Value::new(values));
    }
    let mut list: Vec<T> = fallible::with_capacity(values.len())?;
    for value in values {
        let wrong_type = || format!("the output `{name}` holds {}, expected {}", value.type_name(), type_name::<T>());
        list.push(value.get().cloned().ok_or_else(|| OpError::new(wrong_type()))?);
    }
    Ok(Value::new(list))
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
    inputs: Vec<(String, Option<List>)>,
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
        let items = List {
            len: |inputs, index| Ok(inputs.get::<Vec<T>>(index)?.len()),
            item: |list, item| list.get::<Vec<T>>()?.get(item).cloned().map(Value::new),
        };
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
        if let Some(name) = self.net.needed_inputs().find(|name| self.inputs.iter().all(|(given, _)| given != name)) {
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
        let callee = Callee { net, inputs, outputs: names.map(String::from).into(), collect };
        let op = graph.custom_op("Call", Schema::new(.., ..), CallOp(Arc::new(callee)));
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
        self.finish(names, |mut answers, _| Ok(answers.remove(0)))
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
        self.finish(names, list_of::<T>)
    }
}

impl<Times> fmt::Debug for Call<'_, Times> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Call").field("name", &self.name).finish_non_exhaustive()
    }
}
