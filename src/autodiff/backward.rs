//! The backward walk over a closed tape. A call's gradient is the same walk over its body, done once and kept.

use std::cell::OnceCell;
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::dependence::{differentiable_results, is_differentiable};
use super::macro_tape::MacroTape;
use super::{control_flow, rules};
use crate::ir::Origin;
use crate::ir::{Function, Graph, Op};
use crate::tensor::tape::Tape;
use crate::tensor::tape_contents::{Contents, Derivative, TapedOp};
use crate::tensor::{Tensor, Traced, without_autocast};
use crate::trace::{self, Kind, Tracing};

/// The parts of each array's gradient so far, by its number. In half precision a total would stall after a few hundred parts, so
/// from the second on it is `f32`.
pub type Cotangents = FxHashMap<u32, Tensor>;

pub type Seeds = SmallVec<[(u32, Tensor); 1]>;

/// The gradients of those `outputs` that are on the tape.
pub fn numbered<'a>(tape: &Tape, outputs: impl IntoIterator<Item = (&'a Tensor, Tensor)>) -> Seeds {
    outputs.into_iter().filter_map(|(output, gradient)| Some((tape.number_of(output)?, gradient))).collect()
}

pub struct Walk<'a> {
    contents: &'a Contents,
    /// What stands for each of the tape's arrays.
    tensor: &'a dyn Fn(u32) -> Tensor,
    pub sums: Cotangents,
    /// The [repeat](Origin::repeat) of each entry, if they are counted.
    pub repeats: &'a [u32],
    varies: OnceCell<Vec<bool>>,
}

impl<'a> Walk<'a> {
    pub fn new(contents: &'a Contents, tensor: &'a dyn Fn(u32) -> Tensor, sums: Cotangents) -> Walk<'a> {
        Walk { contents, tensor, sums, repeats: &[], varies: OnceCell::new() }
    }

    /// `seeds` are gradients of some arrays, by their numbers.
    #[track_caller]
    pub fn from_seeds(contents: &'a Contents, tensor: &'a dyn Fn(u32) -> Tensor, seeds: Seeds) -> Walk<'a> {
        let mut walk = Walk::new(contents, tensor, Cotangents::default());
        for (number, gradient) in seeds {
            walk.add(number, gradient);
        }
        walk
    }

    /// From the last of these entries to the first.
    #[track_caller]
    pub fn through(&mut self, entries: Range<usize>) {
        for position in entries.rev() {
            let op = self.contents.op(position);
            let maker = self.contents.array(op.results.start);
            let repeat = self.repeats.get(position).copied().unwrap_or(0);
            let _origin = trace::attribute_to(Origin { site: maker.site(), is_backward: true, repeat });
            match op.derivative {
                Derivative::Of(kind) if kind.op.is_tuple() => self.through_tuple(&kind.op, &op),
                _ => self.through_single(&op),
            }
        }
    }

    /// The gradients of those of the first `count` arrays that have one, in order.
    #[track_caller]
    pub fn finish(mut self, count: usize) -> Vec<(u32, Tensor)> {
        (0..count as u32).filter_map(|number| Some((number, self.take(number)?))).collect()
    }

    /// In order.
    pub fn into_sums(self) -> Vec<(u32, Tensor)> {
        let mut sums = Vec::from_iter(self.sums);
        sums.sort_unstable_by_key(|&(number, _)| number);
        sums
    }

    #[track_caller]
    fn add(&mut self, number: u32, part: Tensor) {
        let array = self.contents.array(number).kind();
        let (expected, given) = (&array.ty, part.ty());
        assert!(
            part.kind().has_type_of(array),
            "with_grad: a gradient must have its input's type, got {expected} and {given}"
        );
        self.add_sum(number, part);
    }

    #[track_caller]
    fn add_sum(&mut self, number: u32, part: Tensor) {
        let total = match self.sums.remove(&number) {
            Some(total) => total.widened() + part.widened(),
            None => part,
        };
        self.sums.insert(number, total);
    }

    /// Adds each part that there is to its operand, if that is watched.
    #[track_caller]
    fn add_all(&mut self, operands: &[u32], parts: impl IntoIterator<Item = Option<Tensor>>) {
        for (&number, part) in operands.iter().zip(parts) {
            if let Some(part) = part.filter(|_| self.contents.is_watched(number)) {
                self.add(number, part);
            }
        }
    }

    /// An array's whole gradient, once all of its readers have been walked.
    #[track_caller]
    fn take(&mut self, number: u32) -> Option<Tensor> {
        Some(self.sums.remove(&number)?.cast(self.contents.array(number).kind().ty.dtype))
    }

    fn tensors(&self, numbers: impl IntoIterator<Item = u32>) -> SmallVec<[Tensor; 4]> {
        numbers.into_iter().map(self.tensor).collect()
    }

    fn are_watched(&self, numbers: &[u32]) -> SmallVec<[bool; 8]> {
        numbers.iter().map(|&number| self.contents.is_watched(number)).collect()
    }

    #[track_caller]
    fn through_tuple(&mut self, op: &Op, TapedOp { operands, results, .. }: &TapedOp) {
        if !results.clone().any(|number| self.sums.contains_key(&number)) {
            return;
        }
        let x = self.tensors(operands.iter().copied());
        let mut is_watched = self.are_watched(operands);
        if op.may_never_end() {
            let varies = self.varies.get_or_init(|| varying(self.contents));
            is_watched = operands.iter().map(|&number| varies[number as usize]).collect();
        }
        if let Some(function) = op.as_macro() {
            return self.through_macro(&MacroTape::of(function, &x, &is_watched), operands, results.clone());
        }
        let y = self.tensors(results.clone());
        let given = Vec::from_iter(results.clone().map(|number| self.take(number)));
        self.add_all(operands, control_flow::gradients(op, [&x, &y], &is_watched, &given, pull_through));
    }

    /// Walks a macro's ops as if they were on this tape.
    #[track_caller]
    fn through_macro(&mut self, inner_tape: &MacroTape, operands: &[u32], results: Range<u32>) {
        let tensor = |number| inner_tape.contents.tensor(number);
        let mut inner = Walk::new(&inner_tape.contents, &tensor, Cotangents::default());
        let outer_and_inner =
            operands.iter().copied().zip(0..).chain(results.zip(inner_tape.results.iter().copied()));
        for (outer, number) in outer_and_inner {
            if let Some(sum) = self.sums.remove(&outer).filter(|_| inner_tape.contents.is_watched(number)) {
                inner.add_sum(number, sum);
            }
        }
        inner.through(0..inner_tape.contents.len());
        for (&outer, number) in operands.iter().zip(0..) {
            if let Some(sum) = inner.sums.remove(&number) {
                self.add_sum(outer, sum);
            }
        }
    }

    #[track_caller]
    fn through_single(&mut self, TapedOp { derivative, operands, results }: &TapedOp) {
        let Some(gradient) = self.take(results.start) else { return };
        let y = (self.tensor)(results.start);
        let kind = match derivative {
            Derivative::Custom(backward) => return self.add_all(operands, backward(&gradient, &y)),
            Derivative::Of(kind) => kind,
        };
        let x = self.tensors(operands.iter().copied());
        match &kind.op {
            &Op::Concat(axis) => {
                let lens: Vec<usize> = x.iter().map(|part| part.shape()[axis]).collect();
                self.add_all(operands, gradient.parts(axis, &lens).into_iter().map(Some));
            }
            Op::Call(function) => {
                let is_watched = self.are_watched(operands);
                let pullback = kind.derived(&is_watched, || Pullback::of(function, &is_watched));
                let arguments = SmallVec::<[_; 8]>::from_iter([&gradient, &y].into_iter().chain(&x));
                for (&side, part) in pullback.sides.iter().zip(pullback.apply(&arguments)) {
                    self.add(operands[side], part);
                }
            }
            op => {
                for (side, &number) in operands.iter().enumerate() {
                    if !self.contents.is_watched(number) {
                        continue;
                    }
                    let total = self.sums.get(&number);
                    if let Some(total) = total.and_then(|total| added_in_place(op, &x, total, &gradient)) {
                        self.sums.insert(number, total);
                    } else if let Some(part) = rules::gradient(op, side, &x, &y, &gradient) {
                        self.add(number, part);
                    }
                }
            }
        }
    }
}

/// `total` and the gradient of an op that reads a part of `x[0]`. This keeps a loop over rows linear; padding each gradient would be
/// quadratic.
#[track_caller]
fn added_in_place(op: &Op, x: &[Tensor], total: &Tensor, gradient: &Tensor) -> Option<Tensor> {
    match *op {
        Op::DynamicSlice { axis, .. } => {
            let wide = total.widened();
            let added = Tensor::apply(op.clone(), &[&wide, &x[1]]) + gradient.widened();
            Some(Tensor::apply(Op::DynamicUpdate(axis), &[&wide, &added, &x[1]]))
        }
        Op::Gather(indexing) => {
            Some(Tensor::apply(Op::ScatterAdd(indexing), &[&total.widened(), &x[1], &gradient.widened()]))
        }
        _ => None,
    }
}

/// For each array on the tape, whether it can have a derivative. A tape also marks those that cannot, such as what a traced
/// function has detached, and a `while_loop` must not refuse a gradient that would go nowhere.
fn varying(contents: &Contents) -> Vec<bool> {
    let mut varies = Vec::from_iter((0..contents.array_count() as u32).map(|it| contents.is_watched(it)));
    for TapedOp { derivative, operands, results } in (0..contents.len()).map(|it| contents.op(it)) {
        let x = Vec::from_iter(operands.iter().map(|&number| varies[number as usize]));
        let y = match derivative {
            Derivative::Custom(_) => vec![x.contains(&true)],
            Derivative::Of(Kind { op, ty, .. }) => match op {
                _ if op.is_tuple() => differentiable_results(op, &x),
                Op::Call(function) if !function.has_own_gradient() => differentiable_results(op, &x),
                _ => vec![x.contains(&true) && is_differentiable(op, ty)],
            },
        };
        for (number, flag) in results.zip(y) {
            varies[number as usize] &= flag;
        }
    }
    varies
}

/// The gradient of each of the first `count` tensors that the tape watched, op by op.
#[track_caller]
pub(super) fn pull_each<'a>(
    tape: Tape,
    outputs: impl IntoIterator<Item = (&'a Tensor, Tensor)>,
    count: usize,
) -> Vec<Option<Tensor>> {
    let _site = trace::attribute_to_caller();
    let _own_dtypes = without_autocast();
    let contents = tape.close().expect("a tape is closed once");
    let tensor = |number| contents.tensor(number);
    let mut walk = Walk::from_seeds(&contents, &tensor, numbered(&tape, outputs));
    walk.through(0..contents.len());
    (0..count as u32).map(|number| walk.take(number)).collect()
}

/// The arguments with those that `is_watched` marks on a new tape, in order.
pub(super) fn watch(arguments: &[Tensor], is_watched: &[bool]) -> (Tape, Vec<Tensor>) {
    let tape = Tape::default();
    let watch = |(argument, &is_watched): (&Tensor, &bool)| {
        if is_watched { tape.watch(argument) } else { argument.clone() }
    };
    let arguments = arguments.iter().zip(is_watched).map(watch).collect();
    (tape, arguments)
}

fn pull_through(
    body: &Graph,
    arguments: &[Tensor],
    is_watched: &[bool],
    gradients: &[Option<Tensor>],
    saved: &control_flow::Saved,
) -> Vec<Option<Tensor>> {
    let (tape, arguments) = watch(arguments, is_watched);
    let results = Tensor::replay_with(body, &Vec::from_iter(&arguments), |id, op, x| {
        let computed = Tensor::apply(op.clone(), x);
        match saved.get(&id) {
            Some(value) if value.dtype().is_float() => value.with_grad_of(&computed),
            Some(&value) => value.clone(),
            None => computed,
        }
    });
    let given = results.iter().chain(&arguments).zip(gradients);
    let given = given.filter_map(|(tensor, gradient)| Some((tensor, gradient.clone()?)));
    let mut parts = pull_each(tape, given, is_watched.iter().filter(|&&it| it).count()).into_iter();
    is_watched.iter().map(|&is_watched| is_watched.then(|| parts.next()).flatten().flatten()).collect()
}

/// Refuses a function whose gradient is not known.
pub(super) fn custom_gradient(function: &Function) -> Option<&Graph> {
    assert!(
        function.name != Function::UNKNOWN_GRADIENT,
        "with_grad: this gradient cannot be taken from outside vmap or a loop on the device, as its rule holds a \
         collective, prints, asserts, or uses other such rules more than four deep"
    );
    function.gradient.as_ref().map(|own| &own.body)
}

/// The gradients of some of a call's operands.
struct Pullback {
    function: Arc<Function>,
    /// Its arguments, by their places among the result's gradient, the result and the operands.
    reads: Vec<usize>,
    /// The operand that each of its results is for.
    sides: Vec<usize>,
    /// Several results, or a single op, are recorded op by op instead.
    call: Option<Arc<Kind>>,
}

impl Pullback {
    /// It reuses the result, and computes again any other value of the forward pass that it needs.
    #[cold]
    fn of(forward: &Function, is_watched: &[bool]) -> Pullback {
        let (tracing, placeholder) =
            (Tracing::start(""), |ty: &_| Tensor::placeholder(ty, "an operand of a call"));
        let operands: Vec<Tensor> = forward.body.parameter_types().iter().map(placeholder).collect();
        let (tape, operands) = watch(&operands, is_watched);
        let watched = (0..operands.len()).filter(|&side| is_watched[side]);
        let result = Tensor::replay(&forward.body, &Vec::from_iter(&operands)).remove(0);
        let gradient = placeholder(result.ty());
        let arguments: Vec<&Tensor> = [&gradient, &result].into_iter().chain(&operands).collect();
        let parts = match custom_gradient(forward) {
            Some(own) => {
                let all = Tensor::replay(own, &arguments);
                watched.clone().map(|side| all.get(side).cloned()).collect()
            }
            None => pull_each(tape, [(&result, gradient.clone())], watched.clone().count()),
        };
        let (sides, parts): (Vec<_>, Vec<_>) =
            watched.zip(parts).filter_map(|(side, it)| Some((side, it?))).unzip();
        let place =
            |it: &Tensor| arguments.iter().position(|argument| argument.handle().id() == it.handle().id());
        let Traced { graph, captured: read, scalars, .. } = Traced::finish(tracing, &[], &parts, &arguments);
        let body = graph.with_scalars(&scalars);
        let is_one_call = sides.len() == 1 && body.len() > read.len() + 1;
        let function = Function::new(&format!("{}_gradient", forward.name), body, None)
            .expect("it nests as the call does");
        let call =
            Kind::new(Op::Call(function.clone()), read.iter().map(Tensor::kind)).ok().filter(|_| is_one_call);
        let reads = read.iter().filter_map(place).collect();
        Pullback { function, reads, sides, call: call.map(Arc::new) }
    }

    fn apply(&self, arguments: &[&Tensor]) -> SmallVec<[Tensor; 1]> {
        let read: SmallVec<[&Tensor; 8]> = self.reads.iter().map(|&place| arguments[place]).collect();
        match &self.call {
            Some(kind) => [Tensor::apply_kind(kind, &read)].into(),
            None => Tensor::replay(&self.function.body, &read).into(),
        }
    }
}
