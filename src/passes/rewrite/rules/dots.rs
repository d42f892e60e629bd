//! The algebra of dots.
//!
//! The default-level rules here group a dot's products and sums differently. That changes rounding, and so
//! whether an intermediate overflows, and where an infinity meets a zero to give NaN. In `f16`, where that
//! would happen to ordinary values, no rule regroups.

use super::product::{FRESH, Factor, Wanted, collect, has_short_range, is_half, unbroadcast};
use super::{Class, Nested, Term, Terms, rules};
use crate::ir::{Binary, Comparison, Dot, Indexing, Labels, Numerics, Op};
use crate::types::{DType, Number, Shape, Type};

rules! {
    Exact Nested dot_of_transpose,
    Exact Nested transpose_of_dot,
    Default Nested reassociate_dots,
    Default Nested distribute_dot,
    Default Single factor_dots,
    Default Nested dot_of_broadcast,
    Default Nested dot_of_concat,
    Default Nested dot_of_merged_axes,
    Default Nested dot_of_scaled,
    Default Nested dot_of_one_hot,
}

/// The factor that `inner` computes, the other factor, and the result.
fn open(terms: &Terms, Nested { outer, side, .. }: Nested) -> Option<(Factor, Factor, Wanted)> {
    let (factors, result) = terms.open(outer)?;
    Some((factors[side], factors[1 - side], result))
}

/// A dot reads its operand's axes in any order.
fn dot_of_transpose(terms: &mut Terms, nested: Nested) -> Option<Class> {
    let Op::Transpose(order) = nested.inner.op else { return None };
    let (this, other, result) = open(terms, nested)?;
    let labels = order.inverse().iter().map(|axis| this.labels.at(axis)).collect();
    terms.product([Factor { class: nested.inner.operands[0], labels }, other], result, &nested.ty.shape)
}

/// `(a @ b).T` is `b.T @ a.T`, which moves nothing.
fn transpose_of_dot(terms: &mut Terms, Nested { outer, inner, ty, .. }: Nested) -> Option<Class> {
    let Op::Transpose(order) = outer.op else { return None };
    let (factors, result) = terms.open(inner)?;
    terms.product(factors, Wanted { labels: order, ..result }, &ty.shape)
}

/// `(a @ b) @ c` is `a @ (b @ c)`. Only a grouping with less arithmetic is added, or chains would explode.
fn reassociate_dots(terms: &mut Terms, nested: Nested) -> Option<Class> {
    let Op::Dot(inner) = nested.inner.op else { return None };
    let (this, c, mut result) = open(terms, nested)?;
    if has_short_range(terms.ty(this.class)) || inner.numerics.result.is_some() {
        return None;
    }
    result.numerics.precision = result.numerics.precision.max(inner.numerics.precision);
    let [a, b] = terms.open_as(nested.inner, this.labels)?;
    let work = |x: Labels, y: Labels| {
        let labels = x.iter().chain(y.iter().filter(|&label| !x.contains(label)));
        labels.filter_map(|label| terms.size_of(label, &[a, b, c])).map(|size| size as f64).product::<f64>()
    };
    let groupings = [(a, b), (b, a)].into_iter().filter_map(|(last, first)| {
        let kept = collect(first.labels.iter().chain(c.labels.iter()), |label| {
            last.labels.contains(label) || result.labels.contains(label)
        })?;
        Some((work(first.labels, c.labels) + work(last.labels, kept), last, first, kept))
    });
    let present = work(a.labels, b.labels) + work(this.labels, c.labels);
    let (_, last, first, kept) =
        groupings.filter(|grouping| grouping.0 < present).min_by(|x, y| x.0.total_cmp(&y.0))?;
    let pair = terms.multiply(first, c, Wanted { labels: kept, numerics: result.numerics.rounded() })?;
    terms.product([last, pair], result, &nested.ty.shape)
}

/// `x @ (w + a @ b)` is `x @ w + x @ (a @ b)`. It can pay only if a term is a product, perhaps scaled.
fn distribute_dot(terms: &mut Terms, nested: Nested) -> Option<Class> {
    let Op::Binary(kind @ (Binary::Add | Binary::Sub)) = nested.inner.op else { return None };
    if has_short_range(terms.ty(nested.inner.operands[0])) {
        return None;
    }
    let ((this, other, result), addends) = (open(terms, nested)?, &nested.inner.operands);
    let scales_a_dot = |term: &Term| {
        term.op == Op::Binary(Binary::Mul) && term.operands.iter().any(|&class| terms.is_dot(class))
    };
    let size = terms.ty(this.class).elements();
    // A sum that is no larger than the result is cheaper than the extra dot and sum.
    if size <= nested.ty.elements()
        || !addends.iter().any(|&class| terms.is_dot(class) || terms.forms(class).iter().any(scales_a_dot))
    {
        return None;
    }
    let [a, b] = [0, 1].map(|side| {
        terms.product([Factor { class: addends[side], ..this }, other], result, &nested.ty.shape)
    });
    terms.binary(kind, a?, b?)
}

/// `x @ a + x @ b` is `x @ (a + b)`.
fn factor_dots(terms: &mut Terms, term: &Term, ty: &Type) -> Option<Class> {
    let Op::Binary(kind @ (Binary::Add | Binary::Sub)) = term.op else { return None };
    if has_short_range(ty) {
        return None;
    }
    let (mut dot, side, other) = terms.find(term.operands[0], |first| {
        // `a + b` would be rounded to half precision, where the program kept its sums in `f32`.
        let Op::Dot(Dot { numerics: Numerics { result: None, .. }, .. }) = first.op else { return None };
        terms.find(term.operands[1], |second| {
            let side = (0..2).find(|&side| {
                first.op == second.op && first.operands[1 - side] == second.operands[1 - side]
            })?;
            Some((first.clone(), side, second.operands[side]))
        })
    })?;
    dot.operands[side] = terms.binary(kind, dot.operands[side], other)?;
    terms.add(dot.op, &dot.operands)
}

/// A dot need not read the copies that a broadcast makes.
fn dot_of_broadcast(terms: &mut Terms, nested: Nested) -> Option<Class> {
    let Op::Broadcast { .. } = nested.inner.op else { return None };
    let (this, other, result) = open(terms, nested)?;
    terms.product([unbroadcast(nested.inner, this.labels)?, other], result, &nested.ty.shape)
}

/// `[a, b] @ w` is `a @ w[..n] + b @ w[n..]`. It can pay only if a part repeats its rows, as the two ends of a graph's edges do.
fn dot_of_concat(terms: &mut Terms, nested: Nested) -> Option<Class> {
    let Op::Concat(joined) = nested.inner.op else { return None };
    let (this, other, result) = open(terms, nested)?;
    let label = this.labels.at(joined);
    let repeats = |term: &Term| matches!(term.op, Op::Gather(_) | Op::Broadcast { .. });
    let parts = &nested.inner.operands;
    let kept = result.labels.position(label);
    if !parts.iter().any(|&part| terms.forms(part).iter().any(repeats))
        || (kept.is_none() && is_half(nested.ty))
    {
        return None;
    }
    let mut products = Vec::new();
    let mut start = 0;
    for &part in parts {
        let len = terms.ty(part).shape[joined];
        let mut factors = [Factor { class: part, ..this }, other];
        if let Some(axis) = other.labels.position(label) {
            factors[1].class = terms.add(Op::Slice { axis, start, len, stride: 1 }, &[other.class])?;
        }
        let ty = kept.map_or(nested.ty.clone(), |axis| nested.ty.with_size(axis, len));
        products.push(terms.product(factors, result, &ty.shape)?);
        start += len;
    }
    match kept {
        Some(axis) => terms.add(Op::Concat(axis), &products),
        None => products[1..].iter().try_fold(products[0], |sum, &term| terms.binary(Binary::Add, sum, term)),
    }
}

/// If a reshape only merges axes of a broadcast or a dot, the dot can use them unmerged, which exposes the other
/// rules. This is how grouped-query attention avoids repeating its keys.
fn dot_of_merged_axes(terms: &mut Terms, nested: Nested) -> Option<Class> {
    let Op::Reshape(merged) = &nested.inner.op else { return None };
    let ((this, other, result), x) = (open(terms, nested)?, nested.inner.operands[0]);
    terms.find(x, |term| matches!(term.op, Op::Broadcast { .. } | Op::Dot(_)).then_some(()))?;
    let shape = terms.ty(x).shape.clone();
    let runs = merged_runs(&shape, merged)?;
    // Labels and sizes with each merged axis replaced by its parts.
    let split = |labels: Labels, sizes: &[usize]| {
        let parts = labels.iter().zip(sizes).flat_map(|(label, &size)| match this.labels.position(label) {
            Some(axis) => runs[axis].clone().map(|part| (FRESH + part, shape[part])).collect(),
            None => vec![(label, size)],
        });
        let (labels, sizes): (Shape, Shape) = parts.unzip();
        Some((collect(labels, |_| true)?, sizes))
    };
    let (other_labels, other_shape) = split(other.labels, &terms.ty(other.class).shape)?;
    let (labels, result_shape) = split(result.labels, &nested.ty.shape)?;
    let other = Factor { class: terms.reshape(other.class, &other_shape)?, labels: other_labels };
    let this = Factor { class: x, labels: (FRESH..FRESH + shape.len()).collect() };
    let product = terms.product([this, other], Wanted { labels, ..result }, &result_shape)?;
    terms.reshape(product, &nested.ty.shape)
}

/// For each axis of `merged`, the run of axes of `shape` that it merges.
fn merged_runs(shape: &[usize], merged: &[usize]) -> Option<Vec<std::ops::Range<usize>>> {
    let mut start = 0;
    let runs = merged.iter().map(|&size| {
        let end =
            (start + 1..=shape.len()).find(|&end| shape[start..end].iter().product::<usize>() == size)?;
        Some(std::mem::replace(&mut start, end)..end)
    });
    let runs: Vec<_> = runs.collect::<Option<_>>()?;
    (start == shape.len() && runs.len() < shape.len()).then_some(runs)
}

/// A broadcast scale on a product or a mask moves to the dot's result, or to its other operand. The unscaled sum
/// may overflow, and an infinite scale turns an empty sum into NaN.
fn dot_of_scaled(terms: &mut Terms, nested: Nested) -> Option<Class> {
    let Op::Binary(Binary::Mul) = nested.inner.op else { return None };
    let (this, other, result) = open(terms, nested)?;
    if has_short_range(nested.ty) || result.numerics.result.is_some() {
        return None;
    }
    let operands = &nested.inner.operands;
    let can_simplify =
        |class| terms.is_dot(class) || terms.forms(class).iter().any(|term| one_hot(terms, term).is_some());
    let side = (0..2).find(|&side| can_simplify(operands[side]))?;
    let [x, scale] = [side, 1 - side].map(|side| Factor { class: operands[side], ..this });
    let dtype = nested.ty.dtype;
    let splat = terms.find(scale.class, |term| match term.op {
        Op::Scalar(number, _) => Some(Op::Scalar(number, Type::scalar(dtype))),
        Op::Constant(bits, _) => Some(Op::Constant(bits, Type::scalar(dtype))),
        _ => None,
    });
    let scale = match splat {
        Some(op) => Factor { class: terms.add(op, &[])?, labels: Labels::default() },
        None => terms.repeated_in(scale)?,
    };
    let scaled = |terms: &mut Terms, x: Factor| {
        let shape = terms.ty(x.class).shape.clone();
        let scale = scale
            .labels
            .iter()
            .all(|label| x.labels.contains(label))
            .then(|| terms.arrange(scale, x.labels, &shape))??;
        terms.binary(Binary::Mul, x.class, scale)
    };
    if scale.labels.iter().all(|label| result.labels.contains(label)) {
        let class = terms.product([x, other], result, &nested.ty.shape)?;
        return scaled(terms, Factor { class, labels: result.labels });
    }
    let class = scaled(terms, other)?;
    terms.product([x, Factor { class, ..other }], result, &nested.ty.shape)
}

/// The indices, if the term compares them with the positions along a new last axis.
fn one_hot(terms: &Terms, term: &Term) -> Option<Class> {
    let Op::Convert(_) = term.op else { return None };
    let last = terms.rank(term.operands[0]).checked_sub(1)?;
    terms.find(term.operands[0], |test| {
        let Op::Compare(Comparison::Eq) = test.op else { return None };
        let counts =
            |term: &Term| matches!(&term.op, Op::Iota(axis, ty) if *axis == last && ty.dtype == DType::I64);
        let side = (0..2).find(|&side| terms.forms(test.operands[side]).iter().any(counts))?;
        let indices =
            terms.repeated_in(Factor { class: test.operands[1 - side], labels: Labels::all(last + 1) })?;
        (indices.labels == Labels::all(last)).then_some(indices.class)
    })
}

/// Summing a one-hot's classes away is a gather, and summing all its other axes away is a scatter. Rows that no
/// index chooses, and updates whose index is out of range, can then no longer turn the result into NaN.
fn dot_of_one_hot(terms: &mut Terms, nested: Nested) -> Option<Class> {
    let (this, other, Wanted { labels: result, numerics }) = open(terms, nested)?;
    let indices = one_hot(terms, nested.inner)?;
    let rank = terms.rank(indices);
    let (class_label, index_labels) =
        (this.labels.at(rank), this.labels.iter().take(rank).collect::<Labels>());
    let (classes, zero) = (terms.ty(this.class).shape[rank], Number::Int(0));
    let rest = collect(other.labels.iter(), |label| !this.labels.contains(label))?;
    let shared = collect(this.labels.iter(), |label| other.labels.contains(label))?;
    if shared.iter().any(|label| result.contains(label)) {
        return None;
    }
    let rows = terms.transpose(other.class, other.labels.positions(shared.then(rest)))?;
    let rows = numerics.result.map_or(Some(rows), |dtype| terms.add(Op::Convert(dtype), &[rows]))?;
    let indexing = Indexing { axis: 0, batch: 0 };
    if shared == index_labels && !is_half(nested.ty) {
        let shape = [&[classes], &terms.ty(rows).shape[rank..]].concat();
        let zeros = terms.constant(zero, &Type::new(nested.ty.dtype, &shape))?;
        let class = terms.add(Op::ScatterAdd(indexing), &[zeros, indices, rows])?;
        let labels = Labels::from([class_label]).then(rest);
        return terms.arrange(Factor { class, labels }, result, &nested.ty.shape);
    }
    let class =
        (shared == [class_label].into()).then(|| terms.add(Op::Gather(indexing), &[rows, indices]))??;
    let gathered =
        terms.arrange(Factor { class, labels: index_labels.then(rest) }, result, &nested.ty.shape)?;
    // An index out of range matches no class, where the gather would clamp it.
    let unsigned = terms.add(Op::Convert(DType::U64), &[indices])?;
    let count = terms.constant(Number::Int(classes as i128), &terms.ty(unsigned).clone())?;
    let class = terms.add(Op::Compare(Comparison::Lt), &[unsigned, count])?;
    let (is_valid, zeros) = (
        terms.arrange(Factor { class, labels: index_labels }, result, &nested.ty.shape)?,
        terms.constant(zero, nested.ty)?,
    );
    terms.add(Op::Select, &[is_valid, gathered, zeros])
}
