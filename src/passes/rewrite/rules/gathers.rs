//! A product moves from the many rows that a gather makes to the few that it picks from: from a graph's edges to its nodes, or from
//! tokens to a small vocabulary. The same goes for both of its gradients.

use super::product::{FRESH, Factor, Wanted, collect, is_half};
use super::{Class, Nested, Terms, rules};
use crate::ir::{Binary, Comparison, Indexing, Labels, Op};
use crate::types::{DType, Number, Shape, Type};

rules! {
    Exact Nested dot_of_gather,
    Default Nested dot_over_gathered,
    Default Nested scatter_of_dot,
}

/// The label of the table's rows.
const ROW: usize = FRESH;

/// The indices of a gather or a scatter.
struct Lookup {
    /// Its labels are `batch` and then `picks`.
    indices: Factor,
    batch: Labels,
    picks: Labels,
    rows: usize,
}

impl Lookup {
    /// `labels` are those of the gathered array. `None` unless that has more rows than the `table`.
    fn of(terms: &Terms, indexing: Indexing, [table, indices]: [Class; 2], labels: Labels) -> Option<Lookup> {
        let Type { dtype, shape } = terms.ty(indices);
        let rows = terms.ty(table).shape[indexing.axis];
        let batch = Labels::from_iter(labels.iter().take(indexing.batch));
        let picks = Labels::from_iter(labels.iter().skip(indexing.axis).take(shape.len() - indexing.batch));
        let grows = rows > 0 && rows < shape[indexing.batch..].iter().product();
        let indices = Factor { class: indices, labels: batch.then(picks) };
        (grows && *dtype == DType::I64).then_some(Lookup { indices, batch, picks, rows })
    }

    fn indexing(&self) -> Indexing {
        Indexing { axis: self.batch.len(), batch: self.batch.len() }
    }

    /// `labels`, with the table's rows in place of the picks.
    fn by_row(&self, labels: Labels) -> Option<Labels> {
        collect(labels.iter().map(|label| if self.picks.contains(label) { ROW } else { label }), |_| true)
    }

    /// The indices with their picks in the order of `labels`, which has them all, and the labels that are left of those.
    fn ordered_as(&self, terms: &mut Terms, labels: Labels) -> Option<(Factor, Labels)> {
        let own = self.batch.then(collect(labels.iter(), |label| self.picks.contains(label))?);
        let class = terms.transpose(self.indices.class, self.indices.labels.positions(own))?;
        Some((Factor { class, labels: own }, collect(labels.iter(), |label| !own.contains(label))?))
    }

    /// The sum of `x` for each row. One more row at each end takes the indices that are out of range, which a gather would clamp and
    /// a scatter would skip. So the two gradients share these sums.
    fn totals(&self, terms: &mut Terms, x: Factor) -> Option<Factor> {
        let (indices, rest) = self.ordered_as(terms, x.labels)?;
        let ty = terms.ty(indices.class).clone();
        let [before, after] = [-1, self.rows as i128].map(|bound| terms.constant(Number::Int(bound), &ty));
        let raised = terms.binary(Binary::Max, indices.class, before?)?;
        let clamped = terms.binary(Binary::Min, raised, after?)?;
        let places = terms.binary(Binary::Sub, clamped, before?)?;
        let updates = terms.transpose(x.class, x.labels.positions(indices.labels.then(rest)))?;
        let labels = self.by_row(indices.labels.then(rest))?;
        let shape =
            Shape::from_iter(labels.iter().map(|it| terms.size_of(it, &[x]).unwrap_or(self.rows + 2)));
        let zeros = terms.constant(Number::Int(0), &Type { dtype: terms.ty(x.class).dtype, shape })?;
        Some(Factor { class: terms.add(Op::ScatterAdd(self.indexing()), &[zeros, places, updates])?, labels })
    }
}

fn has_all(labels: Labels, wanted: Labels) -> bool {
    wanted.iter().all(|label| labels.contains(label))
}

fn has_any(labels: Labels, wanted: Labels) -> bool {
    wanted.iter().any(|label| labels.contains(label))
}

/// For a dot that reads a gather: its lookup, its table, the other factor and the result.
fn open(
    terms: &Terms,
    Nested { outer, side, inner, .. }: Nested,
) -> Option<(Lookup, Factor, Factor, Wanted)> {
    let (Op::Gather(indexing), &[table, indices]) = (&inner.op, &inner.operands[..]) else { return None };
    let (factors, result) = terms.open(outer)?;
    let lookup = Lookup::of(terms, *indexing, [table, indices], factors[side].labels)?;
    let table = Factor { class: table, labels: lookup.by_row(factors[side].labels)? };
    Some((lookup, table, factors[1 - side], result))
}

/// `table[i] @ w` is `(table @ w)[i]`.
fn dot_of_gather(terms: &mut Terms, nested: Nested) -> Option<Class> {
    let (lookup, table, other, result) = open(terms, nested)?;
    if has_any(other.labels, lookup.picks) || !has_all(result.labels, lookup.batch) {
        return None;
    }
    let (indices, rest) = lookup.ordered_as(terms, result.labels)?;
    let labels = lookup.by_row(indices.labels.then(rest))?;
    let shape: Shape =
        labels.iter().map(|label| terms.size_of(label, &[table, other])).collect::<Option<_>>()?;
    let products = terms.product([table, other], Wanted { labels, ..result }, &shape)?;
    let class = terms.add(Op::Gather(lookup.indexing()), &[products, indices.class])?;
    terms.arrange(Factor { class, labels: indices.labels.then(rest) }, result.labels, &nested.ty.shape)
}

/// `table[i].T @ g` is `table.T @ totals`, where those add up the rows of `g` for each index. This is the gradient of the weights.
fn dot_over_gathered(terms: &mut Terms, nested: Nested) -> Option<Class> {
    let (lookup, table, other, result) = open(terms, nested)?;
    let is_summed = has_all(other.labels, lookup.indices.labels) && !has_any(result.labels, lookup.picks);
    if !is_summed || is_half(terms.ty(other.class)) {
        return None;
    }
    let totals = lookup.totals(terms, other)?;
    let list = Type::new(DType::I64, &[lookup.rows + 2]);
    let [positions, one] =
        [terms.add(Op::Iota(0, list.clone()), &[])?, terms.constant(Number::Int(1), &list)?];
    let sources = terms.binary(Binary::Sub, positions, one)?;
    let extend = Op::Gather(Indexing { axis: table.labels.position(ROW)?, batch: 0 });
    let extended = Factor { class: terms.add(extend, &[table.class, sources])?, ..table };
    let picked = only_picked(terms, &lookup, extended)?;
    terms.product([picked, totals], result, &nested.ty.shape)
}

/// `table` has the rows of [totals](Lookup::totals). This has zeros in each that no index picks, where that may hold NaN.
fn only_picked(terms: &mut Terms, lookup: &Lookup, table: Factor) -> Option<Factor> {
    let ones = terms.constant(Number::Int(1), &terms.ty(lookup.indices.class).clone())?;
    let counts = lookup.totals(terms, Factor { class: ones, ..lookup.indices })?;
    let none = terms.constant(Number::Int(0), &terms.ty(counts.class).clone())?;
    let class = terms.add(Op::Compare(Comparison::Gt), &[counts.class, none])?;
    let ty = terms.ty(table.class).clone();
    let is_picked = terms.arrange(Factor { class, ..counts }, table.labels, &ty.shape)?;
    let zeros = terms.constant(Number::Int(0), &ty)?;
    Some(Factor { class: terms.add(Op::Select, &[is_picked, table.class, zeros])?, ..table })
}

/// `scatter(x, i, g @ w)` is `x + totals @ w`. This is the gradient of the table.
fn scatter_of_dot(terms: &mut Terms, Nested { outer, side, inner, ty }: Nested) -> Option<Class> {
    let (&Op::ScatterAdd(indexing), &[start, indices, _], 2) = (&outer.op, &outer.operands[..], side) else {
        return None;
    };
    let (factors, updates) = terms.open(inner)?;
    let lookup = Lookup::of(terms, indexing, [start, indices], updates.labels)?;
    let side = (0..2).find(|&side| {
        has_all(factors[side].labels, lookup.indices.labels)
            && !has_any(factors[1 - side].labels, lookup.picks)
    })?;
    if is_half(terms.ty(factors[side].class)) {
        return None;
    }
    let totals = lookup.totals(terms, factors[side])?;
    let axis = indexing.axis;
    let wanted = Wanted { labels: lookup.by_row(updates.labels)?, ..updates };
    let class =
        terms.product([totals, factors[1 - side]], wanted, &ty.with_size(axis, lookup.rows + 2).shape)?;
    let picked = only_picked(terms, &lookup, Factor { class, labels: wanted.labels })?;
    let added = terms.add(Op::Slice { axis, start: 1, len: lookup.rows, stride: 1 }, &[picked.class])?;
    terms.binary(Binary::Add, start, added)
}
