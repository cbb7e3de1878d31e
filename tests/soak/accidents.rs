//! The faults of one history, and which errors they excuse.

use std::time::Duration;

use rand::RngExt;
use rand::seq::IndexedRandom;
use rand_pcg::Pcg64Mcg;
use ringmail::testing::{Fault, Network};
use ringmail::{Device, Engine, Error, ErrorKind};

use crate::tally::Tally;

pub const GPUS: usize = 3;
pub const HOSTS: [&str; 2] = ["a", "b"];
/// The nets are loaded by then, and the requests and accidents begin.
pub const START: Duration = Duration::from_secs(1);

/// A time within the stretch in which requests are made.
pub fn moment(random: &mut Pcg64Mcg) -> Duration {
    Duration::from_micros(random.random_range(0..30_000))
}

pub fn local_gpu(random: &mut Pcg64Mcg) -> Device {
    Device::gpu(random.random_range(0..GPUS as u32))
}

type Act = fn(&Network, &str);

/// What befalls a host, each with what mends it.
const MISHAPS: [(&str, [Act; 2]); 4] = [
    ("killed", [Network::kill, Network::restart]),
    ("frozen", [Network::freeze, Network::thaw]),
    ("cut off", [|network, host| network.partition("", host), |network, host| network.heal("", host)]),
    ("on a noisy network", [|network, _| network.disturb(0.05), |network, _| network.disturb(0.0)]),
];

pub struct Accidents {
    pub has_hosts: bool,
    /// Each with its name, and the kind of error that it may cause.
    pub faults: Vec<(Fault, &'static str, Option<ErrorKind>)>,
    /// Which of the mishaps befalls the first host, when, and for how long.
    mishap: Option<(usize, Duration, Duration)>,
}

fn random_fault(random: &mut Pcg64Mcg, has_hosts: bool) -> (Fault, &'static str, Option<ErrorKind>) {
    let device = if has_hosts && random.random_bool(0.3) { "b/gpu:0".parse().unwrap() } else { local_gpu(random) };
    let (fault, name, kind) = match random.random_range(0..8) {
        0 => (Fault::fail_launch(device), "fail at launch", Some(ErrorKind::Op)),
        1 => (Fault::fail_at_fence(device), "fail at fence", Some(ErrorKind::Op)),
        2 => (Fault::out_of_memory(device), "out of memory", Some(ErrorKind::OutOfMemory)),
        3 => (Fault::delay(device, moment(random)), "delay", None),
        4 => (Fault::slow(device, 3.0), "slow", None),
        5 => (Fault::hang(device), "hang", Some(ErrorKind::DeviceLost)),
        _ => (Fault::lose(device), "lose", Some(ErrorKind::DeviceLost)),
    };
    let fault = match random.random_range(0..6) {
        0 => fault.in_copies(),
        1 => fault.at_op_named("Mul"),
        2 => fault.in_net("net0"),
        3 => fault.at_random(0.2),
        _ => fault,
    };
    let fault = match random.random_range(0..4) {
        0 => fault.heal_after(moment(random)),
        1 => fault.times(random.random_range(1..4)),
        _ => fault,
    };
    (fault.at_time(START + moment(random)).optional(), name, kind)
}

impl Accidents {
    pub fn draw(random: &mut Pcg64Mcg) -> Accidents {
        let has_hosts = random.random_bool(0.4);
        let faults = (0..random.random_range(0..3)).map(|_| random_fault(random, has_hosts)).collect();
        let lasts = *[moment(random), Duration::from_secs(5)].choose(random).unwrap();
        let mishap = (has_hosts && random.random_bool(0.6)).then(|| (random.random_range(0..4), moment(random), lasts));
        Accidents { has_hosts, faults, mishap }
    }

    /// Plays the mishap. It must be begun at [`START`].
    pub async fn befall_host(&self, engine: &Engine, tally: &Tally) {
        let Some((mishap, start, lasts)) = self.mishap else { return };
        let (name, acts) = MISHAPS[mishap];
        tally.add(format!("host: {name}"), 1);
        for (wait, act) in [start, lasts].into_iter().zip(acts) {
            engine.sleep(wait).await;
            act(&Network::of(engine), HOSTS[0]);
        }
    }

    fn struck(&self) -> impl Iterator<Item = (Device, ErrorKind)> {
        let struck = self.faults.iter().filter(|(fault, ..)| fault.strike_count() > 0);
        struck.filter_map(|(fault, _, kind)| Some((fault.device(), (*kind)?)))
    }

    /// A worker that has lost touch with the first host reports that as its own failure.
    fn is_cut_off(&self, device: Device) -> bool {
        self.mishap.is_some() && device.host().is_some()
    }

    /// Whether anything has gone wrong so far that would keep a replica on this device from answering.
    pub fn has_harmed(&self, device: Device) -> bool {
        let is_hit = self.struck().any(|(struck, kind)| struck == device && kind != ErrorKind::Op);
        is_hit || (self.mishap.is_some() && device.host() == Some(HOSTS[0]))
    }

    /// Whether anything that has gone wrong so far explains this error.
    pub fn explain(&self, error: &Error) -> bool {
        let Some(device) = error.device() else { return false };
        let is_lost = error.kind() == ErrorKind::DeviceLost && self.is_cut_off(device);
        is_lost || self.struck().any(|(struck, kind)| struck == device && kind == error.kind())
    }
}
