//! Slices and gathers move ahead of the ops that compute what they would discard. No element is computed any
//! differently, so all of these are exact.

use super::product::{FRESH, Factor, Wanted, collect};
use super::{Class, Nested, Term, Terms, rules};
use crate::ir::{Indexing, Op};
use crate::types::{DType, Type};

rules! {
    Exact Nested pick_of_elementwise,
    Exact Nested pick_of_scalar,
    Exact Nested pick_of_dot,
    Exact Nested pick_of_reduction,
    Exact Nested pick_of_transpose,
    Exact Nested pick_of_broadcast,
    Exact Nested pick_of_reshape,
    Exact Nested slice_of_concat,
    Exact Nested gather_of_every_index,
    Exact Nested gather_of_dot,
}

/// A slice, or a gather by a vector: it chooses along one axis and keeps the others as they are.
struct Pick<'a> {
    term: &'a Term,
    axis: usize,
}

impl<'a> Pick<'a> {
    fn of(terms: &Terms, nested: Nested<'a>) -> Option<Pick<'a>> {
        let axis = match nested.outer.op {
            Op::Slice { axis, .. } | Op::DynamicSlice { axis, .. } => axis,
            Op::Gather(Indexing { axis, batch: 0 }) if terms.rank(nested.outer.operands[1]) == 1 => axis,
            _ => return None,
        };
        shrinks(terms, nested).then_some(Pick { term: nested.outer, axis })
    }

    /// The same choice, along an axis of `x`.
    fn apply(&self, terms: &mut Terms, x: Class, along: usize) -> Option<Class> {
        let mut term = self.term.clone();
        if let Op::Slice { axis, .. } | Op::DynamicSlice { axis, .. } | Op::Gather(Indexing { axis, .. }) =
            &mut term.op
        {
            *axis = along;
        }
        term.operands[0] = x;
        terms.add(term.op, &term.operands)
    }
}

/// Whether the outer op picks from the inner one, and keeps less than it.
fn shrinks(terms: &Terms, Nested { outer, side, ty, .. }: Nested) -> bool {
    let is_pick = matches!(outer.op, Op::Slice { .. } | Op::DynamicSlice { .. } | Op::Gather(_));
    is_pick && side == 0 && ty.elements() < terms.ty(outer.operands[0]).elements()
}

fn pick_of_elementwise(terms: &mut Terms, nested @ Nested { outer, inner, .. }: Nested) -> Option<Class> {
    if !inner.op.is_elementwise() || !shrinks(terms, nested) {
        return None;
    }
    let picked =
        inner.operands.iter().map(|&x| terms.add(outer.op.clone(), &[&[x], &outer.operands[1..]].concat()));
    let picked: Vec<Class> = picked.collect::<Option<_>>()?;
    terms.add(inner.op.clone(), &picked)
}

fn pick_of_scalar(terms: &mut Terms, nested: Nested) -> Option<Class> {
    let Op::Scalar(number, _) = nested.inner.op else { return None };
    shrinks(terms, nested).then(|| terms.add(Op::Scalar(number, nested.ty.clone()), &[]))?
}

/// Rows of `a @ b` need only those rows of `a`.
fn pick_of_dot(terms: &mut Terms, nested: Nested) -> Option<Class> {
    let (pick, (factors, _)) = (Pick::of(terms, nested)?, terms.open(nested.inner)?);
    let [a, b] = factors
        .map(|x| x.labels.position(pick.axis).map_or(Some(x.class), |axis| pick.apply(terms, x.class, axis)));
    terms.add(nested.inner.op.clone(), &[a?, b?])
}

fn pick_of_reduction(terms: &mut Terms, nested @ Nested { inner, .. }: Nested) -> Option<Class> {
    let (pick, &Op::Reduce(_, axes)) = (Pick::of(terms, nested)?, &inner.op) else { return None };
    let x =
        pick.apply(terms, inner.operands[0], axes.complement(terms.rank(inner.operands[0])).at(pick.axis))?;
    terms.add(inner.op.clone(), &[x])
}

fn pick_of_transpose(terms: &mut Terms, nested @ Nested { inner, .. }: Nested) -> Option<Class> {
    let (pick, &Op::Transpose(order)) = (Pick::of(terms, nested)?, &inner.op) else { return None };
    let x = pick.apply(terms, inner.operands[0], order.at(pick.axis))?;
    terms.transpose(x, order)
}

fn pick_of_broadcast(terms: &mut Terms, nested @ Nested { inner, ty, .. }: Nested) -> Option<Class> {
    let (pick, &Op::Broadcast { axes, .. }) = (Pick::of(terms, nested)?, &inner.op) else { return None };
    let x = axes
        .position(pick.axis)
        .map_or(Some(inner.operands[0]), |axis| pick.apply(terms, inner.operands[0], axis))?;
    terms.broadcast(x, axes, &ty.shape)
}

/// Applies if the reshape leaves the picked axis whole.
fn pick_of_reshape(terms: &mut Terms, nested @ Nested { inner, ty, .. }: Nested) -> Option<Class> {
    let (pick, Op::Reshape(shape)) = (Pick::of(terms, nested)?, &inner.op) else { return None };
    let place = |shape: &[usize], axis: usize| (shape[..axis].iter().product::<usize>(), shape[axis]);
    let Type { shape: original, .. } = terms.ty(inner.operands[0]);
    let axis = (0..original.len()).find(|&axis| place(original, axis) == place(shape, pick.axis))?;
    let x = pick.apply(terms, inner.operands[0], axis)?;
    terms.reshape(x, &ty.shape)
}

/// A split undoes a join, if it stays within one of the parts.
fn slice_of_concat(terms: &mut Terms, Nested { outer, inner, .. }: Nested) -> Option<Class> {
    let Op::Slice { axis, mut start, len, stride } = outer.op else { return None };
    if inner.op != Op::Concat(axis) {
        return None;
    }
    for &part in &inner.operands {
        match start.checked_sub(terms.ty(part).shape[axis]) {
            Some(later) => start = later,
            None => return terms.add(Op::Slice { axis, start, len, stride }, &[part]),
        }
    }
    None
}

/// Taking each index in turn, as the diagonal of a product comes to, takes the whole array.
fn gather_of_every_index(terms: &mut Terms, Nested { outer, side, inner, ty }: Nested) -> Option<Class> {
    let (Op::Gather(Indexing { batch: 0, .. }), 1, Op::Iota(0, indices)) = (&outer.op, side, &inner.op)
    else {
        return None;
    };
    let x = outer.operands[0];
    // A narrower index could wrap round.
    (indices.rank() == 1 && indices.dtype == DType::I64 && terms.ty(x) == ty).then_some(x)
}

/// One entry from each row of `a @ b`, such as its diagonal, needs only one column of `b` for each.
fn gather_of_dot(terms: &mut Terms, nested @ Nested { outer, inner, ty, .. }: Nested) -> Option<Class> {
    let Op::Gather(Indexing { axis, batch }) = outer.op else { return None };
    let ((factors, product), indices) =
        (terms.open(inner).filter(|_| shrinks(terms, nested))?, outer.operands[1]);
    let side = (0..2).find(|&side| {
        !factors[1 - side].labels.contains(axis)
            && (0..batch).all(|label| !factors[side].labels.contains(label))
    })?;
    let (x, added) = (factors[side], FRESH..FRESH + terms.rank(indices) - batch);
    let position = x.labels.position(axis)?;
    let class = terms.add(Op::Gather(Indexing { axis: position, batch: 0 }), &[x.class, indices])?;
    let labels = x
        .labels
        .iter()
        .take(position)
        .chain(0..batch)
        .chain(added.clone())
        .chain(x.labels.iter().skip(position + 1))
        .collect();
    let result = collect((0..axis).chain(added).chain(axis + 1..product.labels.len()), |_| true)?;
    terms.product(
        [factors[1 - side], Factor { class, labels }],
        Wanted { labels: result, ..product },
        &ty.shape,
    )
}
