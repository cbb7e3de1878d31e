//! `ringmail serve`.

use std::io::{self, Write};

use ringmail::Engine;
use ringmail_serve::{Listener, Server, Settings};

use crate::failure::{Outcome, failed, refused};
use crate::flags::ServeFlags;
use crate::load::engine_builder;
use crate::terminal::Progress;

/// Unlike a flag, it does not show in the list of processes.
const KEY_VARIABLE: &str = "RINGMAIL_API_KEY";
/// The engine's workers do the computing, so a few threads are enough for the connections.
const CORES_FOR_EACH_THREAD: usize = 4;

fn settings(flags: &ServeFlags) -> Outcome<Settings> {
    let mut settings = flags.settings.as_ref().map_or(Ok(Settings::default()), Settings::open).map_err(refused)?;
    for (index, (name, path)) in flags.models.iter().enumerate() {
        if flags.models[..index].iter().any(|(earlier, _)| earlier == name) {
            return Err(refused(format!("the model `{name}` is named twice")));
        }
        settings = settings.model(name, path);
    }
    let from_environment = std::env::var_os(KEY_VARIABLE).map(|key| key.to_string_lossy().into_owned());
    settings = flags.api_key.iter().cloned().chain(from_environment).fold(settings, Settings::api_key);
    settings = if flags.engine.insecure { settings.insecure(true) } else { settings };
    Ok(if flags.load_by_request { settings.load_by_request(true) } else { settings })
}

pub fn serve(flags: &ServeFlags, out: &mut impl Write) -> Outcome {
    let settings = settings(flags)?;
    let engine = engine_builder(&flags.engine)?.build().map_err(refused)?;
    if engine.is_virtual() {
        return Err(refused("a server cannot run in virtual time, as its clients do not"));
    }
    let threads = std::thread::available_parallelism().map_or(1, usize::from).div_ceil(CORES_FOR_EACH_THREAD);
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build();
    let runtime = runtime.map_err(|why| refused(format!("cannot start the server's threads: {why}")))?;
    let outcome = runtime.block_on(run(flags, &engine, settings, out));
    // Every answer that will be given has been, so there is nothing to wait for but traces' files.
    runtime.block_on(engine.drain(std::time::Duration::ZERO));
    runtime.shutdown_background();
    outcome
}

async fn run(flags: &ServeFlags, engine: &Engine, settings: Settings, out: &mut impl Write) -> Outcome {
    #[cfg(unix)]
    Listener::raise_file_limit(&settings);
    // An address that is refused or taken shows before a long load.
    let listener = Listener::bind(&flags.listen, &settings).await.map_err(refused)?;
    let server = {
        let _progress = Progress::start("loading the models".into(), None);
        Server::new(engine, settings).await.map_err(refused)?
    };
    let stop = signals(&server).map_err(|why| refused(format!("cannot wait for signals: {why}")))?;
    writeln!(out, "ready {}", listener.address())?;
    out.flush()?;
    server.serve(listener, stop).await.map_err(failed)
}

/// Ends at SIGTERM or Ctrl-C. Until then, each SIGHUP loads the models again.
#[cfg(unix)]
fn signals(server: &Server) -> io::Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};

    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let (mut hangup, server) = (signal(SignalKind::hangup())?, server.clone());
    tokio::spawn(async move {
        while hangup.recv().await.is_some() {
            for name in server.models() {
                server.load(&name).await.unwrap_or_else(|why| tracing::warn!("{why}"));
            }
        }
    });
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

#[cfg(not(unix))]
fn signals(_: &Server) -> io::Result<impl Future<Output = ()>> {
    Ok(async { drop(tokio::signal::ctrl_c().await) })
}
