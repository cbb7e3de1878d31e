//! The interface for other hosts. The engine knows nothing of how they are reached.
//!
//! | To be implemented | Is asked | To |
//! |---|---|---|
//! | [`RemoteHosts`] | When a net is loaded, and at shutdown | Split a net among the hosts |
//! | [`RemoteParts`] | At its load, and before each of its runs | Give those hosts their parts, and see that they are ready |
//! | [`RemoteHooks`] | As that run starts and drains | Start and end its other parts, and carry its blobs |
//! | [`RemoteMemory`] | When a value is needed here | Fetch a tensor that another host keeps |
//!
//! A host that works for others loads their parts as ordinary nets, and gives each run an [`Assignment`].

use std::any::Any;
use std::sync::Arc;

use ringmail_devices::{ErrorKind, Failure};
use ringmail_graph::Plan;

pub use crate::control::cancel::cancelled;
pub use crate::control::decision::Control;
pub use crate::executor::drive::Driver;
pub use crate::executor::reactor::Reactor;
pub use crate::run::remote_hooks::{RemoteHooks, RunHold, RunParams};
pub use crate::services::Services;
pub use crate::state::binding::Binding;
pub use crate::state::bindings::Bindings;
pub use crate::state::entry::{Entry, Named, device_of, on_host};
pub use crate::state::first_values::{Fingerprint, fingerprint};
pub use crate::state::remote_value::{LastCheckpoint, Pending, RemoteMemory, remote_memory, remote_tensor};

use crate::state::workspace::Workspace;

/// The other hosts of one engine.
pub trait RemoteHosts: Any + Send + Sync {
    /// Finds the host for each part of a net, and begins to call them.
    fn split(&self, net: PartsToLoad<'_>) -> Result<Arc<dyn RemoteParts>, Failure>;

    /// The engine is shutting down, so its runs must drain even if a host never ends its part.
    fn hurry(&self);

    /// Every run has drained. If it `may_stay` connected, it returns whether it has, as only other hosts have some value.
    fn stop(&self, may_stay: bool) -> bool;
}

/// A net that has parts on other hosts.
pub struct PartsToLoad<'a> {
    /// Its plan.
    pub plan: &'a Arc<Plan>,
    /// The workspace of its runs.
    pub workspace: &'a Arc<Workspace>,
    /// Whether it is an init net.
    pub is_init: bool,
    /// The most CPU ops of one run that may go at once.
    pub max_parallel_ops: Option<usize>,
}

/// The parts that one net has on other hosts. Dropping it unloads them.
pub trait RemoteParts: Send + Sync {
    /// Waits until each host is up, for one call or else for as many as fit in the time for connecting.
    fn connect(&self, is_patient: bool) -> Pending<'_, ()>;

    /// Begins to give each host its part, and its weights from the net's workspace or a preview of it.
    fn send(&self, weights: &Workspace) -> Pending<'static, ()>;

    /// Why a host is down, if one is. It is then called again.
    fn why_down(&self) -> Option<String>;

    /// Takes a run's snapshot of the workspace, and sees that a host is ready for each part.
    fn assign(self: Arc<Self>, bindings: &Bindings, is_urgent: bool) -> Pending<'_, Box<Assignment>>;

    /// Lets go of what it holds of the workspace, which has changed.
    fn forget_snapshot(&self);
}

/// Gives each host its part of a net, and its weights.
pub(crate) async fn deploy(parts: &dyn RemoteParts, weights: &Workspace) -> Result<(), Failure> {
    parts.connect(true).await.map_err(unreachable_at_load)?;
    parts.send(weights).await.map_err(unreachable_at_load)
}

/// To a load, a host that is lost is a device that the engine lacks.
pub(crate) fn unreachable_at_load(failure: Failure) -> Failure {
    match failure.kind {
        ErrorKind::DeviceLost => Failure { kind: ErrorKind::NoDevice, ..failure },
        _ => failure,
    }
}

/// Makes a run one host's part of a larger one.
pub struct Assignment {
    /// The weights and state of this host's part.
    pub binding: Arc<Binding>,
    /// What ties it to the other parts.
    pub hooks: Arc<dyn RemoteHooks>,
    /// What the client has decided, unless this is the client.
    pub params: Option<RunParams>,
    /// On the client, the workspace versions that other hosts read.
    pub far_state: Arc<[Named]>,
}
