//! The one engine that all sessions share.

use parking_lot::Mutex;
use ringmail::Engine;

static ENGINE: Mutex<Option<Engine>> = Mutex::new(None);

/// The engine that new sessions are loaded on, for its devices or its tracer. Unless one was set, it has the default settings.
pub fn engine() -> ringmail::Result<Engine> {
    let mut shared = ENGINE.lock();
    let engine = shared.clone().map_or_else(|| Engine::builder().build(), Ok)?;
    Ok(shared.insert(engine).clone())
}

/// Has later sessions use an engine of your own, with its settings, its simulated GPUs and its ops for ONNX nodes.
pub fn set_engine(engine: Engine) {
    let earlier = ENGINE.lock().replace(engine);
    // Its shutdown may take a while, and so comes after the lock.
    drop(earlier);
}
