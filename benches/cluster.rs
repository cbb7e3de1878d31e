//! What it costs to cross hosts, on loopback, beside a bare Zenoh exchange; and how far a pipeline scales.
//!
//! `cargo bench --bench cluster -- [hop] [bulk] [gibibyte] [pipeline] [client]`. The other processes are this program.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use ringmail::{DType, Device, Engine, Graph, Net, Tensor};
use serde_json::json;
use zenoh::bytes::ZBytes;
use zenoh::pubsub::Publisher;
use zenoh::qos::CongestionControl;
use zenoh::{Session, Wait};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// The two sides take turns this often, so that a machine whose speed drifts treats them alike.
const ROUNDS: usize = 9;
const HOPS: u32 = 100;
const BULK_BYTES: usize = 64 << 20;

/// Another process in some role. It ends with this one.
struct Other(Child, String);

impl Other {
    fn start(role: &str) -> Result<Other> {
        let mut command = Command::new(std::env::current_exe()?);
        let mut child = command.args(["--be", role]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let endpoint =
            BufReader::new(child.stdout.take().ok_or("no output")?).lines().next().ok_or("it did not start")??;
        Ok(Other(child, endpoint))
    }
}

impl Drop for Other {
    fn drop(&mut self) {
        // It may have ended already.
        let _ = (self.0.kill(), self.0.wait());
    }
}

fn open(listen: &[&str], connect: &[&str]) -> Result<Session> {
    let off = json!({ "enabled": false });
    let config = json!({
        "listen": { "endpoints": listen }, "connect": { "endpoints": connect },
        "scouting": { "multicast": off, "gossip": off },
    });
    zenoh::open(zenoh::Config::from_json5(&config.to_string())?).wait()
}

fn publisher(session: &Session, key: &'static str) -> Result<Publisher<'static>> {
    session.declare_publisher(key).congestion_control(CongestionControl::Block).wait()
}

/// Serves as a worker of this name, or as `echo`, which returns a message of up to 1 KiB and swallows a larger one.
fn be(role: &str) -> Result {
    let wait = |endpoint: &str| {
        println!("{endpoint}");
        Ok(std::io::stdin().read_line(&mut String::new()).map(drop)?)
    };
    if role != "echo" {
        let worker = Engine::builder().workers(1).build()?.serve(role, "tcp/127.0.0.1:0")?;
        return wait(&worker.endpoint());
    }
    let endpoint = format!("tcp/{}", std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?);
    let session = open(&[&endpoint], &[])?;
    let back = publisher(&session, "back")?;
    let echo = move |sample: zenoh::sample::Sample| {
        if sample.payload().len() <= 1024 {
            back.put(sample.payload().clone()).wait().expect("the caller is there");
        }
    };
    let _subscriber = session.declare_subscriber("there").callback(echo).wait()?;
    wait(&endpoint)
}

/// The calling side of a bare exchange.
struct Bare {
    there: Publisher<'static>,
    answers: mpsc::Receiver<()>,
    session: Session,
    _echo: Other,
}

impl Bare {
    fn start() -> Result<Bare> {
        let (echo, (answered, answers)) = (Other::start("echo")?, mpsc::channel());
        let session = open(&[], &[&echo.1])?;
        session.declare_subscriber("back").callback(move |_| _ = answered.send(())).background().wait()?;
        let bare = Bare { there: publisher(&session, "there")?, answers, session, _echo: echo };
        // A put is dropped until the subscribers are known.
        while bare.there.put(ZBytes::new()).wait().is_ok()
            && bare.answers.recv_timeout(Duration::from_millis(200)).is_err()
        {}
        Ok(bare)
    }

    /// Sends the messages, of which only the last is answered, and waits for that.
    fn exchange(&self, messages: &[ZBytes]) -> Result {
        messages.iter().try_for_each(|message| self.there.put(message.clone()).wait())?;
        Ok(self.answers.recv_timeout(Duration::from_secs(60))?)
    }
}

impl Drop for Bare {
    fn drop(&mut self) {
        // Nothing is left to measure.
        let _ = self.session.close().wait();
    }
}

fn cluster(count: usize) -> Result<(Engine, Vec<Other>)> {
    let workers = (0..count).map(|host| Other::start(&format!("h{host}"))).collect::<Result<Vec<_>>>()?;
    let hosts = workers.iter().enumerate();
    Ok((
        hosts
            .fold(Engine::builder().workers(1), |engine, (host, at)| engine.host(format!("h{host}"), &at.1))
            .build()?,
        workers,
    ))
}

/// Passes `x` through one op of this type on each device.
fn chain(engine: &Engine, op_type: &str, devices: impl IntoIterator<Item = String>) -> Result<Net> {
    let mut g = Graph::new();
    let mut x = g.input::<Tensor>("x");
    for (stage, device) in devices.into_iter().enumerate() {
        x = g.op(op_type).input(x).on(device.parse::<Device>()?).output(format!("x{stage}"));
    }
    Ok(engine.load(g).wait()?)
}

/// The median seconds that each of the sides takes, over turns of `repeats` calls.
fn race<const N: usize>(sides: [(usize, &dyn Fn() -> Result); N]) -> Result<[f64; N]> {
    let mut times = [(); N].map(|()| Vec::new());
    for _ in 0..ROUNDS {
        for (&(repeats, side), times) in sides.iter().zip(&mut times) {
            for _ in 0..repeats {
                let start = Instant::now();
                side()?;
                times.push(start.elapsed());
            }
        }
    }
    Ok(times.map(|mut times| {
        times.sort_unstable();
        times[times.len() / 2].as_secs_f64()
    }))
}

fn hop() -> Result {
    let (bare, (engine, _workers)) = (Bare::start()?, cluster(2)?);
    let (x, message) = (Tensor::zeros(DType::F32, [256])?, [ZBytes::from(vec![0; 1024])]);
    let to_and_fro = chain(&engine, "Alias", (1..HOPS).map(|hop| format!("h{}/cpu", hop % 2)))?;
    let there_and_back = chain(&engine, "Alias", ["h0/cpu".into()])?;
    let run = |net: &Net| Ok(net.run().input("x", x.clone()).wait().map(drop)?);
    let [bare, hops, whole] =
        race([(300, &|| bare.exchange(&message)), (6, &|| run(&to_and_fro)), (300, &|| run(&there_and_back))])?;
    let (bare, hop, whole) = (bare / 2.0 * 1e6, hops / f64::from(HOPS) * 1e6, whole * 1e6);
    println!("a hop of 1 KiB: {hop:.1} us, bare {bare:.1} us: {:.2}x", hop / bare);
    println!(
        "a whole run of one op on a worker: {whole:.1} us, a bare round trip {:.1} us: {:.2}x",
        2.0 * bare,
        whole / bare / 2.0
    );
    Ok(())
}

fn bulk() -> Result {
    let (bare, (engine, _workers)) = (Bare::start()?, cluster(1)?);
    let (net, x) = (chain(&engine, "Spin", ["h0/cpu".into()])?, Tensor::from(vec![1u8; BULK_BYTES]));
    let cut =
        |bytes| (0..BULK_BYTES / bytes).map(|_| vec![1u8; bytes].into()).chain([ZBytes::new()]).collect::<Vec<_>>();
    let (whole, pieces) = (cut(BULK_BYTES), cut(512 << 10));
    let run = || Ok(net.run().input("x", x.clone()).wait().map(drop)?);
    let speeds = race([(2, &run), (2, &|| bare.exchange(&whole)), (2, &|| bare.exchange(&pieces))])?;
    let [own, whole, pieces] = speeds.map(|seconds| BULK_BYTES as f64 / seconds / 1e6);
    println!("64 MiB: {own:.0} MB/s; bare in one message {whole:.0} MB/s: {:.0}%", 100.0 * own / whole);
    println!(
        "        bare in pieces of 512 KiB that are not put together {pieces:.0} MB/s: {:.0}%",
        100.0 * own / pieces
    );
    Ok(())
}

fn gibibyte() -> Result {
    let (engine, _workers) = cluster(2)?;
    let (net, x) =
        (chain(&engine, "Copy", ["h0/cpu".into(), "h1/cpu".into()])?, Tensor::from((0..1 << 28).collect::<Vec<i32>>()));
    let start = Instant::now();
    let outputs = net.run().input("x", x.clone()).wait()?;
    let time = start.elapsed();
    (outputs.tensor("x1")? == &x).then_some(()).ok_or("the tensor came back changed")?;
    println!("1 GiB went to one worker, on to another and back, unchanged, in {time:.2?}");
    Ok(())
}

fn all_at_once(engine: &Engine, net: &Net, x: &Tensor, runs: u32) -> Result {
    Ok(engine.block_on(try_join_all((0..runs).map(|_| net.run().input("x", x.clone()).into_future()))).map(drop)?)
}

fn pipeline() -> Result {
    let (hosts, gpus, runs, stage) = (64, 8, 500, Duration::from_millis(1));
    let builder = Engine::builder().virtual_time(true).seed(1).workers(4).simulate_gpus(gpus).op_cost("Relu", stage);
    let engine = (0..hosts).fold(builder, |builder, host| builder.host(format!("h{host}"), "simulated")).build()?;
    let net = chain(&engine, "Relu", (0..hosts * gpus).map(|stage| format!("h{}/gpu:{}", stage / gpus, stage % gpus)))?;
    let (start, x) = (engine.now(), Tensor::zeros(DType::F32, [1024])?);
    all_at_once(&engine, &net, &x, runs)?;
    let (time, ideal) = (engine.now() - start, stage * (runs + (hosts * gpus) as u32 - 1));
    println!(
        "simulated, {hosts} hosts of {gpus} GPUs, {stage:?} a stage: {runs} runs in {time:.1?}, ideally {ideal:?}: {:.1}%",
        100.0 * ideal.div_duration_f64(time)
    );
    Ok(())
}

/// The processor time of all this process's threads. It needs Linux.
fn own_time() -> Result<Duration> {
    let mut total = Duration::ZERO;
    for thread in std::fs::read_dir("/proc/self/task")? {
        let counts = std::fs::read_to_string(thread?.path().join("schedstat")).unwrap_or_default();
        total += Duration::from_nanos(counts.split(' ').next().and_then(|ns| ns.parse().ok()).unwrap_or(0));
    }
    Ok(total)
}

/// Virtual time gives the client's bookkeeping for free, so its limit is measured with real workers.
fn client() -> Result {
    for hosts in [1, 8, 64] {
        let (engine, _workers) = cluster(hosts)?;
        let (net, x) =
            (chain(&engine, "Relu", (0..hosts).map(|host| format!("h{host}/cpu")))?, Tensor::zeros(DType::F32, [256])?);
        all_at_once(&engine, &net, &x, 64)?;
        let (before, rounds) = (own_time()?, 256 / hosts as u32);
        (0..rounds).try_for_each(|_| all_at_once(&engine, &net, &x, 64))?;
        let each = (own_time()? - before) / (64 * rounds);
        println!(
            "{hosts} hosts: the client works {each:.1?} a run, so one core starts {:.0} runs a second",
            1.0 / each.as_secs_f64()
        );
    }
    Ok(())
}

fn main() -> Result {
    let words: Vec<String> = std::env::args().skip(1).filter(|word| word != "--bench").collect();
    if let [flag, role] = &words[..]
        && flag == "--be"
    {
        return be(role);
    }
    let parts = [
        ("hop", hop as fn() -> Result),
        ("bulk", bulk),
        ("gibibyte", gibibyte),
        ("pipeline", pipeline),
        ("client", client),
    ];
    let is_wanted = |name: &str| words.is_empty() || words.iter().any(|word| word == name);
    parts.into_iter().filter(|(name, _)| is_wanted(name)).try_for_each(|(_, part)| part())
}
