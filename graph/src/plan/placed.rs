//! A net whose ops are made and placed, and how it becomes a plan for some weights.
//!
//! A plan keeps its placed net if a swap could make it plan again. So no op is made twice, and no placement changes.

use std::collections::BTreeSet;
use std::sync::Arc;

use ringmail_devices::{DType, Device, ErrorKind, Failure};
use ringmail_ops::facts::{Dim, Reliance};
use ringmail_ops::{GpuKernels, OpErrorInternals, SchemaInternals};

use super::boundary::Ports;
use super::fold::{self, Folding};
use super::refine::{Refiner, fill_empty_loops};
use super::{
    Lists, Placement, Plan, Request, StateRead, StateWrite, Summary, bound, collectives, paging, place, tasks, unpadded,
};
use crate::infer::{Facts, Inference, Premise, Weights};
use crate::ir::{Ir, Node, Port};
use crate::optimise::NearMiss;
use crate::{Net, NetType, Precision};

/// For each state read, what a plan takes it to be. `None` stands for a weight that planning has not seen.
pub(super) type Premises = Vec<Option<Premise>>;

#[derive(Clone)]
pub(super) struct PlacedNet {
    /// For a part, the whole net.
    pub net: Arc<Net>,
    pub net_type: NetType,
    /// It has one node for each op, less those that are dead.
    pub ir: Ir,
    pub ports: Ports,
    pub parents: Lists,
    pub placements: Vec<Placement>,
    pub gpus: Vec<(Device, String)>,
    pub gpu_kernels: Arc<GpuKernels>,
    pub request: Arc<Request>,
    pub is_part: bool,
}

/// What inference has found.
pub(super) struct Analysis {
    inference: Inference,
    facts: Facts,
    premises: Premises,
    /// For each state read, whether its elements have been read.
    reliances: Vec<Reliance>,
}

impl PlacedNet {
    /// Whether inference can tell anything. A net of users' ops alone, which may be huge, is spared it unless it has types.
    pub fn has_known_ops(&self) -> bool {
        let is_known = |node: &Node| {
            node.is_pure() || !node.action.bodies().is_empty() || node.traits().kind != Default::default()
        };
        !self.request.is_init && (!self.net.input_types.is_empty() || self.ir.nodes.iter().any(is_known))
    }

    /// What is known of the weights that built-in ops and bodies read. Nothing is taken of other state.
    pub fn first_premises(&self, weights: &Weights) -> Premises {
        let mut matters = vec![false; self.ir.versions.len()];
        for node in self.ir.nodes.iter().filter(|node| node.schema.as_ref().is_none_or(|schema| schema.is_built_in())) {
            node.inputs.iter().for_each(|&input| matters[input as usize] = self.ir.versions[input as usize].constant);
        }
        let premise = |port: &Port| match matters[port.slot as usize] {
            true => weights.get(&port.name).cloned(),
            false => Some(Premise::default()),
        };
        self.ports.state_reads.iter().map(premise).collect()
    }

    pub fn analyse(&self, premises: Premises) -> Analysis {
        let (inference, mut facts) = (Inference::default(), Facts::default());
        let symbols = &inference.symbols;
        for port in &self.ports.inputs {
            let Some(declared) = self.net.input_types.get(&*port.name) else { continue };
            let mut fact = declared.fact(symbols);
            let axis =
                self.request.rows.get(&*port.name).copied().unwrap_or(Some(0)).filter(|_| self.request.is_batched);
            if let Some(rows @ Dim::Known(_)) = axis.and_then(|axis| fact.dims.get_mut(axis)) {
                *rows = symbols.size();
            }
            facts.set(port.slot, fact);
        }
        let reliances: Vec<_> = premises.iter().map(|_| Reliance::default()).collect();
        for ((port, premise), reliance) in self.ports.state_reads.iter().zip(&premises).zip(&reliances) {
            if let Some(premise) = premise {
                facts.set(port.slot, premise.fact(symbols, reliance));
            }
        }
        let facts = inference.follow(&self.ir, &self.net, facts);
        Analysis { inference, facts, premises, reliances }
    }

    pub fn keep_strings_on_cpu(&mut self, analysis: &Analysis) {
        if !self.gpus.is_empty() && self.request.choice.is_none() {
            // A part numbers its ops as the whole net does, and its placements otherwise.
            let placements = if self.is_part { &mut [] } else { &mut self.placements[..] };
            place::keep_strings_on_cpu(&mut self.ir, &self.net, &analysis.facts, placements);
        }
    }

    /// Refuses a net with an op that every run reaches and that must fail.
    ///
    /// That may follow only from what the net's file says. Any other blob of the workspace may be a placeholder.
    pub fn refuse_failing_op(&self, analysis: &Analysis) -> Result<(), Failure> {
        if analysis.facts.failure.is_none() {
            return Ok(());
        }
        let of_file = |(port, premise): (&Port, &Option<Premise>)| {
            premise.clone().filter(|_| self.net.initializers.contains(&*port.name))
        };
        let premises = self.ports.state_reads.iter().zip(&analysis.premises).map(of_file).collect();
        let Some((op, error)) = self.analyse(premises).facts.failure else { return Ok(()) };
        let (op, def) = (op as usize, &self.net.ops[op as usize]);
        Err(Failure::new(ErrorKind::BadNet, error.describe(&def.inputs)).within(def.label(op)).at_op(op))
    }

    /// Gives what was nearly fused, and those parts of the premises that the nodes now rest on.
    fn optimise(&mut self, Analysis { inference, facts, premises, reliances }: Analysis) -> (Vec<NearMiss>, Premises) {
        // A plan for show may have taken real inputs for weights.
        let is_guess = self.ports.inputs.iter().any(|port| self.ir.versions[port.slot as usize].constant);
        let folding = if is_guess { Folding::Literals } else { Folding::All };
        let refiner = Refiner {
            symbols: &inference.symbols,
            gpu_kernels: &self.gpu_kernels,
            folding,
            may_move: self.request.choice.is_none(),
            precision: self.request.precision,
            cpu_operands: self.request.precision.map_or(DType::F32, Precision::on_cpu),
        };
        let near_misses = refiner.refine(&mut self.ir, &self.net, facts, Folding::All);
        let as_used = |(premise, reliance): (Option<Premise>, Reliance)| match reliance.is_relied_on() {
            true => premise,
            false => premise.map(Premise::without_value),
        };
        (near_misses, premises.into_iter().zip(reliances).map(as_used).collect())
    }

    /// The plan, and the premises that it rests on. Without an analysis the ops stay as they are.
    pub fn finish(mut self, analysis: Option<Analysis>) -> (Plan, Premises) {
        let is_optimised = analysis.is_some();
        let may_be_unpadded = self.request.varies_in_length && !self.is_part && unpadded::is_possible(&self.ir);
        let small = analysis.as_ref().map(|it| collectives::small_ones(&self.ir, &it.facts)).unwrap_or_default();
        let (near_misses, premises) = analysis.map(|analysis| self.optimise(analysis)).unwrap_or_default();
        let PlacedNet { net, net_type, mut ir, ports, parents, mut placements, gpus, request, is_part, .. } = self;
        let is_narrow = request.precision.map_or(!net.half_weights.is_empty(), |chosen| chosen != Precision::Float32);
        let cpu_rounds = request.precision.is_some_and(|chosen| chosen.on_cpu() != DType::F32);
        let may_round_operands = cpu_rounds || is_narrow && (is_part || !gpus.is_empty());
        let precision_note = request.precision.filter(|_| gpus.is_empty() && !is_part).and_then(Precision::cpu_note);
        fill_empty_loops(&mut ir);
        let folded = fold::extract(&mut ir);
        if is_optimised && !is_part {
            place::note_absent_ops(&mut placements, &ir, &folded);
        }

        let is_unpadded = may_be_unpadded && unpadded::allow(&mut ir);
        let has_collectives = request.choice.is_none()
            && collectives::spread(&mut ir, &net, &small, if is_part { &mut [] } else { &mut placements });

        let constants = fold::results(&ir, &folded);
        let (bound, mut transfers) = bound::bind_constants(&mut ir, &net, !gpus.is_empty());

        let stays = |port: &Port| request.kept_on_device.iter().any(|name| **name == *port.name);
        let slots = |ports: &[Port], picks: &dyn Fn(&Port) -> bool| {
            ports.iter().filter(|port| picks(port)).map(|port| port.slot).collect::<Vec<_>>()
        };
        let wanted = tasks::Wanted {
            copies_in_order: has_collectives
                || request.choice.as_ref().is_some_and(|choice| choice.impose_order(&mut ir)),
            on_host: slots(&ports.outputs, &|port| !stays(port)),
            early: slots(&ports.early, &|_| true),
            where_written: slots(&ports.state_writes, &|_| true),
            mirror: request.mirror_state,
            pinned: [
                slots(&ports.state_reads, &|_| true),
                slots(&ports.outputs, &stays),
                constants,
                bound.iter().map(|it| it.slot).collect(),
            ]
            .concat(),
        };
        let mut built = tasks::build(ir, net, None, net_type, &wanted);
        request.choice.iter().for_each(|choice| choice.hold_back_stages(&mut built.program));

        transfers.extend(built.transfers);

        let summary = Summary::of(&built.program, &bound, &placements, &ports.state_reads, &folded);
        let folded_reads: BTreeSet<u32> = folded.iter().flat_map(|op| op.inputs.iter().copied()).collect();
        let state_reads = ports.state_reads.into_iter().map(|port| StateRead {
            on_host: built.read_on_host[port.slot as usize] || folded_reads.contains(&port.slot),
            port,
        });
        let state_writes = ports.state_writes.into_iter().zip(&built.mirrors);
        let mut outputs = ports.outputs;
        outputs.iter_mut().filter(|port| !stays(port)).zip(built.on_host).for_each(|(port, slot)| port.slot = slot);
        let forecast = request.choice.as_ref().map(|choice| choice.forecast(&built.program, &folded, &bound));
        let plan = Plan {
            net_type,
            folded,
            paged_on_gpus: paging::find(&built.program, [&ports.inputs, &outputs], &built.read_on_host, &request),
            inputs_on_host: ports.inputs.iter().map(|port| built.read_on_host[port.slot as usize]).collect(),
            inputs: ports.inputs,
            unused_inputs: ports.unused_inputs,
            outputs,
            early_outputs: ports.early.into_iter().map(|port| port.name).collect(),
            state_reads: state_reads.collect(),
            state_writes: state_writes.map(|(port, &host_copy)| StateWrite { port, host_copy }).collect(),
            gpus,
            parents,
            placements,
            chains: built.chains,
            transfers,
            forecast,
            program: Arc::new(built.program),
            summary,
            bound,
            near_misses,
            workers: Vec::new(),
            links: None,
            may_round_operands,
            is_unpadded,
            precision_note,
            plain: None,
            revision: None,
        };
        (plan, premises)
    }
}
