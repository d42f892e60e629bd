//! A scatter of gathered rows, such as a graph's messages. That is a sparse product, and XLA would write out every row of it.

use super::call::{MIN_ELEMENTS, kernel_op};
use crate::hlo::scatter_total;
use crate::ir::{Binary, Graph, Id, Indexing, Op, PerNode, Unary};
use crate::target::Target;
use crate::target::kernel::{self, Sparse};
use crate::types::{DType, Number, Shape, Type};

const BY_ROWS: Indexing = Indexing { axis: 0, batch: 0 };
/// A row passes through a weight and a few masks.
const MAX_DEPTH: usize = 8;

/// Row `i` is `table[sources[i]] * scales[i]` where `is_kept[i]`, and otherwise `fills[i]` throughout. The ids are the new graph's.
struct Rows {
    table: Id,
    sources: Id,
    scales: Option<Id>,
    is_kept: Id,
    fills: Id,
}

struct Matcher<'a> {
    graph: &'a Graph,
    new: &'a mut Graph,
    renamed: &'a PerNode<Id>,
    /// That of the indices.
    shape: &'a Shape,
}

pub fn claim(graph: &Graph, target: &Target, new: &mut Graph, id: Id, renamed: &PerNode<Id>) -> Option<Id> {
    let node = &graph[id];
    let (Op::ScatterAdd(BY_ROWS), &[start, places, updates]) = (&node.op, &node.operands[..]) else {
        return None;
    };
    let (indices, len) = (&graph[places].ty, node.ty.elements());
    // The kernel copies its start, where XLA would add a few rows in place.
    let pays = len > 0 && graph[updates].ty.elements() >= len.max(MIN_ELEMENTS);
    if !target.offers(kernel::SPARSE) || !pays || [node.ty.dtype, indices.dtype] != [DType::F32, DType::I64] {
        return None;
    }
    let mut matcher = Matcher { graph, new, renamed, shape: &indices.shape };
    let Rows { table, sources, scales, is_kept, fills } = matcher.rows(updates, MAX_DEPTH)?;
    let scales = scales.unwrap_or_else(|| matcher.constant(1, DType::F32));
    let is_wide = scatter_total(DType::F32, [indices.elements(), node.ty.shape[0]]) == DType::F64;
    let description = [Sparse { width: len / node.ty.shape[0], is_wide: is_wide.into() }];
    let op = kernel_op(kernel::SPARSE, bytemuck::cast_slice(&description).to_vec(), node.ty.clone());
    Some(new.push(op, &[renamed[start], renamed[places], table, sources, scales, is_kept, fills]))
}

impl Matcher<'_> {
    fn constant(&mut self, value: i128, dtype: DType) -> Id {
        self.new.push(Op::constant(Number::Int(value), Type::new(dtype, self.shape)), &[])
    }

    fn rows(&mut self, id: Id, depth: usize) -> Option<Rows> {
        let (node, depth) = (&self.graph[id], depth.checked_sub(1)?);
        match (&node.op, &node.operands[..]) {
            (Op::Gather(BY_ROWS), &[table, sources])
                if self.graph[sources].ty == Type::new(DType::I64, self.shape) =>
            {
                let (is_kept, fills) = (self.constant(1, DType::Bool), self.constant(0, DType::F32));
                Some(Rows {
                    table: self.renamed[table],
                    sources: self.renamed[sources],
                    scales: None,
                    is_kept,
                    fills,
                })
            }
            (Op::Binary(Binary::Mul), &[a, b]) => {
                let (scales, rows, _) = self.with_numbers([a, b], depth)?;
                let fills = self.new.push(Op::Binary(Binary::Mul), &[rows.fills, scales]);
                // A second product would be rounded in another order.
                rows.scales.is_none().then_some(Rows { scales: Some(scales), fills, ..rows })
            }
            (Op::Select, &[flags, a, b]) => {
                let mut flags = self.for_each_row(flags)?;
                let (others, rows, are_rows_first) = self.with_numbers([a, b], depth)?;
                if !are_rows_first {
                    flags = self.new.push(Op::Unary(Unary::Not), &[flags]);
                }
                let is_kept = self.new.push(Op::Binary(Binary::And), &[flags, rows.is_kept]);
                Some(Rows { is_kept, fills: self.new.push(Op::Select, &[flags, rows.fills, others]), ..rows })
            }
            _ => None,
        }
    }

    /// Two operands as a number for each row and as rows, and whether the rows are the first.
    fn with_numbers(&mut self, pair: [Id; 2], depth: usize) -> Option<(Id, Rows, bool)> {
        (0..2).find_map(|side| {
            Some((self.for_each_row(pair[side])?, self.rows(pair[1 - side], depth)?, side == 1))
        })
    }

    /// The one number that each of its rows repeats.
    fn for_each_row(&mut self, id: Id) -> Option<Id> {
        let (node, shape) = (&self.graph[id], self.shape.clone());
        let ty = Type::new(node.ty.dtype, &shape);
        Some(match node.op {
            Op::Constant(bits, _) => self.new.push(Op::Constant(bits, ty), &[]),
            Op::Scalar(number, _) => self.new.push(Op::Scalar(number, ty), &[]),
            Op::Broadcast { axes, .. } if axes.iter().all(|axis| axis < shape.len()) => {
                self.new.push(Op::Broadcast { axes, shape }, &[self.renamed[node.operands[0]]])
            }
            _ if node.ty.elements() == ty.elements() => {
                self.new.push(Op::Reshape(shape), &[self.renamed[id]])
            }
            _ => return None,
        })
    }
}
