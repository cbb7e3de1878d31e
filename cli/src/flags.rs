//! The commands and their flags. Scripts depend on these names.

use std::path::PathBuf;
use std::time::Duration;

use clap::builder::RangedU64ValueParser;
use clap::{Args, Parser};
use clap_complete::Shell;
use ringmail::{Device, NetType, Precision};

/// Runs operator nets on a CPU pool and GPUs at once, with the answer of running them in order.
#[derive(Parser)]
#[command(name = "ringmail", version, args_override_self = true)]
#[command(after_help = "Exit status: 0 done, 1 a run failed, 2 refused before running. RUST_LOG sets the log level.")]
pub enum Command {
    /// Run a net and show or save its outputs
    Run(RunFlags),
    /// Show what a model takes and gives, and whether it is supported. Reads no weights
    Inspect(InspectFlags),
    /// Show how a net would run: waits, placement, chains and copies. Needs no init net or inputs
    Plan(PlanFlags),
    /// Time whole runs of a net, after a warm-up
    Bench(BenchFlags),
    /// Generate text with a decoder
    #[cfg(feature = "generate")]
    Generate(GenerateFlags),
    /// Serve models to Triton's, KServe's and OpenAI's clients
    #[cfg(feature = "serve")]
    Serve(ServeFlags),
    /// Say why a traced run took the time it did
    Report(ReportFlags),
    /// Run ops for clients on other hosts
    Worker(WorkerFlags),
    /// List the op types
    Ops(OpsFlags),
    /// List the devices
    Devices(DevicesFlags),
    /// Print a script that makes a shell complete these commands and flags
    Completions {
        /// The shell that is to read it
        shell: Shell,
    },
}

#[derive(Args)]
#[command(next_help_heading = "Engine")]
pub struct EngineFlags {
    /// Engine settings; flags win over them
    #[arg(long, value_name = "FILE.toml")]
    pub config: Option<PathBuf>,
    /// CPU worker threads [default: the net's num_workers, else the CPUs this process may use]
    #[arg(long, value_name = "N", value_parser = count::<usize>)]
    pub workers: Option<usize>,
    /// Simulate GPUs 0 to N-1
    #[arg(long, value_name = "N")]
    pub simulate_gpus: Option<usize>,
    /// Run every device on a virtual clock, where Sleep and Spin cost no real time
    #[arg(long)]
    pub virtual_time: bool,
    /// Fix random fills and the order of simulated events
    #[arg(long, value_name = "N")]
    pub seed: Option<u64>,
    /// Where the worker NAME listens, such as tcp/127.0.0.1:7447, or `simulated`; repeatable
    #[arg(long, value_name = "NAME=ENDPOINT", value_parser = host)]
    pub host: Vec<(String, String)>,
    /// Allow tcp/ endpoints beyond loopback, with no encryption and no check of who connects. It also lets `serve` listen beyond loopback with no API key
    #[arg(long)]
    pub insecure: bool,
}

#[derive(Args)]
#[command(next_help_heading = "Loading")]
pub struct LoadFlags {
    /// An ONNX model, or a Caffe2 net in text or binary
    #[arg(help_heading = None)]
    pub net: PathBuf,
    /// A net to run once first; what it writes becomes the workspace
    #[arg(long, value_name = "NET")]
    pub init: Option<PathBuf>,
    /// Inputs of the run, which hide workspace blobs of the same name; repeatable
    #[arg(long, value_name = "FILE.npz|NAME=FILE.npy")]
    pub input: Vec<PathBuf>,
    /// An output, which may be any blob; repeatable [default: the declared outputs, else the blobs nothing reads]
    #[arg(long, value_name = "NAME")]
    pub fetch: Vec<String>,
    /// Override the net's type: simple, async_simple, dag, async_dag, async_scheduling or parallel
    #[arg(long = "type", value_name = "T")]
    pub net_type: Option<NetType>,
    /// Put ops that name no device on `cpu` or `gpu:N`, after `NAME/` for another host; with `auto` where a run is
    /// predicted to end soonest; or with `throughput` in stages that fit their GPUs
    #[arg(long, value_name = "DEVICE|auto|throughput", value_parser = place)]
    pub place: Option<Place>,
    /// The narrowest type for the operands of products and convolutions: float32, bfloat16 or float16 [default: the
    /// model's own]
    #[arg(long, value_name = "P")]
    pub precision: Option<Precision>,
    /// Place and order ops by the costs that --save-costs measured
    #[arg(long, value_name = "FILE.json")]
    pub costs: Option<PathBuf>,
    /// Put the whole net here too, and spread the runs: a device, a host's name, or `gpus` for every local GPU; repeatable
    #[arg(long, value_name = "WHERE")]
    pub replica: Vec<String>,
    /// Drop the waits that exist only because a name is reused, by giving each write its own buffer
    #[arg(long)]
    pub rename: bool,
    #[command(flatten)]
    pub engine: EngineFlags,
}

#[derive(Clone, Copy)]
pub enum Place {
    On(Device),
    Auto,
    Throughput,
}

// What `run` and `bench` share.
#[derive(Args)]
pub struct RunningFlags {
    /// Save a trace of the runs, for Perfetto or `ringmail report`
    #[arg(long, value_name = "FILE.json")]
    pub trace: Option<PathBuf>,
    /// Save what each op took, with any costs from --costs
    #[arg(long, value_name = "FILE.json")]
    pub save_costs: Option<PathBuf>,
    /// Check that no blob changes after it is written
    #[arg(long)]
    pub sanity_check: bool,
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub load: LoadFlags,
}

#[derive(Args)]
pub struct RunFlags {
    /// Save the last run's outputs. A command that fails leaves the file untouched
    #[arg(long, value_name = "FILE.npz")]
    pub output: Option<PathBuf>,
    /// Run this many times, one after another; state carries over
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = count::<u64>)]
    pub runs: u64,
    /// Fail a run that takes longer than this
    #[arg(long, value_name = "N")]
    pub deadline_ms: Option<u64>,
    #[command(flatten)]
    pub common: RunningFlags,
}

#[derive(Args)]
pub struct InspectFlags {
    /// An ONNX model, or a Caffe2 net in text or binary
    pub net: PathBuf,
    /// Settings, of which the limits count here
    #[arg(long, value_name = "FILE.toml")]
    pub config: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct PlanFlags {
    /// Print one JSON object
    #[arg(long, group = "format")]
    pub json: bool,
    /// Print a graph for Graphviz
    #[arg(long, group = "format")]
    pub dot: bool,
    /// Print a drawing; Graphviz is not needed
    #[arg(long, group = "format")]
    pub svg: bool,
    #[command(flatten)]
    pub load: LoadFlags,
}

#[derive(Args)]
pub struct BenchFlags {
    /// Time this many runs in all
    #[arg(long, value_name = "N", value_parser = count::<u64>, conflicts_with = "seconds")]
    pub runs: Option<u64>,
    /// Time runs for this long
    #[arg(long, value_name = "S", default_value = "3", value_parser = seconds)]
    pub seconds: Duration,
    /// Callers that run the net at once
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = RangedU64ValueParser::<u64>::new().range(1..=10_000))]
    pub concurrency: u64,
    /// Make the callers tokio tasks instead of blocking threads
    #[arg(long = "async")]
    pub asynchronous: bool,
    /// The size of a free dimension, in the inputs that are not given and so are made up; repeatable [default: 1]
    #[arg(long, value_name = "NAME=N", value_parser = dimension)]
    pub dim: Vec<(String, usize)>,
    #[command(flatten)]
    pub common: RunningFlags,
}

#[cfg(feature = "generate")]
#[derive(Args)]
#[command(group = clap::ArgGroup::new("prompts").required(true))]
pub struct GenerateFlags {
    /// A decoder's folder, as Optimum or ONNX Runtime GenAI leaves it
    pub folder: PathBuf,
    /// The text to go on from. The new text is printed as it comes
    #[arg(long, value_name = "TEXT", group = "prompts", allow_hyphen_values = true)]
    pub prompt: Option<String>,
    /// A list of prompts, each a list of token ids, which all start at once
    #[arg(long, value_name = "FILE.json", group = "prompts")]
    pub ids: Option<PathBuf>,
    /// Make the prompt a user's message in the folder's chat template
    #[arg(long, conflicts_with = "ids")]
    pub chat: bool,
    /// The most new tokens for each prompt
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = count::<usize>)]
    pub new: usize,
    /// Go on after the token with which the model ends a text
    #[arg(long)]
    pub ignore_eos: bool,
    /// End where the new text has this string; repeatable
    #[arg(long, value_name = "TEXT")]
    pub stop: Vec<String>,
    /// Draw tokens at this temperature, with --seed; 0 takes the likeliest
    #[arg(long, value_name = "T", default_value_t = 0.0)]
    pub temperature: f32,
    /// Draw only from this many of the likeliest tokens; 0 sets no limit
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub top_k: usize,
    /// Draw only from the fewest tokens that have this share of the probability
    #[arg(long, value_name = "P", default_value_t = 1.0)]
    pub top_p: f32,
    /// Which of the folder's models to run, such as onnx/model_q4.onnx
    #[arg(long, value_name = "FILE")]
    pub model: Option<PathBuf>,
    /// Run it on `cpu` or `gpu:N`
    #[arg(long, value_name = "DEVICE")]
    pub place: Option<Device>,
    /// Run it here too, and spread the prompts: `cpu`, `gpu:N`, or `gpus` for every local GPU; repeatable
    #[arg(long, value_name = "WHERE", conflicts_with = "place")]
    pub replica: Vec<String>,
    /// The narrowest type for the operands of products: float32, bfloat16 or float16 [default: the model's own]
    #[arg(long, value_name = "P")]
    pub precision: Option<Precision>,
    /// Print one JSON object, with rates that are timed after a warm-up
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub engine: EngineFlags,
}

#[cfg(feature = "serve")]
#[derive(Args)]
pub struct ServeFlags {
    /// A model's name, and its file or folder
    #[arg(value_name = "NAME=PATH", value_parser = named_path)]
    pub models: Vec<(String, PathBuf)>,
    /// Where to listen, for HTTP and gRPC alike; port 0 takes a free one. Beyond loopback it needs an API key or --insecure
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:8000")]
    pub listen: String,
    /// The settings of the server and of each model: keys, TLS, limits, pooling and state
    #[arg(long, value_name = "FILE.toml")]
    pub settings: Option<PathBuf>,
    /// A key that clients must send; repeatable. RINGMAIL_API_KEY gives one that others on this machine cannot see
    #[arg(long, value_name = "KEY")]
    pub api_key: Vec<String>,
    /// Let clients load and unload the models that are named here or in the settings
    #[arg(long)]
    pub load_by_request: bool,
    #[command(flatten)]
    pub engine: EngineFlags,
}

#[derive(Args)]
pub struct ReportFlags {
    /// A trace that ringmail wrote
    pub trace: PathBuf,
    /// Settings, of which the limit on a file's size counts here
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// The net to report on, as the report lists it [default: the outermost]
    #[arg(long, value_name = "NAME")]
    pub net: Option<String>,
    /// The run to report on, by its number [default: the slowest]
    #[arg(long, value_name = "N")]
    pub run: Option<u64>,
    /// Also write one self-contained page, with a timeline
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,
    /// Print every row of long tables
    #[arg(long)]
    pub all: bool,
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct WorkerFlags {
    /// The name that clients know it by
    #[arg(long)]
    pub name: String,
    /// Where to listen; port 0 takes a free one. Beyond loopback it needs tls/ or --insecure
    #[arg(long, value_name = "ENDPOINT", default_value = "tcp/127.0.0.1:7447")]
    pub listen: String,
    #[command(flatten)]
    pub engine: EngineFlags,
}

#[derive(Args)]
pub struct OpsFlags {
    /// Show only these types, with their arguments
    #[arg(value_name = "TYPE")]
    pub types: Vec<String>,
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct DevicesFlags {
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub engine: EngineFlags,
}

fn count<T: TryFrom<u64>>(text: &str) -> Result<T, &'static str> {
    let count = text.parse::<u64>().ok().filter(|&count| count > 0);
    count.and_then(|count| count.try_into().ok()).ok_or("expected a whole number above 0")
}

fn host(text: &str) -> Result<(String, String), &'static str> {
    let (name, endpoint) = text.split_once('=').ok_or("expected NAME=ENDPOINT, such as tower=tcp/127.0.0.1:7447")?;
    Ok((name.into(), endpoint.into()))
}

#[cfg(feature = "serve")]
fn named_path(text: &str) -> Result<(String, PathBuf), &'static str> {
    let (name, path) = text.split_once('=').ok_or("expected NAME=PATH, such as embed=all-MiniLM-L6-v2")?;
    Ok((name.into(), path.into()))
}

fn dimension(text: &str) -> Result<(String, usize), &'static str> {
    let parsed = text.rsplit_once('=').and_then(|(name, size)| Some((name.into(), size.parse().ok()?)));
    parsed.ok_or("expected NAME=N, such as batch_size=8")
}

fn place(text: &str) -> Result<Place, String> {
    match text {
        "auto" => Ok(Place::Auto),
        "throughput" => Ok(Place::Throughput),
        device => device.parse().map(Place::On).map_err(|why| format!("{why}, or else `auto` or `throughput`")),
    }
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let time = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    time.filter(|time| !time.is_zero()).ok_or("expected a number of seconds above 0")
}
