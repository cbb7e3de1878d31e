//! All that one engine has to do with other hosts: the workers that it calls, and those that it is.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use ringmail_actors::remote::{PartsToLoad, RemoteHosts, RemoteParts, Services};
use ringmail_actors::{Runtime, block_on, shut_down};
use ringmail_devices::{ErrorKind, Failure, HostName};

use crate::client::split::SplitNet;
use crate::dialer::{Dialer, Dialers, about};
use crate::local_host::{ClusterConfig, LocalHost};
use crate::settings::{ClusterSettings, Endpoint};
use crate::simulation::SimulatedHosts;
use crate::transport::real_transport;
use crate::wire::message::{Answer, HostFacts, ToWorker};
use crate::wire::values::Codecs;
use crate::worker::Worker;
use crate::worker::server::Server;

/// The other hosts of one engine.
pub struct Hosts {
    services: Arc<Services>,
    config: ClusterConfig,
    dialers: Dialers,
    simulated: Option<Arc<SimulatedHosts>>,
    /// The workers that the engine itself is. It is `None` once it has shut down.
    servers: Mutex<Option<Vec<Weak<Server>>>>,
}

fn bad_setting(why: String) -> Failure {
    Failure::new(ErrorKind::Settings, why)
}

impl Hosts {
    /// Gives a new engine its hosts, and starts those that are simulated. Real ones are called when they are first needed.
    pub fn attach(runtime: &Runtime, settings: ClusterSettings, codecs: Codecs) -> Result<(), Failure> {
        let (services, config) = (runtime.services().clone(), ClusterConfig { settings, codecs });
        let mut endpoints = BTreeMap::new();
        for (name, endpoint) in &config.settings.hosts {
            let unfit = |why| bad_setting(format!("the host `{name}`: {why}"));
            let endpoint = config.settings.permit(endpoint).map_err(unfit)?;
            endpoints.insert(name.parse::<HostName>().map_err(bad_setting)?, endpoint);
        }
        let (simulated, real): (Vec<_>, Vec<_>) =
            endpoints.keys().partition(|host| endpoints[host] == Endpoint::Simulated);
        let (simulated, transport) = match (simulated.first(), real.first()) {
            (None, None) => (None, None),
            (Some(one), Some(other)) => {
                let why = format!("the host `{one}` is simulated and `{other}` is not; expected all or none");
                return Err(bad_setting(why));
            }
            (None, Some(host)) if services.clock().is_virtual() => {
                let why = format!("the host `{host}` is real, and cannot run in virtual time; make it `simulated`");
                return Err(bad_setting(why));
            }
            (None, Some(host)) => {
                let unfit = |why| bad_setting(format!("the host `{host}`: {why}"));
                (None, Some(real_transport(&config.settings).map_err(unfit)?))
            }
            (Some(_), None) => {
                let hosts = SimulatedHosts::start(runtime, &config, &simulated)?;
                let port = hosts.network().port(None);
                (Some(hosts), Some(port))
            }
        };
        let dial = |transport| Dialers::new(&LocalHost::new(&services, config.clone(), transport, 0), endpoints);
        let dialers = transport.map(dial).unwrap_or_default();
        runtime.set_remote_hosts(Hosts { services, config, dialers, simulated, servers: Mutex::new(Some(Vec::new())) });
        Ok(())
    }

    /// Those that were [attached](Self::attach) to an engine.
    pub fn of(runtime: &Runtime) -> &Hosts {
        let hosts = runtime.remote_hosts().and_then(|hosts| (hosts as &dyn Any).downcast_ref());
        hosts.expect("an engine has its hosts from its start")
    }

    /// The table `[cluster]`.
    pub fn settings(&self) -> &ClusterSettings {
        &self.config.settings
    }

    /// Their names, in order.
    pub fn names(&self) -> impl Iterator<Item = HostName> {
        self.dialers.iter().map(|dialer| dialer.host)
    }

    /// The hosts, if they are simulated.
    pub fn simulated(&self) -> Option<&Arc<SimulatedHosts>> {
        self.simulated.as_ref()
    }

    /// What a worker has to run ops on. It is called if need be.
    pub async fn facts(&self, host: HostName) -> Result<HostFacts, Failure> {
        self.services.process().check()?;
        let driver = self.services.driver();
        let session = driver.drive(self.dialers.get(host)?.session_with_patience()).await?;
        let request = session.new_request();
        match driver.drive(session.ask(request, &ToWorker::Describe { request })).await? {
            (Answer::Facts(facts), _) => Ok(facts),
            _ => Err(about(host, ErrorKind::NoDevice, "did not list its devices")),
        }
    }

    /// Makes an engine a worker, which listens on the network.
    pub fn serve(runtime: &Arc<Runtime>, name: &str, endpoint: &str) -> Result<Worker, Failure> {
        runtime.process().check()?;
        let Hosts { services, config, servers, .. } = Hosts::of(runtime);
        let name = name.parse().map_err(bad_setting)?;
        let endpoint = config.settings.permit(endpoint).map_err(bad_setting)?;
        if services.clock().is_virtual() || endpoint == Endpoint::Simulated {
            let why = "a worker runs in real time on a real endpoint; a client starts its simulated hosts itself";
            return Err(bad_setting(why.into()));
        }
        let transport = real_transport(&config.settings).map_err(bad_setting)?;
        let server = Server::new(runtime.clone(), name, LocalHost::new(services, config.clone(), transport, 0));
        // A worker whose engine had shut down would answer its callers, and never do what they ask.
        let mut open = servers.lock();
        let known = open.as_mut().ok_or_else(shut_down)?;
        known.retain(|known| known.strong_count() > 0);
        known.push(Arc::downgrade(&server));
        drop(open);
        Worker::listen(server, &endpoint)
    }

    /// Tells the workers that they can free what they hold, and ends the sessions.
    fn say_goodbye(&self) {
        let say_goodbye = |dialer: &Arc<Dialer>| {
            let session = dialer.current()?;
            let request = session.new_request();
            Some(session.ask(request, &ToWorker::Goodbye { request }))
        };
        let replies: Vec<_> = self.dialers.iter().filter_map(say_goodbye).collect();
        self.hurry();
        for reply in replies {
            // A worker that is lost frees it by itself.
            let _ = block_on(self.services.driver().drive(reply));
        }
        self.dialers.iter().for_each(|dialer| dialer.close());
        self.dialers.iter().for_each(|dialer| dialer.local.transport.stop());
        if let Some(simulated) = &self.simulated {
            simulated.stop();
        }
    }
}

impl RemoteHosts for Hosts {
    fn split(&self, net: PartsToLoad<'_>) -> Result<Arc<dyn RemoteParts>, Failure> {
        Ok(Arc::new(SplitNet::new(&self.services, &self.config, &self.dialers, &net)?))
    }

    fn hurry(&self) {
        for session in self.dialers.iter().filter_map(|dialer| dialer.current()) {
            session.give_up_after(self.config.settings.timeout());
        }
    }

    fn stop(&self, may_stay: bool) -> bool {
        let servers = self.servers.lock().take();
        for server in servers.iter().flatten().filter_map(Weak::upgrade) {
            server.close();
        }
        let stays = may_stay && self.dialers.iter().any(|dialer| dialer.has_versions());
        if !stays {
            self.say_goodbye();
        }
        stays
    }
}
