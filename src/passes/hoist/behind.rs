//! What a carry only adds up is summed behind the scan: products, such as a weight's gradient, as one dot of their stacked
//! factors, and the rows of a stack as one reduction.

use super::scan::OpenScan;
use crate::ir::{Binary, Dot, Graph, Id, Op, Operands, PerNode, Reduction};
use crate::target::cost;
use crate::transform::prune;
use crate::types::{Axes, DType};

/// A term that a carry is still owed.
pub struct Sum {
    carry: usize,
    op: Op,
    /// Which of the scan's results are its operands.
    stacks: Vec<usize>,
    order: Axes,
}

impl Sum {
    pub fn add_to(&self, outer: &mut Graph, results: &mut [Id]) {
        let stacks: Operands = self.stacks.iter().map(|&number| results[number]).collect();
        let mut term = outer.push(self.op.clone(), &stacks);
        if !self.order.is_increasing() {
            term = outer.push(Op::Transpose(self.order), &[term]);
        }
        results[self.carry] = outer.push(Op::Binary(Binary::Add), &[results[self.carry], term]);
    }
}

/// Leaves those terms out of the body, which stacks their operands instead.
pub fn take_sums(it: &mut OpenScan) -> Vec<Sum> {
    // The factors would be the very values that the user asked not to have kept.
    if it.body.iter().any(|(_, node)| node.op == Op::Barrier) {
        return Vec::new();
    }
    let (readers, mut sums) = (it.body.reader_counts(), Vec::new());
    for carry in 0..it.scan.carries {
        let (before, mut terms) =
            (it.body.inputs()[carry], terms_of(&it.body, it.body.outputs[carry], &readers));
        if readers[before] > 1 || !terms.contains(&before) {
            continue;
        }
        let taken = sums.len();
        terms.retain(|&term| {
            let sum = match it.is_row(term) {
                true => Some(sum_of_rows(it, carry, term)),
                false => (readers[term] == 1).then(|| sum_of_products(it, carry, term)).flatten(),
            };
            sum.map(|sum| sums.push(sum)).is_none()
        });
        if sums.len() > taken {
            let add = |sum, &term| it.body.push(Op::Binary(Binary::Add), &[sum, term]);
            it.body.outputs[carry] = terms[1..].iter().fold(terms[0], add);
        }
    }
    it.body = prune(&it.body).0;
    sums
}

/// The terms of `total`, from the first. A partial sum that something else reads is one term.
fn terms_of(body: &Graph, total: Id, readers: &PerNode<u32>) -> Vec<Id> {
    let (mut terms, mut pending) = (Vec::new(), vec![total]);
    while let Some(id) = pending.pop() {
        match body[id].op {
            Op::Binary(Binary::Add) if readers[id] == 1 => pending.extend(body[id].operands.iter().rev()),
            _ => terms.push(id),
        }
    }
    terms
}

fn sum_of_rows(it: &mut OpenScan, carry: usize, row: Id) -> Sum {
    Sum {
        carry,
        op: Op::Reduce(Reduction::Sum, Axes::all(1)),
        stacks: vec![it.stack(row)],
        order: Axes::default(),
    }
}

fn sum_of_products(it: &mut OpenScan, carry: usize, term: Id) -> Option<Sum> {
    let (body, scan) = (&it.body, it.scan);
    // Products in half precision are widened to be added up. One dot gives that sum itself.
    let is_widened =
        body[term].op == Op::Convert(DType::F32) && body[body[term].operands[0]].ty.dtype.is_half();
    let product = if is_widened { body[term].operands[0] } else { term };
    let (product, order) = match body[product].op {
        Op::Transpose(order) => (body[product].operands[0], order),
        _ => (product, Axes::default()),
    };
    let (&Op::Dot(dot), &[a, b]) = (&body[product].op, &body[product].operands[..]) else { return None };
    let numerics = if is_widened { dot.numerics.widened(body[a].ty.dtype) } else { dot.numerics };
    let stacks = [a, b].map(|factor| body[factor].ty.stacked(scan.length));
    stacks.iter().try_for_each(|stack| stack.check_limits()).ok()?;
    let shifted = |axes: Axes| Axes::from_iter(axes.iter().map(|axis| axis + 1));
    let op = Op::Dot(Dot {
        batch: dot.batch.map(shifted),
        contract: dot.contract.map(|axes| Axes::all(1).then(shifted(axes))),
        numerics,
    });

    let is_stacked = |factor: &Id| it.is_row(*factor) || body.outputs[scan.carries..].contains(factor);
    let new_rows = Vec::from_iter([a, b].into_iter().filter(|id| !is_stacked(id)).map(|id| &body[id].ty));
    let storing: u64 =
        new_rows.iter().map(|&row| cost::of_op(it.target, &Op::DynamicUpdate(0), &[row, row], row)).sum();
    let total = &body[term].ty;
    let inside = cost::of_node(it.target, body, product)
        + cost::of_op(it.target, &Op::Binary(Binary::Add), &[total, total], total);
    let behind = cost::of_op(it.target, &op, &stacks.each_ref(), total);
    let row_bytes = new_rows.iter().map(|row| row.bytes()).sum();
    (it.gains(behind, inside.saturating_sub(storing)) && it.reserve(row_bytes)).then(|| Sum {
        carry,
        op,
        stacks: vec![it.stack(a), it.stack(b)],
        order,
    })
}
