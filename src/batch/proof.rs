//! Which requests may share a run: those for which the net is shown to keep rows apart.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use ringmail_actors::{Binding, LoadedNet};
use ringmail_graph::infer::{Mixing, Weights};

use super::layout::Kind;

/// Unpadded requests can come in any number of shapes.
const MOST_VERDICTS: usize = 4096;

/// What a verdict is about.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Case {
    pub kind: Kind,
    /// The id of the binding that sessions keep. Other requests go by the workspace.
    pub binding: Option<u64>,
}

struct Verdicts {
    /// The workspace's, when `weights` was last found to be true of it.
    generation: u64,
    weights: Arc<Weights>,
    by_case: HashMap<Case, bool>,
}

pub(super) struct Proof {
    net: Arc<LoadedNet>,
    /// What holds for any shapes that the net declares.
    pub at_load: Option<Mixing>,
    verdicts: Mutex<Verdicts>,
    has_warned: AtomicBool,
    /// Set once a closure has given another number of rows than it was given.
    is_disproved: AtomicBool,
}

fn weights_of(net: &LoadedNet) -> (u64, Arc<Weights>) {
    // A change between these two only makes the next look needless.
    let (generation, blobs) = (net.workspace().generation(), net.workspace().in_place());
    (generation, Arc::new(blobs.iter().map(|(name, value)| (name, value)).collect()))
}

impl Proof {
    pub fn new(net: Arc<LoadedNet>) -> Proof {
        let (generation, weights) = weights_of(&net);
        let at_load = net.plan().check_rows_apart(&weights, None).err().filter(|_| !net.first_plan().is_unpadded);
        let verdicts = Mutex::new(Verdicts { generation, weights, by_case: HashMap::new() });
        let proof = Proof { net, at_load, verdicts, has_warned: false.into(), is_disproved: false.into() };
        if let Some(Mixing { why, is_certain: true }) = &proof.at_load {
            proof.warn("its requests", why);
        }
        proof
    }

    fn warn(&self, which: &str, why: &str) {
        if !self.has_warned.swap(true, Ordering::Relaxed) {
            let name = &self.net.plan().program.net.name;
            tracing::warn!("the net {name:?} runs {which} singly, as {}", why.escape_debug());
        }
    }

    /// Whether no requests may share a run.
    pub fn is_hopeless(&self) -> bool {
        self.at_load.as_ref().is_some_and(|mixing| mixing.is_certain) || self.is_disproved.load(Ordering::Relaxed)
    }

    pub fn disprove(&self, why: &str) {
        self.is_disproved.store(true, Ordering::Relaxed);
        self.warn("its requests", why);
    }

    /// Whether such requests may share a run, if that is known for their binding or else for the workspace as it is.
    pub fn known(&self, case: &Case) -> Option<bool> {
        // An unpadded batch keeps its requests apart whatever the ops do.
        if self.net.first_plan().is_unpadded {
            return Some(true);
        }
        let verdicts = self.verdicts.lock();
        let is_current = || case.binding.is_some() || verdicts.generation == self.net.workspace().generation();
        verdicts.by_case.get(case).copied().filter(|_| is_current())
    }

    /// As [`known`](Self::known), finding out if need be. That takes a walk through the net.
    pub fn find(&self, case: &Case, binding: Option<&Binding>) -> bool {
        if let Some(verdict) = self.known(case) {
            return verdict;
        }
        let weights = binding.map_or_else(|| self.renew_weights(), |binding| Arc::new(binding.weights()));
        let known = self.verdicts.lock().by_case.get(case).copied();
        known.unwrap_or_else(|| {
            let verdict = self.net.plan().check_rows_apart(&weights, Some(&case.kind));
            if let Err(mixing) = &verdict {
                self.warn("requests of some shapes", &mixing.why);
            }
            let mut verdicts = self.verdicts.lock();
            if verdicts.by_case.len() >= MOST_VERDICTS {
                verdicts.by_case.clear();
            }
            if binding.is_some() || Arc::ptr_eq(&verdicts.weights, &weights) {
                verdicts.by_case.insert(case.clone(), verdict.is_ok());
            }
            verdict.is_ok()
        })
    }

    /// Forgets the verdicts if a swap has changed what they rest on, such as the target of a `Reshape`.
    fn renew_weights(&self) -> Arc<Weights> {
        let mut verdicts = self.verdicts.lock();
        if verdicts.generation != self.net.workspace().generation() {
            let (generation, weights) = weights_of(&self.net);
            if weights != verdicts.weights {
                (verdicts.weights, verdicts.by_case) = (weights, HashMap::new());
            }
            verdicts.generation = generation;
        }
        verdicts.weights.clone()
    }
}
