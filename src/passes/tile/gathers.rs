//! Picks rows before a seed multiplies them, in place of picking them from the huge values that follow it.
//!
//! In a padded step, merging two axes or slicing one is a gather of rows, and no block can be followed through that. Each such
//! gather gets its own copy of the seed, so a backward pass computes the product again. A *row* runs along the last axis.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use super::region::MAX_SCANS;
use crate::ir::{Dot, Graph, Id, Indexing, Op, PerNode};
use crate::transform::prune;
use crate::types::{Axes, DType, Shape, Type};

/// The most ops that are copied for one gather.
const MAX_OPS: usize = 256;

/// `None` if no seed's rows are gathered, or if the copies would be much more work.
pub fn without_gathers(graph: &Graph, is_seed: impl Fn(Id) -> bool) -> Option<Graph> {
    let mut follows_seed = graph.per_node(false);
    let mut is_gathered = graph.per_node(false);
    for (id, node) in graph.iter() {
        let keeps_rows = |&operand: &Id| follows_seed[operand] && has_same_width(graph, id, operand);
        follows_seed[id] = is_seed(id) || node.operands.iter().any(keeps_rows);
        is_gathered[id] = follows_seed[id]
            && (gathers_rows(graph, id)
                || (matches!(node.op, Op::Reshape(_)) && is_gathered[node.operands[0]]));
    }
    let mut seeds = BTreeSet::new();
    let mut copies = Vec::new();
    let copied = graph.map_nodes(|new, id, renamed| {
        if is_gathered[id] {
            let mut picker =
                Picker { graph, new, renamed, picked: FxHashMap::default(), products: Vec::new() };
            let all = picker.row_numbers(id);
            if let Some(rows) = picker.pick(id, all, 0) {
                for [product, copy] in picker.products {
                    seeds.extend(is_seed(product).then_some(renamed[product]));
                    copies.push(copy);
                }
                return rows;
            }
        }
        new.push_renamed(&graph[id], renamed)
    });
    let is_needed = copied.needed();
    copies.retain(|&copy| is_needed[copy]);
    let elements = |&id: &Id| copied[id].ty.elements();
    let is_cheap =
        copies.iter().map(elements).sum::<usize>() <= MAX_SCANS * seeds.iter().map(elements).sum::<usize>();
    (!seeds.is_empty() && is_cheap).then(|| prune(&copied).0)
}

fn has_same_width(graph: &Graph, id: Id, other: Id) -> bool {
    graph[id].ty.elements() > 0 && graph[id].ty.shape.last() == graph[other].ty.shape.last()
}

fn gathers_rows(graph: &Graph, id: Id) -> bool {
    let node = &graph[id];
    matches!(node.op, Op::Gather(Indexing { axis, .. }) if axis + 1 < graph[node.operands[0]].ty.rank())
}

/// All axes but the last.
fn leading(ty: &Type) -> &[usize] {
    &ty.shape[..ty.rank() - 1]
}

struct Picker<'a> {
    graph: &'a Graph,
    new: &'a mut Graph,
    renamed: &'a PerNode<Id>,
    /// By the node, and the numbers of its rows.
    picked: FxHashMap<(Id, Id), Id>,
    /// Each product that has been copied, and its copy.
    products: Vec<[Id; 2]>,
}

impl Picker<'_> {
    /// The node's rows with these `numbers`, in the shape of those. `None` if an op on the way does not work row by row.
    fn pick(&mut self, id: Id, numbers: Id, depth: usize) -> Option<Id> {
        if let Some(&picked) = self.picked.get(&(id, numbers)) {
            return Some(picked);
        }
        if self.picked.len() + depth > MAX_OPS {
            return None;
        }
        let graph = self.graph;
        let node = &graph[id];
        let last = node.ty.rank() - 1;
        let mut ty = self.new[numbers].ty.with_dtype(node.ty.dtype);
        let own_last = ty.rank();
        ty.shape.push(node.ty.shape[last]);
        let picked = match &node.op {
            Op::Constant(bits, _) => self.new.push(Op::Constant(*bits, ty), &[]),
            Op::Scalar(number, _) => self.new.push(Op::Scalar(*number, ty), &[]),
            Op::Iota(axis, _) if *axis == last => self.new.push(Op::Iota(own_last, ty), &[]),
            Op::Reshape(_) if has_same_width(graph, id, node.operands[0]) => {
                self.pick(node.operands[0], numbers, depth + 1)?
            }
            Op::Gather(_) if gathers_rows(graph, id) => {
                let all = self.row_numbers(node.operands[0]);
                let sources = self.new.push(node.op.clone(), &[all, self.renamed[node.operands[1]]]);
                let sources = self.take(sources, last, numbers);
                self.pick(node.operands[0], sources, depth + 1)?
            }
            &Op::Broadcast { axes, .. } if axes == Axes::from([last]) => {
                let repeat = Op::Broadcast { axes: [own_last].into(), shape: ty.shape };
                self.new.push(repeat, &[self.renamed[node.operands[0]]])
            }
            &Op::Broadcast { axes, .. } if axes.position(last).is_none() => {
                let for_each_row = Op::Broadcast { axes, shape: leading(&node.ty).into() };
                let all = self.new.push(for_each_row, &[self.renamed[node.operands[0]]]);
                let own = self.take(all, last, numbers);
                self.new.push(Op::Broadcast { axes: Axes::all(own_last), shape: ty.shape }, &[own])
            }
            Op::Dot(dot)
                if dot.batch[0].is_empty()
                    && dot.contract[0] == Axes::from([last])
                    && graph[node.operands[0]].ty.rank() == node.ty.rank()
                    && graph[node.operands[1]].ty.rank() == 2 =>
            {
                let rows = self.take(self.renamed[node.operands[0]], last, numbers);
                let dot = Dot { contract: [[own_last].into(), dot.contract[1]], ..*dot };
                let copy = self.new.push(Op::Dot(dot), &[rows, self.renamed[node.operands[1]]]);
                self.products.push([id, copy]);
                copy
            }
            op if op.is_elementwise() => {
                let mut operands = Vec::new();
                for &operand in &node.operands {
                    operands.push(self.pick(operand, numbers, depth + 1)?);
                }
                self.new.push(op.clone(), &operands)
            }
            _ => return None,
        };
        self.picked.insert((id, numbers), picked);
        Some(picked)
    }

    /// The number of each of the node's rows, in row-major order.
    fn row_numbers(&mut self, id: Id) -> Id {
        let shape = leading(&self.graph[id].ty);
        let list = self.new.push(Op::Iota(0, Type::new(DType::I64, &[shape.iter().product()])), &[]);
        self.new.push(Op::Reshape(shape.into()), &[list])
    }

    /// What the stored array `x` has for these rows. Its first `rank` axes run over the rows.
    fn take(&mut self, x: Id, rank: usize, numbers: Id) -> Id {
        let (rows, rest) = self.new[x].ty.shape.split_at(rank);
        let shape = Shape::from_iter([rows.iter().product()].into_iter().chain(rest.iter().copied()));
        let list = self.new.push(Op::Reshape(shape), &[x]);
        self.new.push(Op::Gather(Indexing { axis: 0, batch: 0 }), &[list, numbers])
    }
}
