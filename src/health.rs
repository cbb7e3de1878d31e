//! Whether a net can take runs, and how each of its replicas is doing.

use ringmail_actors::ReplicaState;

use crate::load::Site;
use crate::{Device, Net};

/// Whether a net can take runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Health {
    /// All its devices and hosts are up.
    Healthy,
    /// Some of its replicas are down, and the others take its runs.
    Degraded,
    /// Its runs fail, as a device or host that it needs is down, or all its replicas are.
    Down,
}

/// One of a net's [replicas](crate::Load::replicas), as it was when it was asked after.
#[derive(Clone, Debug)]
pub struct ReplicaInfo {
    name: String,
    device: Device,
    state: ReplicaState,
}

impl ReplicaInfo {
    /// Its device or its host, as in `gpu:1`, `tower/gpu:0` or `tower`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its device. For a whole host it is that host's CPU.
    pub fn device(&self) -> Device {
        self.device
    }

    /// Why it can take no run, in words for people. It is `None` if it can.
    pub fn why_down(&self) -> Option<&str> {
        self.state.why_down.as_deref()
    }

    /// How many runs it has now. A batch counts as one, here and in the other counts.
    pub fn runs_in_flight(&self) -> usize {
        self.state.in_flight
    }

    /// How many runs it has answered.
    pub fn succeeded(&self) -> u64 {
        self.state.succeeded
    }

    /// How many runs it has failed because it was lost, full or out of memory, whether or not another then answered them.
    pub fn faults(&self) -> u64 {
        self.state.faults
    }
}

impl Net {
    /// Whether the net can take runs now. It waits for nothing, so a service can ask it for each check of its readiness.
    ///
    /// ```
    /// use ringmail::testing::Fault;
    /// use ringmail::{Device, Engine, Graph, Health, Tensor};
    ///
    /// let engine = Engine::builder().simulate_gpus(2).fault(Fault::lose(Device::gpu(0))).build()?;
    /// let relu = Graph::from_bytes(r#"op { type: "Relu" input: "x" output: "y" }"#)?;
    /// let net = engine.load(relu).replicas(["gpus"]).wait()?;
    /// assert_eq!(net.health(), Health::Healthy);
    ///
    /// net.run().input("x", Tensor::scalar(1.0f32)).wait()?;
    /// assert_eq!(net.health(), Health::Degraded);
    /// assert_eq!((net.replicas()[0].faults(), net.replicas()[1].succeeded()), (1, 1));
    /// # Ok::<(), ringmail::Error>(())
    /// ```
    pub fn health(&self) -> Health {
        let states = self.loaded().replica_states();
        match states.iter().filter(|state| state.why_down.is_some()).count() {
            _ if states.is_empty() && self.loaded().why_down().is_some() => Health::Down,
            0 => Health::Healthy,
            down if down == states.len() => Health::Down,
            _ => Health::Degraded,
        }
    }

    /// Its replicas, in the order in which they were named. It is empty unless the net was loaded with some.
    pub fn replicas(&self) -> Vec<ReplicaInfo> {
        let info = |(site, state): (&Site, _)| ReplicaInfo { name: site.to_string(), device: site.device(), state };
        self.sites().iter().zip(self.loaded().replica_states()).map(info).collect()
    }
}
