//! Loops and branches that stay on the device. Each records its functions once, however often they run, or again if
//! autocast makes it widen a tensor, or if a branch or a `while_loop` has [effects](Effects).

use std::cell::Cell;

use super::log::Log;
use super::stack::{difference, length};
use crate::module::{Module, replaced, tensors_of};
use crate::tensor::{Effects, Repetition};
use crate::tensor::{Tensor, is_autocasting, keys};
use crate::trace::Attribution;
use crate::trace::{self, checked};
use crate::types::DType;

/// Threads a carry through the rows of `xs`. `f` gives the next carry and an output for each row, and the result is the last
/// carry and those outputs stacked. For a plain count of steps, scan over `Tensor::arange(steps)`.
///
/// ```
/// # use markstep::prelude::*;
/// let (total, earlier) = markstep::scan(&Tensor::new(0), &Tensor::new([1, 2, 3]), |sum, x| (&sum + x, sum));
/// assert_eq!((total.item::<i32>()?, earlier.to_vec::<i32>()?), (6, vec![0, 1, 3]));
/// # Ok::<(), markstep::Error>(())
/// ```
///
/// Its gradient keeps each step's carry and matrix products. With [`recompute`](crate::recompute) in `f`, it keeps only the carry.
///
/// # Panics
/// If the carry changes in anything but the values of its tensors, or `f` reads a tensor or holds a collective.
#[track_caller]
pub fn scan<C: Module + Clone, X: Module + Clone, Y: Module>(
    initial: &C,
    xs: &X,
    f: impl Fn(C, X) -> (C, Y),
) -> (C, Y) {
    scan_in_order(false, initial, xs, f)
}

/// As [`scan`], from the last row to the first. Each output has the place of its row.
#[track_caller]
pub fn scan_reverse<C: Module + Clone, X: Module + Clone, Y: Module>(
    initial: &C,
    xs: &X,
    f: impl Fn(C, X) -> (C, Y),
) -> (C, Y) {
    scan_in_order(true, initial, xs, f)
}

#[track_caller]
fn scan_in_order<C: Module + Clone, X: Module + Clone, Y: Module>(
    reverse: bool,
    initial: &C,
    xs: &X,
    f: impl Fn(C, X) -> (C, Y),
) -> (C, Y) {
    let outer = Attribution::current();
    let site = trace::attribute_to_caller();
    let (length, [stream, counter], mut outcome) = (checked(length("scan", xs)), keys::position(), None);
    let carries = [vec![counter], tensors_of(initial)].concat();
    let mut effects = Effects::default();
    let results = Tensor::scanned((length, reverse), &carries, &tensors_of(xs), |carries, rows| {
        let (carry, x) =
            (replaced(initial.clone(), carries[1..].to_vec()), replaced(xs.clone(), rows.to_vec()));
        let run = || outer.apply(|| f(carry, x));
        let (both, draws) = outcome.insert(keys::drawing_from(&[stream, carries[0].clone()], run));
        effects = Effects::take();
        widen_to_match(&mut both.0, initial);
        let counter = &carries[0] + keys::word(*draws);
        [vec![counter], tensors_of(both), effects.tensors()].concat()
    });
    let (both, draws) = outcome.expect("the function has run");
    if is_too_narrow(initial, &both.0) {
        let mut wider = initial.clone();
        widen_to_match(&mut wider, &both.0);
        drop(site);
        return scan_in_order(reverse, &wider, xs, f);
    }
    require_same("scan: the carry must stay the same", initial, &both.0);
    keys::advance(draws.wrapping_mul(length as u64));
    let mut results = checked(results);
    let repetition = if reverse { Repetition::ReverseScan } else { Repetition::Scan };
    effects.with_last_of(&mut results).emit_repeated(repetition, length);
    replaced(both, results.into_iter().skip(1))
}

/// Autocast may give two dtypes to tensors that must have one, such as a carry before and after a step. That one is then `f32`.
fn must_widen(tensor: &Tensor, other: &Tensor) -> bool {
    tensor.dtype().is_half() && other.dtype() != tensor.dtype() && other.dtype().widened() == DType::F32
}

fn is_too_narrow(module: &impl Module, other: &impl Module) -> bool {
    is_autocasting() && tensors_of(module).iter().zip(&tensors_of(other)).any(|(a, b)| must_widen(a, b))
}

fn widen_to_match(module: &mut impl Module, other: &impl Module) {
    if !is_autocasting() {
        return;
    }
    let mut others = tensors_of(other).into_iter();
    module.visit_mut(&mut Default::default(), &mut |_, tensor| {
        if others.next().is_some_and(|other| must_widen(tensor, &other)) {
            *tensor = tensor.widened();
        }
    });
}

/// Replaces the carry by `body(carry)` for as long as `continues(&carry)`, which is one `bool`.
///
/// ```
/// # use markstep::prelude::*;
/// let power = markstep::while_loop(&Tensor::new(1), |x| x.lt(100), |x| x * 3);
/// assert_eq!(power.item::<i32>()?, 243);
/// # Ok::<(), markstep::Error>(())
/// ```
///
/// # Panics
/// As [`scan`] does. It has a [`jvp`](crate::jvp), but a reverse-mode gradient that reaches it panics.
#[track_caller]
pub fn while_loop<C: Module + Clone>(
    initial: &C,
    continues: impl Fn(&C) -> Tensor,
    body: impl Fn(C) -> C,
) -> C {
    record_while(initial, &continues, &body, None)
}

/// With a `log`, it keeps the messages of its iterations in that.
#[track_caller]
fn record_while<C: Module + Clone>(
    initial: &C,
    continues: &dyn Fn(&C) -> Tensor,
    body: &dyn Fn(C) -> C,
    log: Option<&Log>,
) -> C {
    let outer = Attribution::current();
    let site = trace::attribute_to_caller();
    // The number of draws is not known, so one key from outside gives a stream to each call of each function.
    let key = keys::block(&keys::position());
    let draws = Cell::new(0);
    let drawing = |number: &Tensor, function: &mut dyn FnMut()| {
        let position = [keys::block(&[key.clone(), number.clone()]), keys::word(0)];
        draws.set(draws.get() | keys::drawing_from(&position, || outer.apply(function)).1);
    };
    let carry = |state: &[Tensor]| replaced(initial.clone(), state[1..].to_vec());
    let test = |state: &[Tensor]| {
        let mut predicate = None;
        drawing(&state[0], &mut || predicate = Some(continues(&carry(state))));
        predicate.expect("it has run")
    };
    let start = [vec![keys::word(0)], tensors_of(initial)].concat();
    let carries = start.len();
    let mut predicate = None;
    let mut next = None;
    let mut of_condition = Effects::default();
    let mut of_body = Effects::default();
    let condition_prints = log.is_some_and(|log| log.has_condition);
    let results = Tensor::looped(
        &[start, log.map_or_else(Vec::new, Log::start)].concat(),
        |state| {
            let flag = predicate.insert(test(state));
            of_condition = Effects::take();
            if flag.numel() == 1 { flag.reshaped(&[]) } else { flag.clone() }
        },
        |state| {
            if condition_prints {
                // A condition gives nothing but its flag, so the body runs it again.
                drop(test(state));
            }
            drawing(&(&state[0] + keys::word(1)), &mut || next = Some(body(carry(state))));
            widen_to_match(&mut next, initial);
            of_body = Effects::take();
            drop(of_body.take_handovers());
            let logged = log.map_or_else(Vec::new, |log| log.append(&state[carries..], &of_body));
            [vec![&state[0] + keys::word(2)], tensors_of(&next), logged].concat()
        },
    );
    let (predicate, next) = predicate.zip(next).expect("both have run");
    require_flag("while_loop", &predicate);
    if is_too_narrow(initial, &next) {
        let mut wider = initial.clone();
        widen_to_match(&mut wider, &next);
        drop(site);
        return record_while(&wider, continues, body, None);
    }
    require_same("while_loop: the carry must stay the same", initial, &next);
    drop(of_condition.take_handovers());
    if log.is_none() && !(of_condition.is_empty() && of_body.is_empty()) {
        drop(site);
        return record_while(initial, continues, body, Some(&Log::new(&of_condition, &of_body)));
    }
    keys::advance(draws.get().min(1));
    let mut results = checked(results);
    if log.is_some() {
        Log::emit(results.split_off(carries), of_body);
    }
    if condition_prints {
        drop(test(&results));
    }
    replaced(next, results.into_iter().skip(1))
}

/// The result of one of two functions, by a `predicate` of one `bool`. Only that one runs.
///
/// ```
/// # use markstep::prelude::*;
/// let x = Tensor::new(-4f32);
/// assert_eq!(markstep::cond(&x.gt(0), || x.sqrt(), || -&x).item::<f32>()?, 4.0);
/// # Ok::<(), markstep::Error>(())
/// ```
///
/// # Panics
/// If the two results differ in anything but the values of their tensors, or a function reads a tensor or holds a collective.
#[track_caller]
pub fn cond<R: Module>(predicate: &Tensor, if_true: impl Fn() -> R, if_false: impl Fn() -> R) -> R {
    require_flag("cond", predicate);
    let outer = Attribution::current();
    let _site = trace::attribute_to_caller();
    // The second branch takes the dtypes of the first, and the first those of `like`. Each gives zeros for the other's `known` effects.
    let record = |like: Option<&R>, known: &[Effects]| {
        let mut both: Vec<R> = Vec::new();
        let mut effects = Vec::new();
        let results = predicate.reshaped(&[]).branched(|is_true| {
            let mut result = outer.apply(|| if is_true { if_true() } else { if_false() });
            if let Some(other) = both.first().or(like) {
                widen_to_match(&mut result, other);
            }
            let mut tensors = tensors_of(&result);
            let own = Effects::take();
            for (side, others) in known.iter().enumerate() {
                match side == both.len() {
                    true => tensors.extend(own.tensors()),
                    false => tensors.extend(others.tensors().iter().map(|it| it.filled(0.0))),
                }
            }
            both.push(result);
            effects.push(own);
            tensors
        });
        (both, effects, results)
    };
    let (mut both, mut effects, mut results) = record(None, &[]);
    if is_too_narrow(&both[0], &both[1]) || effects.iter().any(|effects| !effects.is_empty()) {
        (both, effects, results) = record(Some(&both[1]), &effects);
    }
    require_same("cond: the branches must give the same", &both[0], &both[1]);
    let mut results = checked(results);
    let if_false = effects.remove(1).with_last_of(&mut results);
    let if_true = effects.remove(0).with_last_of(&mut results);
    if_true.only_if(|| predicate.reshaped(&[])).emit();
    if_false.only_if(|| !predicate.reshaped(&[])).emit();
    replaced(both.swap_remove(0), results)
}

#[track_caller]
fn require_flag(op: &str, predicate: &Tensor) {
    let is_flag = predicate.numel() == 1 && predicate.dtype() == DType::Bool;
    assert!(is_flag, "{op}: the condition must be one bool, got {}", predicate.ty());
}

#[track_caller]
fn require_same<M: Module>(rule: &str, a: &M, b: &M) {
    if let Some(difference) = difference(a, b) {
        panic!("{rule} but for its values: {difference}");
    }
}
