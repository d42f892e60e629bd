//! Makes one program serve steps that differ only in sizes: those axes are padded, and their true sizes become data.
//!
//! The [`variation`] of the step's [`form`] says which numbers vary, [`buckets`] how far each is padded, and each op's [`rules`] work
//! out from its own what it needs as run-time scalars. So the pass runs again for every new set of sizes, and within a bucket
//! gives the same graph with other scalars.

mod buckets;
mod builder;
mod control_flow;
mod conv;
mod declaration;
mod dependence;
mod form;
mod history;
mod lease;
mod relations;
mod reshape;
mod rules;
mod variation;

use std::sync::Arc;

use buckets::Buckets;
pub use buckets::{Bucket, fine_capacity};
pub use builder::Scalar;
use builder::{Array, Builder, Extent, Extents};
pub use declaration::Declaration;
pub use dependence::Dependence;
use dependence::Origin;
use form::quantities_of;
pub use form::{Quantity, form_of};
use history::Advice;
pub use history::{History, Learning, Variations};
pub use lease::Lease;
use rustc_hash::FxHashMap;
pub use variation::{Class, Variation};

use super::segment::{Cut, Padding, Slot};
use crate::ir::{Attributes, EntityRef, Fingerprint, Function, Graph, Id, Op, PerNode};
use crate::target::{Routine, Target, cost};
use crate::transform::prune;
use crate::types::{Number, Type};

/// Padded arrays, and those between them, then stay far below the limit on a shape.
const MAX_ELEMENTS: usize = 1 << 40;

pub struct Padded {
    pub graph: Graph,
    pub scalars: Vec<Scalar>,
    origins: PerNode<Origin>,
}

/// What became of a step.
pub struct Decision {
    pub lease: Lease,
    /// `None` unless its sizes vary. It says what they were padded to, or else why they must be exact.
    pub outcome: Option<Result<String, String>>,
}

/// `weights` are [the step's](super::pipeline::Step::weights).
pub fn pad(
    graph: &Graph,
    weights: Fingerprint,
    (history, learning): (&History, Learning),
    target: &Target,
) -> (Option<(Padded, PerNode<Dependence>)>, Decision) {
    let mut quantities = Vec::new();
    let form = Fingerprint::of(&(form_of(graph, &mut quantities), weights));
    let Advice { variation, is_declared, lease } = history.meet(form, &quantities, learning);
    let Some(variation) = variation else { return (None, Decision { lease, outcome: None }) };
    let buckets = Buckets::choose(graph, &quantities, &variation);
    let padded = pad_to(graph, &buckets.of_quantities(&variation)).and_then(|padded| {
        check_fits(&padded.graph, target)?;
        // Declared sizes must find their programs, however much it costs.
        if !is_declared && waste_ns(graph, &padded.graph, target) > cost::of_compiling(target, graph.len()) {
            return Err("the padding would take longer than a compile".into());
        }
        Ok(padded)
    });
    match padded {
        Ok(padded) => {
            let dependences =
                dependence::of_nodes(graph, &padded.graph, &padded.origins, &variation, &buckets);
            (Some((padded, dependences)), Decision { lease, outcome: Some(Ok(buckets.describe())) })
        }
        Err(reason) => (None, Decision { lease, outcome: Some(Err(reason)) }),
    }
}

fn check_fits(padded: &Graph, target: &Target) -> Result<(), String> {
    let largest = padded.iter().filter(|(_, node)| !node.op.is_view()).map(|(_, node)| node.ty.bytes()).max();
    match largest.zip(target.memory_bytes) {
        Some((largest, memory)) if largest > memory / 4 => {
            Err("an array would take over a quarter of the memory".into())
        }
        _ => Ok(()),
    }
}

/// How much longer the padded graph takes, with the padding of its inputs.
fn waste_ns(exact: &Graph, padded: &Graph, target: &Target) -> u64 {
    let inputs = exact.inputs().iter().zip(padded.inputs()).filter(|&(&a, &b)| exact[a].ty != padded[b].ty);
    let copying_ns =
        inputs.map(|(_, &id)| padded[id].ty.bytes() as u64 / target.rates.host_bytes_per_ns).sum();
    let repairs = padded.iter().filter(|(_, node)| conv::is_repair(&node.op));
    let skipped_ns: u64 = repairs.map(|(id, _)| cost::of_node(target, padded, id)).sum();
    let extra_ns = cost::of_graph(target, padded)
        .saturating_sub(cost::of_graph(target, exact).saturating_add(skipped_ns));
    extra_ns.saturating_add(copying_ns)
}

/// The graph must be inlined. `buckets` are for its quantities, and alike for sizes that must be equal.
pub fn pad_to(graph: &Graph, buckets: &[Option<Bucket>]) -> Result<Padded, String> {
    let mut scalars = Vec::new();
    let (graph, origins) = pad_graph(graph, &mut &*buckets, &mut scalars, false)?;
    let (graph, kept) = prune(&graph);
    Ok(Padded { origins: kept.values().map(|&old| origins[old]).collect(), graph, scalars })
}

/// Takes the buckets that it uses. With `only_resizes`, the padding counts as true elements.
fn pad_graph(
    old: &Graph,
    buckets: &mut &[Option<Bucket>],
    scalars: &mut Vec<Scalar>,
    only_resizes: bool,
) -> Result<(Graph, PerNode<Origin>), String> {
    let mut builder = Builder::new(scalars);
    let mut arrays = PerNode::<Array>::with_capacity(old.len());
    let mut origins = Vec::<Origin>::new();
    let mut tuples = FxHashMap::<Id, Vec<Id>>::default();
    for (id, node) in old.iter() {
        let (quantities, before) = (quantities_of(node), *buckets);
        let own = buckets.split_off(..quantities.len()).expect("each quantity has its bucket");
        let extent = |(&size, &bucket): (&usize, &Option<Bucket>)| match only_resizes {
            true => Extent::fixed(Extent { size, bucket }.held()),
            false => Extent { size, bucket },
        };
        let extents: Extents = node.ty.shape.iter().zip(own).map(extent).collect();
        if extents.iter().fold(1, |count, it| it.held().max(1).saturating_mul(count)) > MAX_ELEMENTS {
            return Err(format!("`{}` would be too large", node.op.name()));
        }
        let setting = own.get(extents.len()).copied().flatten();
        let operands = Vec::from_iter(node.operands.iter().map(|&operand| arrays[operand].clone()));
        let new = match &node.op {
            Op::Result(number, _) => tuples[&node.operands[0]][*number],
            op if op.functions().is_empty() => builder.op(node, &operands, &extents, setting.is_some())?,
            op => {
                let takes_zeros =
                    matches!(op, Op::Call(it) if it.attributes.has_flag(Attributes::IGNORES_ZERO_PADDING));
                let routine = if let Op::Call(it) = op { Routine::named(&it.name) } else { None };
                if let Some(routine) = routine
                    && operands
                        .iter()
                        .any(|x| x.extents.iter().rev().take(routine.own_axes()).any(|it| it.varies()))
                {
                    return Err(format!("only the batch of `{}` may vary", routine.name()));
                }
                let only_resizes = only_resizes || takes_zeros || routine.is_some();
                let pad_body =
                    |it: &Arc<Function>| Ok(pad_graph(&it.body, buckets, builder.scalars, only_resizes)?.0);
                let bodies = op.functions().iter().map(pad_body);
                let bodies = bodies.collect::<Result<Vec<Graph>, String>>()?;
                let ids = Vec::from_iter(operands.iter().map(|operand| operand.id));
                let is_exact = before[..before.len() - buckets.len()].iter().all(Option::is_none);
                let results = match op {
                    _ if is_exact => builder.graph.push_results(op.clone(), &ids),
                    Op::Call(function) if takes_zeros || routine.is_some() => {
                        let zeroed =
                            operands.iter().map(|x| builder.masked(x, 0..x.extents.len(), Number::Int(0)));
                        let zeroed = Vec::from_iter(zeroed);
                        builder.graph.push_results(Op::Call(function.with_body(bodies[0].clone())), &zeroed)
                    }
                    // Any other kernel would read the padding, so the body stands in for it.
                    Op::Call(_) => builder.graph.push_graph(&bodies[0], |_, op| match op {
                        Op::Input(side, _) => Some(ids[*side]),
                        _ => None,
                    }),
                    _ => {
                        let size = if let Op::Scan(_, scan) = op { scan.length } else { 0 };
                        builder.control_flow(op, &bodies, ids, Extent { size, bucket: setting })
                    }
                };
                // Only its results read a tuple.
                tuples.entry(id).or_insert(results).first().copied().unwrap_or(id)
            }
        };
        origins.resize(builder.graph.len(), Origin { node: id, is_result: false });
        let maker = if let Op::Result(..) = node.op { node.operands[0] } else { id };
        if !node.op.is_tuple() && origins[new.index()].node == maker {
            origins[new.index()] = Origin { node: id, is_result: true };
        }
        arrays.push(Array { id: new, extents });
    }
    builder.graph.outputs = old.outputs.iter().map(|&output| arrays[output].id).collect();
    Ok((builder.graph, origins.into()))
}

impl Padded {
    /// Makes a cut of the padded graph one of the `exact` graph, whose scalars follow the cut's own.
    pub fn connect(&self, exact: &Graph, cut: &mut Cut) {
        let bits = |scalar: &Scalar| if let Scalar::Bits(bits) = *scalar { bits } else { 0 };
        cut.own_scalars = self.scalars.iter().map(bits).collect();
        for number in cut.invocations.iter_mut().flat_map(|it| &mut it.scalars) {
            if let Scalar::Old(old) = self.scalars[*number] {
                *number = self.scalars.len() + old;
            }
        }
        let changes = |old: &[Id], new: &[Id]| {
            let types = exact.types_of(old).into_iter().zip(self.graph.types_of(new)).enumerate();
            let padding = |(slot, (exact, padded)): (Slot, (&Type, &Type))| {
                (exact != padded).then(|| Padding { slot, exact: exact.clone(), padded: padded.clone() })
            };
            Vec::from_iter(types.filter_map(padding))
        };
        cut.padded_inputs = changes(exact.inputs(), self.graph.inputs());
        // Outputs of two sizes may be one padded value, so each gets a slot of its own.
        for output in changes(&exact.outputs, &self.graph.outputs) {
            let source = std::mem::replace(&mut cut.outputs[output.slot], cut.slots);
            cut.padded_outputs.push((source, Padding { slot: cut.slots, ..output }));
            cut.slots += 1;
        }
    }
}
