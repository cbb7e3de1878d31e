//! Lets a net on the CPU run batches of requests that differ in length with no padding.

use std::sync::Arc;

use ringmail_devices::Device;
use ringmail_ops::builtin::planned::PerRequest;
use ringmail_ops::traits::ByRows;

use crate::ir::{Action, Ir};

/// Whether a net that has not been optimised has only ops that may be run once for each request, unnoticed.
pub(super) fn is_possible(ir: &Ir) -> bool {
    ir.nodes.iter().all(|node| node.device == Device::CPU && node.op().is_some() && node.is_pure())
}

/// Lets each op take such a batch. It says whether that is worth it, as it is when requests can share products with weights.
pub(super) fn allow(ir: &mut Ir) -> bool {
    for node in &mut ir.nodes {
        if let Action::Op(op) = &mut node.action {
            *op = Arc::new(PerRequest::new(op.clone()));
        }
    }
    ir.nodes.iter().any(|node| matches!(node.traits().by_rows, ByRows::Products { .. }))
}
