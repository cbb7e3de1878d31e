//! From the loading flags to an engine and a loaded net.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use ringmail::{
    CostProfile, DType, Engine, EngineBuilder, Graph, Limits, Load, Net, Run, SanityCheck, Settings, Tensor, npy,
};

use crate::failure::{Outcome, failed, refused};
use crate::flags::{EngineFlags, LoadFlags, Place, RunningFlags};
use crate::run::check_writable;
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

/// Reads the files and starts an engine, then lets `finish` load or plan the net.
pub fn load_with<T>(
    flags: &LoadFlags,
    sanity_check: bool,
    finish: impl FnOnce(Load) -> ringmail::Result<T>,
) -> Outcome<(Engine, Inputs, T)> {
    let _progress = Progress::start(format!("loading {}", flags.net.display()), None);
    let settings = read_settings(flags.engine.config.as_deref())?;
    let limits = &settings.limits();
    let graph = Graph::open_with_limits(&flags.net, limits).map_err(refused)?;
    let mut builder = builder_with(settings, &flags.engine, graph.max_parallel_ops());
    if sanity_check {
        builder = builder.sanity_check(SanityCheck::Always);
    }
    let inputs = read_inputs(&flags.input, limits)?;
    let engine = builder.build().map_err(refused)?;

    let mut load = engine.load(graph).inputs(inputs.keys()).replicas(&flags.replica);
    if let Some(path) = &flags.init {
        load = load.init(Graph::open_with_limits(path, limits).map_err(refused)?);
    }
    if !flags.fetch.is_empty() {
        load = load.outputs(&flags.fetch);
    }
    if let Some(net_type) = flags.net_type {
        load = load.net_type(net_type);
    }
    if let Some(workers) = flags.engine.workers {
        load = load.max_parallel_ops(workers);
    }
    load = match flags.place {
        Some(Place::On(device)) => load.place(device),
        Some(Place::Auto) => {
            inputs.iter().fold(load.place_auto(), |load, (name, tensor)| load.example_input(name, tensor.clone()))
        }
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

/// A net that is ready to run, and what to feed it.
#[derive(Clone)]
pub struct Loaded {
    pub engine: Engine,
    net: Net,
    inputs: Inputs,
}

impl Loaded {
    pub fn new(flags: &RunningFlags) -> Outcome<Loaded> {
        flags.save_costs.as_deref().map_or(Ok(()), check_writable)?;
        let (engine, inputs, net) = load_with(&flags.load, flags.sanity_check, Load::wait)?;
        Ok(Loaded { engine, net, inputs })
    }

    /// Does what `--save-costs` asks.
    pub fn save_costs(&self, flags: &RunningFlags) -> Outcome {
        flags.save_costs.iter().try_for_each(|path| self.net.cost_profile().save(path).map_err(failed))
    }

    /// A run's error, and the likely cause if that is an array of NumPy's default type.
    pub fn explain(&self, error: ringmail::Error) -> String {
        let message = error.to_string();
        let double = self.inputs.iter().find(|(_, tensor)| tensor.dtype() == DType::F64);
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
            Some((name, path)) => npy::read_with_limits(path, limits).map(|tensor| vec![(name.to_string(), tensor)]),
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
fn split_named(argument: &Path) -> Option<(&str, &Path)> {
    let text = argument.to_str().filter(|_| !argument.exists())?;
    let mut splits = text.match_indices('=').map(|(at, _)| (&text[..at], Path::new(&text[at + 1..])));
    splits.clone().find(|(_, path)| path.exists()).or(splits.next())
}
