//! From the loading flags to an engine and a loaded net.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use clap_lex::OsStrExt;
use ringmail::{
    CostProfile, DType, Engine, EngineBuilder, Graph, Limits, Load, Net, Run, SanityCheck, Settings, Tensor, npy,
};

use crate::arrays::{Values, refuse_brain_floats, values_of};
use crate::failure::{Outcome, failed, refused};
use crate::flags::{EngineFlags, LoadFlags, Place, RunningFlags};
use crate::made_up;
use crate::outputs::{Output, check_apart, check_writable};
use crate::terminal::Progress;

pub type Inputs = BTreeMap<String, Tensor>;

/// What `--config` gives.
pub fn read_settings(config: Option<&Path>) -> Outcome<Settings> {
    config.map_or(Ok(Settings::default()), Settings::open).map_err(refused)
}

pub fn engine_builder(flags: &EngineFlags) -> Outcome<EngineBuilder> {
    Ok(builder_with(read_settings(flags.config.as_deref())?, flags, None))
}

/// `net_workers` is the size of the pool if neither a flag nor the settings give one.
fn builder_with(settings: Settings, flags: &EngineFlags, net_workers: Option<usize>) -> EngineBuilder {
    let workers = flags.workers.or(settings.workers()).or(net_workers);
    let mut builder = Engine::builder().settings(settings);
    if let Some(workers) = workers {
        builder = builder.workers(workers);
    }
    if let Some(count) = flags.simulate_gpus {
        builder = builder.simulate_gpus(count);
    }
    if let Some(seed) = flags.seed {
        builder = builder.seed(seed);
    }
    if flags.insecure {
        builder = builder.insecure(true);
    }
    builder = flags.host.iter().fold(builder, |builder, (name, endpoint)| builder.host(name, endpoint));
    if flags.virtual_time { builder.virtual_time(true) } else { builder }
}

/// Reads the files and starts an engine, then lets `finish` load or plan the net. `outputs` must be other files.
///
/// With `dims`, the inputs that are not given are made up.
pub fn load_with<T>(
    flags: &LoadFlags,
    dims: Option<&[(String, usize)]>,
    sanity_check: bool,
    outputs: &[Output<'_>],
    finish: impl FnOnce(Load) -> ringmail::Result<T>,
) -> Outcome<(Engine, Values, T)> {
    let _progress = Progress::start(format!("loading {}", flags.net.display()), None);
    let settings = read_settings(flags.engine.config.as_deref())?;
    let limits = &settings.limits();
    let (net, init) = in_one_release(&flags.net, flags.init.as_deref());
    let graph = Graph::open_with_limits(net, limits).map_err(refused)?;
    let init = init.map(|path| Graph::open_with_limits(path, limits)).transpose().map_err(refused)?;
    let named = [&flags.init, &flags.engine.config].into_iter().flatten().chain([&flags.net]).map(PathBuf::as_path);
    let arrays = flags.input.iter().map(|argument| split_named(argument).map_or(&**argument, |(_, path)| path));
    let beside = init.iter().chain([&graph]).flat_map(Graph::data_files).chain(settings.files());
    check_apart(outputs, named.chain(arrays).chain(beside))?;
    let mut builder = builder_with(settings, &flags.engine, graph.max_parallel_ops());
    if sanity_check {
        builder = builder.sanity_check(SanityCheck::Always);
    }
    let mut inputs = read_inputs(&flags.input, limits)?;
    refuse_brain_floats(&graph, &inputs)?;
    // An init net may write the inputs.
    if let Some(dims) = dims.filter(|dims| init.is_none() || !dims.is_empty()) {
        made_up::add_missing(&graph, dims, limits, &mut inputs)?;
    }
    let inputs = values_of(inputs, &graph)?;
    let engine = builder.build().map_err(refused)?;

    let mut load = engine.load(graph).inputs(inputs.keys()).replicas(&flags.replica);
    if let Some(init) = init {
        load = load.init(init);
    }
    if !flags.fetch.is_empty() {
        load = load.outputs(&flags.fetch);
    }
    if let Some(net_type) = flags.net_type {
        load = load.net_type(net_type);
    }
    if let Some(precision) = flags.precision {
        load = load.precision(precision);
    }
    if let Some(workers) = flags.engine.workers {
        load = load.max_parallel_ops(workers);
    }
    let tensors = || inputs.iter().filter_map(|(name, value)| Some((name, value.as_tensor()?)));
    let with_examples =
        |load: Load| tensors().fold(load, |load, (name, tensor)| load.example_input(name, tensor.clone()));
    load = match flags.place {
        Some(Place::On(device)) => load.place(device),
        Some(Place::Auto) => with_examples(load.place_auto()),
        Some(Place::Throughput) => with_examples(load.place_for_throughput()),
        None => load,
    };
    if let Some(path) = &flags.costs {
        load = load.cost_profile(CostProfile::open_with_limits(path, limits).map_err(refused)?);
    }
    if flags.rename {
        load = load.rename(true);
    }
    let finished = finish(load).map_err(refused)?;
    Ok((engine, inputs, finished))
}

/// Follows the links to the folder that two files share just once, so that a flip of one cannot mix two releases.
fn in_one_release(net: &Path, init: Option<&Path>) -> (PathBuf, Option<PathBuf>) {
    let pinned = || {
        let init = init?;
        let shared = net.ancestors().skip(1).find(|folder| init.starts_with(folder))?;
        let real = shared.canonicalize().ok().filter(|real| std::path::absolute(shared).is_ok_and(|it| it != *real))?;
        Some((real.join(net.strip_prefix(shared).ok()?), Some(real.join(init.strip_prefix(shared).ok()?))))
    };
    pinned().unwrap_or_else(|| (net.into(), init.map(PathBuf::from)))
}

/// A net that is ready to run, and what to feed it.
#[derive(Clone)]
pub struct Loaded {
    pub engine: Engine,
    pub net: Net,
    inputs: Values,
}

impl Loaded {
    /// `output` is the file for the outputs, if they are to be saved. `dims` is as for [`load_with`].
    pub fn new(flags: &RunningFlags, dims: Option<&[(String, usize)]>, output: Option<&Path>) -> Outcome<Loaded> {
        let save_costs = flags.save_costs.as_deref();
        output.into_iter().chain(save_costs).try_for_each(check_writable)?;
        let outputs = [("--output", output), ("--trace", flags.trace.as_deref()), ("--save-costs", save_costs)];
        // Only the saved costs may replace the profile, since they add to it.
        check_apart(&outputs[..2], &flags.load.costs)?;
        let (engine, inputs, net) = load_with(&flags.load, dims, flags.sanity_check, &outputs, Load::wait)?;
        Ok(Loaded { engine, net, inputs })
    }

    /// Does what `--save-costs` asks.
    pub fn save_costs(&self, flags: &RunningFlags) -> Outcome {
        flags.save_costs.iter().try_for_each(|path| self.net.cost_profile().save(path).map_err(failed))
    }

    /// A run's error, and the likely cause if that is an array of NumPy's default type.
    pub fn explain(&self, error: ringmail::Error) -> String {
        let message = error.to_string();
        let double = self.inputs.iter().find(|(_, value)| value.as_tensor().is_some_and(|it| it.dtype() == DType::F64));
        match double.filter(|_| message.contains("float64") && message.contains("float32")) {
            Some((name, _)) => {
                format!(
                    "{message}\nthe input `{name}` is float64, NumPy's default; convert it with `astype(\"float32\")`"
                )
            }
            None => message,
        }
    }

    /// A run with every input given.
    pub fn run(&self) -> Run<'_> {
        self.inputs.iter().fold(self.net.run(), |run, (name, tensor)| run.input(name, tensor.clone()))
    }
}

fn read_inputs(arguments: &[PathBuf], limits: &Limits) -> Outcome<Inputs> {
    let mut inputs = Inputs::new();
    for argument in arguments {
        let arrays = match split_named(argument) {
            Some((name, path)) => npy::read_with_limits(path, limits).map(|tensor| vec![(name, tensor)]),
            None if argument.extension().is_some_and(|extension| extension == "npy") => {
                return Err(refused(format!("an npy file has no name; expected --input NAME={}", argument.display())));
            }
            None => npy::read_archive_with_limits(argument, limits),
        };
        for (name, tensor) in arrays.map_err(refused)? {
            if inputs.contains_key(&name) {
                return Err(refused(format!("input `{name}` is given a second time by {}", argument.display())));
            }
            inputs.insert(name, tensor);
        }
    }
    Ok(inputs)
}

/// Splits `NAME=FILE`. Both names and paths may hold `=`, so a reading under which the file exists wins.
fn split_named(argument: &Path) -> Option<(String, &Path)> {
    if argument.exists() {
        return None;
    }
    let (mut splits, mut name, mut rest) = (Vec::new(), String::new(), argument.as_os_str());
    while let Some((before, after)) = rest.split_once("=")
        && let Some(before) = before.to_str()
    {
        name += before;
        splits.push((name.clone(), Path::new(after)));
        name.push('=');
        rest = after;
    }
    let existing = splits.iter().position(|(_, path)| path.exists());
    splits.into_iter().nth(existing.unwrap_or(0))
}
