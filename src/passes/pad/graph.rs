//! Pads a graph node by node, with the bodies of its calls and loops.

use rustc_hash::FxHashMap;

use super::buckets::Bucket;
use super::builder::{Array, Builder, Extent, Extents};
use super::dependence::Source;
use super::form::{Quantity, quantities_of};
use super::scalar::{Scalar, Term};
use crate::ir::{Attributes, EntityRef, Graph, Id, Op, PerNode};
use crate::target::Routine;
use crate::transform::prune;
use crate::types::{MAX_ELEMENTS, Number};

/// The arrays between the padded ones then stay within the limit on a shape too.
const MAX_PADDED_ELEMENTS: u64 = MAX_ELEMENTS >> 8;

pub struct Padded {
    pub graph: Graph,
    pub scalars: Vec<Scalar>,
    pub(super) sources: PerNode<Source>,
}

impl Padded {
    /// Its run-time scalars, for a step with these quantities and `old` scalars.
    #[cfg(feature = "internals")]
    pub fn scalar_values(&self, quantities: &[Quantity], old: impl Fn(usize) -> u64) -> Vec<u64> {
        let own = super::scalar::evaluate(&self.scalars, quantities);
        let value =
            |(scalar, own): (&Scalar, u64)| if let Scalar::Old(number) = *scalar { old(number) } else { own };
        self.scalars.iter().zip(own).map(value).collect()
    }
}

/// The graph must be inlined. `buckets` are for its quantities, and alike for sizes that must be equal.
pub fn pad_to(graph: &Graph, buckets: &[Option<Bucket>]) -> Result<Padded, String> {
    let mut scalars = Vec::new();
    let (graph, sources) = Walk { buckets, next: 0 }.graph(graph, &mut scalars, false)?;
    let (graph, kept) = prune(&graph);
    Ok(Padded { sources: kept.values().map(|&old| sources[old]).collect(), graph, scalars })
}

struct Walk<'a> {
    buckets: &'a [Option<Bucket>],
    /// The number of the next quantity.
    next: usize,
}

impl Walk<'_> {
    /// That of the next quantity. With `only_resizes`, the padding counts as true elements.
    fn extent(&mut self, quantity: Quantity, only_resizes: bool) -> Extent {
        let number = self.next;
        let bucket = self.buckets[number];
        self.next += 1;
        let size = quantity.size().unwrap_or(0);
        match bucket {
            None => Extent::fixed(size),
            Some(bucket) if only_resizes => Extent::fixed(bucket.capacity),
            Some(_) => Extent { size, term: Term::Quantity(number), bucket },
        }
    }

    fn graph(
        &mut self,
        old: &Graph,
        scalars: &mut Vec<Scalar>,
        only_resizes: bool,
    ) -> Result<(Graph, PerNode<Source>), String> {
        let mut builder = Builder::new(scalars);
        let mut arrays = PerNode::<Array>::with_capacity(old.len());
        let mut sources = Vec::<Source>::new();
        let mut tuples = FxHashMap::<Id, Vec<Id>>::default();
        for (id, node) in old.iter() {
            builder.graph.attribute_to(node.origin);
            let first_quantity = self.next;
            let quantities = quantities_of(node);
            let (sizes, setting) = quantities.split_at(node.ty.rank());
            let extents: Extents = sizes.iter().map(|&size| self.extent(size, only_resizes)).collect();
            let setting = setting.first().map_or(Extent::fixed(0), |&it| self.extent(it, false));
            let elements = extents.iter().fold(1, |count, it| it.held().max(1).saturating_mul(count));
            if elements as u64 > MAX_PADDED_ELEMENTS {
                return Err(format!("`{}` would be too large", node.op.name()));
            }
            let operands = Vec::from_iter(node.operands.iter().map(|&operand| arrays[operand].clone()));
            let new = match &node.op {
                Op::Result(number, _) => tuples[&node.operands[0]][*number],
                op if op.functions().is_empty() => {
                    builder.op(node, &operands, &extents, setting.varies().then_some(setting.term))?
                }
                op => {
                    let takes_zeros = takes_zeros(op, &operands)?;
                    let mut bodies = Vec::new();
                    for function in op.functions() {
                        bodies.push(
                            self.graph(&function.body, builder.scalars, only_resizes || takes_zeros)?.0,
                        );
                    }
                    let ids = Vec::from_iter(operands.iter().map(|operand| operand.id));
                    let is_exact = self.buckets[first_quantity..self.next].iter().all(Option::is_none);
                    let results = match op {
                        _ if is_exact => builder.graph.push_results(op.clone(), &ids),
                        Op::Call(function) if takes_zeros => {
                            let zeroed = |x: &Array| builder.masked(x, 0..x.extents.len(), Number::Int(0));
                            let zeroed = Vec::from_iter(operands.iter().map(zeroed));
                            builder
                                .graph
                                .push_results(Op::Call(function.with_body(bodies.remove(0))), &zeroed)
                        }
                        // Any other kernel would read the padding, so the body stands in for it.
                        Op::Call(_) => builder.graph.push_graph(&bodies[0], |_, op| match op {
                            Op::Input(side, _) => Some(ids[*side]),
                            _ => None,
                        }),
                        _ => builder.control_flow(op, &bodies, ids, setting),
                    };
                    // Only its results read a tuple.
                    tuples.entry(id).or_insert(results).first().copied().unwrap_or(id)
                }
            };
            sources.resize(builder.graph.len(), Source { node: id, is_result: false });
            let maker = if let Op::Result(..) = node.op { node.operands[0] } else { id };
            if !node.op.is_tuple() && sources[new.index()].node == maker {
                sources[new.index()] = Source { node: id, is_result: true };
            }
            arrays.push(Array { id: new, extents });
        }
        builder.graph.outputs = old.outputs.iter().map(|&output| arrays[output].id).collect();
        Ok((builder.graph, sources.into()))
    }
}

/// Whether the op is a call that gives the right results if its operands' padding is zeros. Fails for one that cannot be padded.
fn takes_zeros(op: &Op, operands: &[Array]) -> Result<bool, String> {
    let Op::Call(function) = op else { return Ok(false) };
    if function.custom_kernel().is_some() {
        let [with_rows, row_axes] = function.rows().unwrap_or_default();
        let (with_rows, shared) = operands.split_at(with_rows);
        let own_axes = with_rows.iter().flat_map(|x| x.extents.iter().rev().take(row_axes));
        let is_exact = !own_axes.chain(shared.iter().flat_map(|x| &x.extents)).any(|it| it.varies());
        if !is_exact && function.is_opaque() {
            return Err(format!(
                "the kernel `{}` has no body, so only its rows may vary in number",
                function.label()
            ));
        }
        return Ok(is_exact);
    }
    let Some(routine) = Routine::named(&function.name) else {
        return Ok(function.attributes.has_flag(Attributes::IGNORES_ZERO_PADDING));
    };
    let mut own_axes = operands.iter().flat_map(|x| x.extents.iter().rev().take(routine.own_axes()));
    if own_axes.any(|it| it.varies()) {
        return Err(format!("only the batch of `{}` may vary", routine.name()));
    }
    Ok(true)
}
