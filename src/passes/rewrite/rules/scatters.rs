//! Work on a scatter into zeros, such as an embedding's gradient, moves to the few rows that it touches.
//!
//! The rules reorder a sum, and an infinite or NaN scale no longer reaches the other rows.

use super::product::is_half;
use super::{Class, Nested, Term, Terms, rules};
use crate::ir::{Binary, Comparison, Indexing, Op, Unary};
use crate::types::{Axes, DType, Number, Type};

rules! {
    Default Nested scale_of_scatter,
    Default Nested product_of_scatters,
    Default Nested add_of_scatter,
}

/// The indices and the updates, if they go into zeros of which they can reach at most a quarter.
fn open(terms: &Terms, Nested { inner, ty, .. }: Nested) -> Option<[Class; 2]> {
    let (Op::ScatterAdd(_), &[start, indices, updates]) = (&inner.op, &inner.operands[..]) else {
        return None;
    };
    let is_zero = terms.constant_in(start).is_some_and(|number| ty.dtype.encode(number) == 0);
    (is_zero && !is_half(ty) && 4 * terms.ty(updates).elements() <= ty.elements())
        .then_some([indices, updates])
}

/// `scatter(0, i, u) * c` is `scatter(0, i, u * c)`, for a single number `c`.
fn scale_of_scatter(terms: &mut Terms, nested @ Nested { outer, side, inner, .. }: Nested) -> Option<Class> {
    let (Op::Binary(Binary::Mul), [indices, updates]) = (&outer.op, open(terms, nested)?) else {
        return None;
    };
    let ty = terms.ty(updates).clone();
    let (op, operands) = terms.find(outer.operands[1 - side], |scale| spread_over(scale, &ty))?;
    let scale = terms.add(op, &operands)?;
    let scaled = terms.binary(Binary::Mul, updates, scale)?;
    terms.add(inner.op.clone(), &[inner.operands[0], indices, scaled])
}

/// If the term repeats one number, the op and the operands that repeat it over `ty`.
fn spread_over(term: &Term, ty: &Type) -> Option<(Op, Vec<Class>)> {
    let op = match term.op {
        Op::Scalar(number, _) => Op::Scalar(number, ty.clone()),
        Op::Constant(bits, _) => Op::Constant(bits, ty.clone()),
        Op::Broadcast { axes, .. } if axes.is_empty() => {
            Op::Broadcast { axes: Axes::default(), shape: ty.shape.clone() }
        }
        _ => return None,
    };
    Some((op, term.operands.to_vec()))
}

const ROWS: Op = Op::ScatterAdd(Indexing { axis: 0, batch: 0 });

/// `scatter(0, i, u) * scatter(0, i, v)` is `scatter(0, i, u * v)` if no index repeats. So Adam needs no dense gradient of an
/// embedding.
fn product_of_scatters(
    terms: &mut Terms,
    nested @ Nested { outer, side, inner, ty }: Nested,
) -> Option<Class> {
    let is_product = outer.op == Op::Binary(Binary::Mul) && side == 0 && inner.op == ROWS;
    let [indices, updates] = open(terms, nested).filter(|_| is_product)?;
    let is_alike = |term: &Term| term.op == ROWS && term.operands[..2] == inner.operands[..2];
    let others = terms.find(outer.operands[1], |term| is_alike(term).then(|| term.operands[2]))?;
    let ([distinct, a], [_, b]) =
        (coalesced(terms, indices, updates, ty)?, coalesced(terms, indices, others, ty)?);
    let product = terms.binary(Binary::Mul, a, b)?;
    terms.add(ROWS, &[inner.operands[0], distinct, product])
}

/// `x + scatter(0, i, u)` is `scatter(x, i, u)`, which works in place. No index may repeat, as small updates that were added to
/// `x` one by one would each be rounded away.
fn add_of_scatter(terms: &mut Terms, nested @ Nested { outer, side, inner, ty }: Nested) -> Option<Class> {
    let is_sum = matches!((&outer.op, side), (Op::Binary(Binary::Add), _) | (Op::Binary(Binary::Sub), 1));
    let [indices, updates] = open(terms, nested).filter(|_| is_sum && inner.op == ROWS)?;
    let [distinct, mut sums] = coalesced(terms, indices, updates, ty)?;
    if outer.op == Op::Binary(Binary::Sub) {
        sums = terms.add(Op::Unary(Unary::Neg), &[sums])?;
    }
    terms.add(ROWS, &[outer.operands[1 - side], distinct, sums])
}

/// The distinct indices into the rows of `ty`, filled up with -1, which a scatter skips, and the sum of the updates for each.
fn coalesced(terms: &mut Terms, indices: Class, updates: Class, ty: &Type) -> Option<[Class; 2]> {
    let list = Type::new(terms.ty(indices).dtype, &[terms.ty(indices).elements()]);
    let (rows, pairs) = (ty.with_size(0, list.shape[0]), list.shape[0].checked_sub(1)?);
    let (indices, updates) = (terms.reshape(indices, &list.shape)?, terms.reshape(updates, &rows.shape)?);
    let keys = narrowed(terms, indices, ty.shape[0])?;
    let order = terms.add(Op::Argsort { axis: 0, descending: false, first: None }, &[keys])?;
    let [sorted, updates] =
        [indices, updates].map(|x| terms.add(Op::Gather(Indexing { axis: 0, batch: 0 }), &[x, order]));
    let [before, after] =
        [0, 1].map(|start| terms.add(Op::Slice { axis: 0, start, len: pairs, stride: 1 }, &[sorted?]));
    let changes = terms.add(Op::Compare(Comparison::Ne), &[before?, after?])?;
    let yes = terms.constant(Number::Int(1), &Type::scalar(DType::Bool))?;
    let is_first = terms.add(Op::Pad { axis: 0, low: 1, high: 0, interior: 0 }, &[changes, yes])?;
    let firsts = terms.add(Op::Convert(list.dtype), &[is_first])?;
    let (counts, none) = (terms.add(Op::Cumsum(0), &[firsts])?, terms.constant(Number::Int(-1), &list)?);
    let places = terms.binary(Binary::Add, counts, none)?;
    // The first of each run raises its place from -1 to its index.
    let raised = terms.binary(Binary::Sub, sorted?, none)?;
    let (raised, zeros) =
        (terms.binary(Binary::Mul, raised, firsts)?, terms.constant(Number::Int(0), &rows)?);
    Some([terms.add(ROWS, &[none, places, raised])?, terms.add(ROWS, &[zeros, places, updates?])?])
}

/// Keys of 32 bits sort several times faster. Indices outside the `rows`, which a scatter skips, may get the same key.
fn narrowed(terms: &mut Terms, indices: Class, rows: usize) -> Option<Class> {
    let ty = terms.ty(indices).clone();
    if ty.dtype != DType::I64 || i32::try_from(rows).is_err() {
        return Some(indices);
    }
    let [least, greatest] = [-1, rows as i128].map(|bound| terms.constant(Number::Int(bound), &ty));
    let raised = terms.binary(Binary::Max, indices, least?)?;
    let clamped = terms.binary(Binary::Min, raised, greatest?)?;
    terms.add(Op::Convert(DType::I32), &[clamped])
}
