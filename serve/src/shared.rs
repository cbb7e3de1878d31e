//! What all of a server's requests share.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use ringmail::{Engine, ErrorKind, Graph, Net, Priority, Tensor};
use tokio::sync::watch;

use crate::body::Budget;
use crate::compute::Compute;
use crate::entry::Entry;
use crate::error::{Kind, Result};
use crate::repository::Repository;
use crate::settings::Settings;

/// An engine that cannot finish one op in this time is taken to be stuck.
const PROBE_TIME: Duration = Duration::from_secs(10);

pub(crate) struct Shared {
    pub engine: Engine,
    pub settings: Settings,
    pub repository: Arc<Repository>,
    pub compute: Compute,
    pub budget: Budget,
    /// By protocol and HTTP status.
    pub responses: Arc<Mutex<BTreeMap<(&'static str, u16), u64>>>,
    pub is_draining: watch::Sender<bool>,
    /// A net of one op, which shows whether the engine runs anything.
    probe: Net,
}

impl Shared {
    pub async fn new(engine: &Engine, settings: Settings) -> Result<Shared> {
        let probe = Graph::from_bytes(r#"op { type: "Relu" input: "x" output: "y" }"#)?.with_name("health");
        Ok(Shared {
            engine: engine.clone(),
            repository: Arc::new(Repository::new(engine, &settings)?),
            compute: Compute::new(),
            budget: Budget::new(settings.limits.all_bodies_mb.mb()),
            responses: Arc::default(),
            is_draining: watch::Sender::new(false),
            probe: engine.load(probe).await?,
            settings,
        })
    }

    /// Ends once the server has begun to stop.
    pub fn draining(&self) -> impl Future<Output = ()> + Send + use<> {
        let mut is_draining = self.is_draining.subscribe();
        async move { drop(is_draining.wait_for(|is_draining| *is_draining).await) }
    }

    /// Fails if only a new process would help: the engine has stopped, is stuck, or has lost all the devices of a model.
    pub async fn check_live(&self) -> Result<()> {
        self.check_engine().await?;
        self.repository.loaded().iter().try_for_each(|(entry, _)| self.check_model(entry))
    }

    /// Fails if requests should go to another server.
    pub async fn check_ready(&self) -> Result<()> {
        if *self.is_draining.borrow() {
            return Err(Kind::Unavailable.error("the server is stopping"));
        }
        self.check_live().await
    }

    pub async fn check_engine(&self) -> Result<()> {
        let run = self.probe.run().input("x", Tensor::scalar(0.0f32)).priority(Priority::High).no_wait();
        match run.deadline(PROBE_TIME).await {
            // A busy engine is a working one.
            Err(error) if error.kind() != ErrorKind::Overloaded => {
                Err(Kind::Unavailable.error(format_args!("the engine runs nothing: {error}")))
            }
            _ => Ok(()),
        }
    }

    pub fn check_model(&self, entry: &Entry) -> Result<()> {
        let trouble =
            entry.current().map_or_else(|why| Some(format!("it is {why}")), |model| model.trouble(&self.engine));
        let refusal = |why| Kind::Unavailable.error(format_args!("the model `{}` cannot run, as {why}", entry.name));
        trouble.map(refusal).map_or(Ok(()), Err)
    }
}
