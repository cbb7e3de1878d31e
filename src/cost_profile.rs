//! What a net's ops took, and the file that keeps it.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use ringmail_actors::OpCost;
use ringmail_graph::{Net, OpDef};
use serde::{Deserialize, Serialize};

use crate::{Arg, Device, Error, ErrorKind, Limits, Result, file};

const FORMAT: &str = "ringmail-costs";
const VERSION: u64 = 1;

/// How long one net's ops took on the devices they ran on. [`Net::cost_profile`](crate::Net::cost_profile) gives it, and
/// [`Load::cost_profile`](crate::Load::cost_profile) takes it.
///
/// ```
/// use ringmail::{CostProfile, Engine, Graph};
///
/// let mut g = Graph::new();
/// g.op("Spin").arg("ns", 1000).output("done");
/// let engine = Engine::builder().virtual_time(true).simulate_gpus(1).build()?;
/// let net = engine.load(g.clone()).wait()?;
/// net.run().wait()?;
///
/// let folder = tempfile::tempdir()?;
/// net.cost_profile().save(folder.path().join("costs.json"))?;
/// let costs = CostProfile::open(folder.path().join("costs.json"))?;
/// let plan = engine.load(g).place_auto().cost_profile(costs).plan()?;
/// assert_eq!(plan.predicted_time(), Some(std::time::Duration::from_micros(1)));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct CostProfile {
    net: Identity,
    times: BTreeMap<(usize, Device), Duration>,
    /// The file it came from, for messages.
    source: Option<String>,
}

/// Tells one net from another. The name is only for people.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Identity {
    name: String,
    ops: usize,
    fingerprint: String,
}

/// What every version of the file has.
#[derive(Deserialize)]
struct Header {
    format: Option<String>,
    version: Option<u64>,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    format: String,
    version: u64,
    net: Identity,
    costs: Vec<StoredCost>,
}

#[derive(Serialize, Deserialize)]
struct StoredCost {
    op: usize,
    device: String,
    ns: u64,
}

/// FNV-1a. Saved files depend on it, and on what it is fed.
struct Fingerprint(u64);

impl Fingerprint {
    fn number(&mut self, number: u64) {
        self.feed(&number.to_le_bytes());
    }

    fn feed(&mut self, bytes: &[u8]) {
        self.0 = bytes.iter().fold(self.0, |hash, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3));
    }

    fn text(&mut self, text: impl AsRef<[u8]>) {
        self.number(text.as_ref().len() as u64);
        self.feed(text.as_ref());
    }

    /// Devices and the elements of tensors are left out, so a net keeps its profile when it is moved or trained.
    fn op(&mut self, def: &OpDef) {
        self.text(def.op_type.as_str());
        for names in [&def.inputs, &def.outputs, &def.control_inputs] {
            self.number(names.len() as u64);
            names.iter().for_each(|name| self.text(name.as_str()));
        }
        for (name, value) in def.args.iter().collect::<BTreeMap<_, _>>() {
            self.text(name);
            match value {
                Arg::Int(value) => self.number(*value as u64),
                Arg::Float(value) => self.number(value.to_bits().into()),
                Arg::Bytes(bytes) => self.text(bytes),
                Arg::Ints(values) => values.iter().for_each(|&value| self.number(value as u64)),
                Arg::Strings(texts) => texts.iter().for_each(|text| self.text(text)),
                Arg::Tensor(tensor) => tensor.shape().iter().for_each(|&size| self.number(size as u64)),
                _ => {}
            }
        }
    }
}

impl Identity {
    fn of(net: &Net) -> Identity {
        let mut fingerprint = Fingerprint(0xcbf2_9ce4_8422_2325);
        net.ops.iter().for_each(|def| fingerprint.op(def));
        Identity { name: net.name.clone(), ops: net.ops.len(), fingerprint: format!("{:016x}", fingerprint.0) }
    }
}

impl CostProfile {
    /// Of two costs for one op and device, the later counts.
    pub(crate) fn new(net: &Net, costs: impl IntoIterator<Item = OpCost>) -> CostProfile {
        let times = costs.into_iter().map(|cost| ((cost.op, cost.device), cost.time)).collect();
        CostProfile { net: Identity::of(net), times, source: None }
    }

    /// Reads a file that [`save`](Self::save) wrote, in this version or an earlier one.
    pub fn open(path: impl AsRef<Path>) -> Result<CostProfile> {
        CostProfile::open_with_limits(path, &Limits::new())
    }

    /// As [`open`](Self::open), under other limits than the default ones.
    pub fn open_with_limits(path: impl AsRef<Path>, limits: &Limits) -> Result<CostProfile> {
        let source = path.as_ref().display().to_string();
        let fail = |why: String| Error::new(ErrorKind::File, format!("{source}: {why}"));
        let bytes =
            file::read_json(path.as_ref(), &limits.0, "a cost profile").map_err(|error| fail(error.to_string()))?;
        let profile = CostProfile::parse(&bytes).map_err(fail)?;
        Ok(CostProfile { source: Some(source), ..profile })
    }

    fn parse(bytes: &[u8]) -> Result<CostProfile, String> {
        let damaged = |why: &dyn std::fmt::Display| format!("it is not a cost profile, or is damaged: {why}");
        let header: Header = serde_json::from_slice(bytes).map_err(|error| damaged(&error))?;
        match (header.format.as_deref(), header.version) {
            (Some(FORMAT), Some(VERSION)) => {}
            (Some(FORMAT), Some(newer)) if newer > VERSION => {
                return Err(format!(
                    "the cost profile has version {newer}, and this ringmail reads up to {VERSION}; record it again"
                ));
            }
            _ => return Err(damaged(&format_args!("expected `format` to be {FORMAT:?} and `version` {VERSION}"))),
        }
        let Stored { net, costs, .. } = serde_json::from_slice(bytes).map_err(|error| damaged(&error))?;
        let mut times = BTreeMap::new();
        for StoredCost { op, device, ns } in costs {
            let device = device.parse().map_err(|why| damaged(&format_args!("op {op}: {why}")))?;
            if op >= net.ops {
                return Err(damaged(&format_args!("it has a cost for op {op}, expected one below {}", net.ops)));
            }
            if times.insert((op, device), Duration::from_nanos(ns)).is_some() {
                return Err(damaged(&format_args!("it has two costs for op {op} on {device}")));
            }
        }
        Ok(CostProfile { net, times, source: None })
    }

    /// Writes the profile as JSON. The file is replaced in one step, so a failure leaves it as it was.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let cost = |(&(op, device), time): (&(usize, Device), &Duration)| StoredCost {
            op,
            device: device.to_string(),
            ns: ringmail_devices::nanos(*time),
        };
        let costs = self.times.iter().map(cost).collect();
        let stored = Stored { format: FORMAT.into(), version: VERSION, net: self.net.clone(), costs };
        let saved = file::replace(path.as_ref(), |sink| {
            serde_json::to_writer_pretty(&mut *sink, &stored)?;
            sink.write_all(b"\n")
        });
        saved.map_err(|error| Error::new(ErrorKind::File, format!("{}: {error}", path.as_ref().display())))
    }

    /// The costs, unless they are those of another net.
    pub(crate) fn costs_of(&self, net: &Net) -> Result<Vec<OpCost>> {
        let (own, other) = (&self.net, Identity::of(net));
        if own.ops == other.ops && own.fingerprint.eq_ignore_ascii_case(&other.fingerprint) {
            return Ok(self.times.iter().map(|(&(op, device), &time)| OpCost { op, device, time }).collect());
        }
        let source = self.source.as_ref().map(|source| format!("{source}: ")).unwrap_or_default();
        let difference = match own.ops == other.ops {
            true => "whose ops, blobs or arguments differ".into(),
            false => format!("with {} ops where this one has {}", own.ops, other.ops),
        };
        let message =
            format!("{source}the cost profile is of another net, {:?}, {difference}; record it again", own.name);
        Err(Error::new(ErrorKind::BadInput, message))
    }
}
