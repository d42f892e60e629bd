//! Loops and branches over flat lists of tensors. What a closure captures becomes shared operands.

use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::{Tensor, Traced};
use crate::ir::{Function, Graph, Id, Op, Scan};
use crate::types::Type;

type Outcome<T> = Result<T, String>;

/// Whether the op costs more to compute again than to store.
fn is_expensive(op: &Op) -> bool {
    match op {
        Op::Call(function) if !op.is_tuple() => function.body.iter().any(|(_, node)| is_expensive(&node.op)),
        op => matches!(op, Op::Dot(_) | Op::Conv(_)),
    }
}

/// Whether the node detaches one of the results of an expensive call, as attention does before it gives them a gradient of its own.
fn detaches_expensive_result(body: &Graph, id: Id) -> bool {
    fn holds_expensive_op(op: &Op) -> bool {
        is_expensive(op)
            || matches!(op, Op::Call(it) if it.body.iter().any(|(_, node)| holds_expensive_op(&node.op)))
    }
    let operand = |id: Id| body[id].operands[0];
    body[id].op == Op::StopGradient
        && matches!(body[operand(id)].op, Op::Result(..))
        && holds_expensive_op(&body[operand(operand(id))].op)
}

/// The values of a scan's body that its gradient should not compute again. Its first inputs are its `carries`, and the first
/// `varying` differ among the iterations.
fn worth_saving(body: &Graph, carries: usize, varying: usize) -> Vec<Id> {
    let mut varies = body.per_node(false);
    let mut is_carried = body.per_node(false);
    let mut saved = Vec::new();
    for (id, node) in body.iter() {
        if let Op::Input(number, _) = node.op {
            varies[id] = number < varying;
            is_carried[id] = number < carries;
            continue;
        }
        varies[id] = node.operands.iter().any(|&operand| varies[operand]);
        is_carried[id] =
            (node.op.is_update() || matches!(node.op, Op::Reshape(_))) && is_carried[node.operands[0]];
        // Reading it again would take a copy of the whole carry for each iteration.
        let is_part_of_carry = body.reads_a_part(id) && is_carried[node.operands[0]];
        if is_part_of_carry || (varies[id] && (is_expensive(&node.op) || detaches_expensive_result(body, id)))
        {
            saved.push(id);
        }
    }
    saved
}

impl Tensor {
    /// The last carries and the stacked rows. `body` gives the next carries and then its rows, from the carries and a row of
    /// each stack.
    ///
    /// For its gradient, the op also stacks each carry, each product and each part that is read of a carry. Those that nothing reads are pruned.
    pub(crate) fn scanned(
        (length, reverse): (usize, bool),
        carries: &[Tensor],
        stacks: &[Tensor],
        body: impl FnOnce(&[Tensor], &[Tensor]) -> Vec<Tensor>,
    ) -> Outcome<Vec<Tensor>> {
        let rows: Vec<Type> = stacks.iter().map(|stack| stack.ty().row()).collect();
        let types: Vec<&Type> = carries.iter().map(Tensor::ty).chain(&rows).collect();
        let mut traced = Traced::of("scan", &types, |x| body(&x[..carries.len()], &x[carries.len()..]));
        let (given, graph) = (traced.graph.outputs.len(), &mut traced.graph);
        let stacked: FxHashSet<_> = graph.outputs.iter().skip(carries.len()).collect();
        let saved = graph.inputs()[..carries.len()].iter().copied().chain(worth_saving(
            graph,
            carries.len(),
            types.len(),
        ));
        let saved: Vec<_> = saved.filter(|id| !stacked.contains(id)).collect();
        graph.outputs.extend(saved);

        let (shared, scan) =
            (traced.operands(), Scan { length, carries: carries.len(), stacks: stacks.len(), reverse });
        let op = Op::Scan(traced.function("scan", &shared, 0)?, scan);
        let mut results =
            Tensor::apply_tuple(op, &Vec::from_iter(carries.iter().chain(stacks).chain(&shared)))?;
        results.truncate(given);
        Ok(results)
    }

    pub(crate) fn looped(
        carries: &[Tensor],
        continues: impl FnOnce(&[Tensor]) -> Tensor,
        body: impl FnOnce(&[Tensor]) -> Vec<Tensor>,
    ) -> Outcome<Vec<Tensor>> {
        let (name, types) = ("while_loop", Vec::from_iter(carries.iter().map(Tensor::ty)));
        let traced = [Traced::of(name, &types, |x| vec![continues(x)]), Traced::of(name, &types, body)];
        apply_pair(name, Op::While, carries, traced)
    }

    /// `branch` is told whether it is the one for a true predicate.
    pub(crate) fn branched(&self, mut branch: impl FnMut(bool) -> Vec<Tensor>) -> Outcome<Vec<Tensor>> {
        let traced = [true, false].map(|side| Traced::of("cond", &[], |_| branch(side)));
        apply_pair("cond", Op::Cond, std::slice::from_ref(self), traced)
    }
}

/// Both functions take what either of them captures.
fn apply_pair(
    name: &str,
    op: fn([Arc<Function>; 2]) -> Op,
    first_operands: &[Tensor],
    [first, second]: [Traced; 2],
) -> Outcome<Vec<Tensor>> {
    let mut shared = first.operands();
    let count = shared.len();
    shared.extend(second.operands());
    let op = op([first.function(name, &shared, 0)?, second.function(name, &shared, count)?]);
    Tensor::apply_tuple(op, &Vec::from_iter(first_operands.iter().chain(&shared)))
}
