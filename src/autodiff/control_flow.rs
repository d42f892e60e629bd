//! The derivatives of loops and branches, each another loop or branch, and of the calls that `recompute` records.
//!
//! A derivative that is known to be zero is `None`. It is carried only if it can become something else, since zero times an
//! infinite factor would be NaN.

use rustc_hash::FxHashMap;

use super::dependence::differentiable_results;
use crate::ir::{Fingerprint, Graph, Id, Op, Scan};
use crate::tensor::Tensor;
use crate::trace::{checked, context};

type Derivatives = Vec<Option<Tensor>>;
/// Values of a body that need not be computed again.
pub type Saved<'a> = FxHashMap<Id, &'a Tensor>;
/// The gradients of a body's watched arguments, from those of its results and then any totals to add them to.
type Pull = fn(&Graph, &[Tensor], &[bool], &[Option<Tensor>], &Saved) -> Derivatives;
/// A body's results and their tangents, from its arguments and theirs.
type Push = fn(&Graph, &[Tensor], &[Option<Tensor>]) -> (Vec<Tensor>, Derivatives);

fn present(derivatives: &[Option<Tensor>]) -> Vec<bool> {
    derivatives.iter().map(Option::is_some).collect()
}

/// Those that `flags` marks, with zeros for any that are `None`.
fn dense(flags: &[bool], derivatives: &[Option<Tensor>], like: &[Tensor]) -> Vec<Tensor> {
    let marked = (0..flags.len()).filter(|&index| flags[index]);
    marked.map(|index| derivatives[index].clone().unwrap_or_else(|| like[index].filled(0.0))).collect()
}

/// Takes one of `tensors` for each mark.
fn sparse<'a>(flags: &[bool], tensors: &mut impl Iterator<Item = &'a Tensor>) -> Derivatives {
    flags.iter().map(|&is_marked| is_marked.then(|| tensors.next().cloned()).flatten()).collect()
}

/// Marks those of the first `derivatives` that are present.
fn grow(flags: &mut [bool], derivatives: &[Option<Tensor>]) {
    flags.iter_mut().zip(derivatives).for_each(|(flag, derivative)| *flag |= derivative.is_some());
}

/// Calls `record` with the derivatives that it is to give, until it marks no more.
///
/// Recording a body again does the same for the ops nested in it. They resume where they ended, by their `key`, or the time
/// would double with each level.
#[track_caller]
fn settle(
    key: Fingerprint,
    start: Vec<bool>,
    mut record: impl FnMut(&[bool], &mut [bool]) -> Result<Vec<Tensor>, String>,
) -> (Vec<bool>, Vec<Tensor>) {
    let mut flags = context::with(|it| it.recorder.settled.get(&key).cloned()).unwrap_or(start);
    loop {
        let given = flags.clone();
        let results = checked(record(&given, &mut flags));
        if flags == given {
            context::with(|it| it.recorder.frame.is_some().then(|| it.recorder.settled.insert(key, given)));
            return (flags, results);
        }
    }
}

/// A branch whose two sides agree on which of `count` derivatives they give. `side` also gives what those are of.
#[track_caller]
fn branch(
    key: Fingerprint,
    predicate: &Tensor,
    count: usize,
    side: impl Fn(usize) -> (Vec<Tensor>, Derivatives),
) -> Derivatives {
    let (flags, results) = settle(key, vec![false; count], |given, flags| {
        predicate.branched(|is_first| {
            let (like, derivatives) = side(usize::from(!is_first));
            grow(flags, &derivatives);
            dense(given, &derivatives, &like)
        })
    });
    sparse(&flags, &mut results.iter())
}

/// `x` are the op's operands, `y` its results and `g` their gradients.
#[track_caller]
pub fn gradients(
    op: &Op,
    [x, y]: [&[Tensor]; 2],
    is_watched: &[bool],
    g: &[Option<Tensor>],
    pull: Pull,
) -> Derivatives {
    let Some(first) = g.iter().flatten().next() else { return Vec::new() };
    let key = Fingerprint::of(&("gradients", op, is_watched, present(g)));
    match op {
        Op::Call(function) => {
            // The barrier stops the optimizers from merging the two computations or running this one early.
            let again = |(x, &is_watched): (&Tensor, &bool)| {
                if is_watched { Tensor::apply(Op::Barrier, &[x, first]) } else { x.clone() }
            };
            let arguments: Vec<Tensor> = x.iter().zip(is_watched).map(again).collect();
            pull(&function.body, &arguments, is_watched, g, &Saved::default())
        }
        Op::Scan(body, scan) => {
            // A carry that nothing watched reaches needs no gradient, and may have none.
            let mut reached = differentiable_results(op, is_watched);
            reached.splice(scan.carries.., is_watched[scan.carries..].iter().copied());
            scan_gradients(key, (&body.body, *scan), [x, y], &reached, g, pull)
        }
        Op::Cond(branches) => {
            let parts =
                |side: usize| pull(&branches[side].body, &x[1..], &is_watched[1..], g, &Saved::default());
            [vec![None], branch(key, &x[0], x.len() - 1, |side| (x[1..].to_vec(), parts(side)))].concat()
        }
        _ if !differentiable_results(op, is_watched)
            .iter()
            .zip(g)
            .any(|(&varies, g)| varies && g.is_some()) =>
        {
            Vec::new()
        }
        _ => panic!(
            "while_loop: it has no reverse-mode gradient, as the number of carries to keep is not known. Use jvp, scan \
             with a fixed length, or give it a gradient by with_grad"
        ),
    }
}

/// A scan the other way, which also carries a total for each shared operand.
fn scan_gradients(
    key: Fingerprint,
    (body, scan): (&Graph, Scan),
    [x, y]: [&[Tensor]; 2],
    is_watched: &[bool],
    g: &[Option<Tensor>],
    pull: Pull,
) -> Derivatives {
    let ([carries, stacks, shared], count) = (scan.split(x), scan.carries);
    let rows: Vec<Tensor> =
        stacks.iter().chain(&y[count..]).chain(g[count..].iter().flatten()).cloned().collect();
    let zeros: Vec<Tensor> = shared.iter().map(|it| it.filled(0.0).widened()).collect();
    let start = [present(&g[..count]), vec![false; x.len() - count]].concat();
    let (flags, results) = settle(key, start, |given, flags| {
        let [carried, stacked, summed] = scan.split(given);
        let start = [dense(carried, g, carries), dense(summed, &vec![None; zeros.len()], &zeros)].concat();
        Tensor::scanned((scan.length, !scan.reverse), &start, &rows, |state, rows| {
            let (mut state, (own_rows, rows)) = (state.iter(), rows.split_at(scan.stacks));
            let mut rows = rows.iter();
            let saved: Saved = body.outputs[count..].iter().copied().zip(&mut rows).collect();
            let earlier = body.inputs()[..count].iter().map(|input| saved[input]);
            let arguments: Vec<Tensor> = earlier.chain(own_rows).chain(shared).cloned().collect();
            let mut gradients =
                [sparse(carried, &mut state), sparse(&present(&g[count..]), &mut rows)].concat();
            // The walk adds to a total itself, in place if the body reads only some rows. A widened one is added to below.
            let mut totals = sparse(summed, &mut state);
            gradients.resize(gradients.len() + count + scan.stacks, None);
            gradients.extend(
                totals
                    .iter_mut()
                    .zip(shared)
                    .map(|(total, it)| total.take_if(|total| total.dtype() == it.dtype())),
            );
            let parts = pull(body, &arguments, is_watched, &gradients, &saved);
            grow(flags, &parts);
            let [to_carries, to_rows, to_shared] = scan.split(&parts);
            let totals = totals.into_iter().zip(to_shared).map(|pair| match pair {
                (Some(total), Some(part)) => Some(total + part.widened()),
                (total, part) => total.or(part.clone()),
            });
            let totals = dense(summed, &Vec::from_iter(totals), &zeros);
            [dense(carried, to_carries, &arguments), totals, dense(stacked, to_rows, own_rows)].concat()
        })
    });
    let ([carried, stacked, summed], mut results) = (scan.split(&flags), results.iter());
    let [to_carries, totals, to_stacks] = [carried, summed, stacked].map(|flags| sparse(flags, &mut results));
    let to_shared = totals.into_iter().zip(shared).map(|(total, it)| Some(total?.cast(it.dtype())));
    to_carries.into_iter().chain(to_stacks).chain(to_shared).collect()
}

/// `t` are the tangents of the operands `x`. A loop computes its carries again beside their tangents, so stores nothing.
pub fn tangents(op: &Op, x: &[Tensor], t: &[Option<Tensor>], push: Push) -> Derivatives {
    let body = &op.functions().last().expect("a tuple has a function").body;
    let key = Fingerprint::of(&("tangents", op, present(t)));
    let (count, stacks) = match op {
        Op::Scan(_, scan) => (scan.carries, scan.stacks),
        Op::While(_) => (body.outputs.len(), 0),
        Op::Cond(branches) => {
            return branch(key, &x[0], body.outputs.len(), |side| {
                push(&branches[side].body, &x[1..], &t[1..])
            });
        }
        _ => return push(body, x, t).1,
    };
    let (stacked, shared) = (count..count + stacks, count + stacks..);
    let start = [present(&t[..count]), vec![false; body.outputs.len() - count]].concat();
    let (flags, results) = settle(key, start, |given, flags| {
        let start = [&x[..count], &dense(&given[..count], t, x)].concat();
        let mut iteration = |state: &[Tensor], rows: &[Tensor]| {
            let arguments = [&state[..count], &rows[..stacks], &x[shared.clone()]].concat();
            let of_carries = sparse(&given[..count], &mut state[count..].iter());
            let of_rows = sparse(&present(&t[stacked.clone()]), &mut rows[stacks..].iter());
            let (results, tangents) =
                push(body, &arguments, &[&of_carries, &of_rows, &t[shared.clone()]].concat());
            grow(flags, &tangents);
            [&results[..count], &dense(given, &tangents, &results)].concat()
        };
        if let Op::Scan(_, scan) = op {
            let rows: Vec<Tensor> =
                x[stacked.clone()].iter().chain(t[stacked.clone()].iter().flatten()).cloned().collect();
            return Tensor::scanned((scan.length, scan.reverse), &start, &rows, iteration);
        }
        let continues = |state: &[Tensor]| {
            let arguments = Vec::from_iter(state[..count].iter().chain(&x[count..]));
            Tensor::replay(&op.functions()[0].body, &arguments).remove(0)
        };
        Tensor::looped(&start, continues, |state| iteration(state, &[]))
    });
    sparse(&flags, &mut results[count..].iter())
}
