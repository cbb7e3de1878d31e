//! Runs that no thread waits for. One of Python's threads polls them all, without the GIL, and is handed those that end.

use std::collections::HashMap;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::task::{Context, Poll, Wake, Waker};

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use ringmail::{Outputs, Run};

use crate::error::raise;
use crate::net::{Net, RunOptions, Wanted, outputs_to_list};

/// Queues the key of a run that can go on.
struct Signal(u64, Sender<u64>);

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        // It fails only once nobody polls any more.
        let _ = self.1.send(self.0);
    }
}

struct Started {
    future: <Run<'static> as IntoFuture>::IntoFuture,
    waker: Waker,
    wanted: Wanted,
}

type Ended = (u64, ringmail::Result<Outputs>, Wanted);

/// It is let go of only at exit or in a forked child, where cancelling its runs could wait for a lock that nobody will free.
#[pyclass(frozen, module = "ringmail._native")]
pub struct Background(ManuallyDrop<Runs>);

struct Runs {
    started: Mutex<HashMap<u64, Started>>,
    wake: Sender<u64>,
    woken: Mutex<Receiver<u64>>,
}

impl Runs {
    fn poll(&self, key: u64) -> Option<Ended> {
        let mut runs = self.started.lock();
        let run = runs.get_mut(&key)?;
        let Poll::Ready(result) = run.future.as_mut().poll(&mut Context::from_waker(&run.waker)) else { return None };
        Some((key, result, runs.remove(&key)?.wanted))
    }

    fn wait_for_some(&self) -> Vec<Ended> {
        /// So that a steady flow of runs does not hold back the answers of the first.
        const MOST_POLLS: usize = 256;
        let woken = self.woken.lock();
        let first = woken.iter().find_map(|key| self.poll(key));
        first.into_iter().chain(woken.try_iter().take(MOST_POLLS).filter_map(|key| self.poll(key))).collect()
    }
}

#[pymethods]
impl Background {
    #[new]
    fn new() -> Background {
        let (wake, woken) = channel();
        Background(ManuallyDrop::new(Runs { started: Mutex::default(), wake, woken: Mutex::new(woken) }))
    }

    fn start(
        &self,
        key: u64,
        net: &Net,
        wanted: Wanted,
        feed: &Bound<'_, PyDict>,
        options: Option<RunOptions>,
    ) -> PyResult<()> {
        let future = net.prepare(feed, options)?.into_future();
        let waker = Waker::from(Arc::new(Signal(key, self.0.wake.clone())));
        // No poll needs the GIL, so it may be held while this waits for one.
        self.0.started.lock().insert(key, Started { future, waker: waker.clone(), wanted });
        waker.wake();
        Ok(())
    }

    fn cancel(&self, key: u64) {
        let run = self.0.started.lock().remove(&key);
        drop(run);
    }

    /// Blocks until runs end, and gives each one's key with its outputs or its exception.
    fn wait<'py>(&self, py: Python<'py>) -> Vec<(u64, Bound<'py, PyAny>)> {
        let answer = |(key, result, wanted): Ended| {
            let list = result.map_err(raise).and_then(|outputs| outputs_to_list(py, outputs, &wanted));
            (key, list.map_or_else(|error| error.into_value(py).into_bound(py).into_any(), Bound::into_any))
        };
        py.detach(|| self.0.wait_for_some()).into_iter().map(answer).collect()
    }
}
