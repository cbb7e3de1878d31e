//! Finds the usual mistakes in loading a net, which would otherwise show only by their effects.

use std::collections::HashSet;

use ringmail_graph::{Name, Net, Request};
use ringmail_ops::{likely_meant, nearest_hint};

use crate::{Error, ErrorKind, Graph, Result};

/// The blobs that a net's ops read before any of them has written them.
fn outside_reads(net: &Net) -> impl Iterator<Item = &str> {
    let mut written = HashSet::from([""]);
    net.ops.iter().flat_map(move |def| {
        let reads: Vec<_> = def.inputs.iter().map(Name::as_str).filter(|name| !written.contains(name)).collect();
        written.extend(def.outputs.iter().map(Name::as_str));
        reads
    })
}

/// Refuses an init net that needs what the net writes, if the net itself needs nothing.
pub(crate) fn check_not_swapped(graph: &Graph, is_in_workspace: impl Fn(&str) -> bool) -> Result<()> {
    let ([init], []) = (&graph.inits[..], &graph.state[..]) else { return Ok(()) };
    let own: HashSet<&str> = init.state.iter().map(|first| first.name.as_str()).collect();
    let needed: HashSet<_> = outside_reads(&init.net).filter(|it| !own.contains(it) && !is_in_workspace(it)).collect();
    if needed.is_empty() || !init.inits.is_empty() || outside_reads(&graph.net).next().is_some() {
        return Ok(());
    }
    let mut written = graph.net.ops.iter().flat_map(|def| &def.outputs);
    let Some(blob) = written.find(|name| needed.contains(name.as_str())) else { return Ok(()) };
    let [init, net] = [init, graph].map(|it| it.source.as_ref().map(|file| format!(" ({file})")).unwrap_or_default());
    let message =
        format!("the init net{init} and the net{net} seem swapped: the init net reads `{blob}`, which the net writes");
    Err(Error::new(ErrorKind::BadNet, message))
}

fn forget_known<'a>(net: &'a Net, unknown: &mut HashSet<&'a str>) {
    for def in &net.ops {
        if unknown.is_empty() {
            return;
        }
        def.inputs.iter().chain(&def.control_inputs).for_each(|name| _ = unknown.remove(name.as_str()));
        def.bodies().iter().for_each(|body| forget_known(body, unknown));
    }
    net.external_inputs.iter().chain(&net.external_outputs).for_each(|name| _ = unknown.remove(name.as_str()));
}

/// Warns of inputs that the net does not read. That is no error, as an archive may hold more arrays than a net needs.
///
/// A Caffe2 init net leaves a placeholder for the input, on which the net would run. So if no input is read at all and
/// one is nearly the name of a workspace blob that is, the net is refused.
pub(crate) fn check_input_names(net: &Net, request: &Request, is_in_workspace: impl Fn(&str) -> bool) -> Result<()> {
    /// Shorter names are alike by chance.
    const SHORTEST: usize = 4;
    let mut unknown: HashSet<&str> = request.inputs.iter().map(String::as_str).collect();
    let given = unknown.len();
    request.outputs.iter().flatten().for_each(|name| _ = unknown.remove(name.as_str()));
    forget_known(net, &mut unknown);
    if unknown.is_empty() {
        return Ok(());
    }
    let known: HashSet<&str> = net.external_inputs.iter().map(String::as_str).chain(outside_reads(net)).collect();
    for name in request.inputs.iter().filter(|name| unknown.contains(name.as_str())) {
        let placeholders = known.iter().copied().filter(|it| it.len() >= SHORTEST && is_in_workspace(it));
        if let Some(meant) = likely_meant(name, placeholders).filter(|_| unknown.len() == given) {
            let message = format!("the net does not read the input `{name}`; did you mean `{meant}`?");
            return Err(Error::new(ErrorKind::BadInput, message));
        }
        let hint = nearest_hint(name, known.iter().copied());
        tracing::warn!("the net does not read the input {name:?}{}", hint.escape_debug());
    }
    Ok(())
}
